"""A curiosity reward, by random network distillation (Burda et al. 2019, arXiv:1810.12894).

The hook has networks and an optimiser of its own. They are checkpointed with the run, so that a
resumed run is exactly the unbroken one.
"""

import torch

import rl_train
from rl_core.batch import real_steps
from rl_core.nn import MLP


class Curiosity:
    """Pays for observations on which a predictor cannot yet imitate a fixed random network."""

    saved = ("target", "predictor", "optimizer")

    def __init__(self, observation_size, weight=1.0):
        self.target, self.predictor = (MLP(observation_size, 16, num_cells=[32]) for _ in range(2))
        self.optimizer = torch.optim.Adam(self.predictor.parameters(), lr=1e-2)
        self.weight = weight

    def rl_batch_collected(self, run, batch):
        seen = batch["next", "observation"]
        error = (self.predictor(seen) - self.target(seen).detach()).square().mean(-1, keepdim=True)
        batch["next", "reward"] = batch["next", "reward"] + self.weight * error.detach()

        real = real_steps(batch)  # some envs fill their batches with steps that are not real
        loss = (error if real is None else error[real]).mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        run.log("curiosity", loss)

    def state_dict(self):
        return {name: getattr(self, name).state_dict() for name in self.saved}

    def load_state_dict(self, state):
        for name in self.saved:
            getattr(self, name).load_state_dict(state[name])


if __name__ == "__main__":
    recipe = {"frames": 4_000, "env": {"id": "Acrobot-v1"}}
    torch.manual_seed(0)  # for the hook's first weights
    unbroken = rl_train.train(recipe, hooks=[Curiosity(6)])

    torch.manual_seed(0)
    with rl_train.Trainer(recipe, hooks=[Curiosity(6)]) as trainer:
        while trainer.run.frames < 2_000:
            trainer.step()
    resumed = rl_train.resume(trainer.run.directory, hooks=[Curiosity(6)])
    print(f"Curiosity at the end: {unbroken.metrics['curiosity']} = {resumed.metrics['curiosity']}")
