"""What each of two ranks does under torchrun. Each saves what the tests then look at."""

import copy
import os
from pathlib import Path

import device_recipes
import torch
from levels import LEVEL, Keep
from runs import TINY
from tensordict import TensorDict
from torch import distributed

import rl_train
from rl_core import Categorical, Composite, Unbounded, UsageError
from rl_core.nn import ActorCritic
from rl_objectives import GAE, ClipPPOLoss
from rl_offpolicy._replay import blocks

SHARES = {"unequal": (0.9, 0.3), "one is empty": (0.6, 0.0)}  # of real steps, by rank
DQN = {
    "frames": 512,
    "env": {"id": "CartPole-v1", "vectorization_mode": "sync"},
    "module": {"hidden": [8], "init_random_frames": 300, "annealing_num_steps": 1024},
    "loss": {"name": "dqn"},
    "learner": {"learning_starts": 300, "updates_per_frame": 0.125},
}
RECIPES = {
    "normalised": TINY
    | {
        "frames": 1000,
        "eval_frames": 500,
        "module": {"hidden": [40, 40], "normalize_observations": True},
        "loss": {"name": "ppo-kl"},
        # Fillers leave one rank with 60 steps or fewer, and the other with more.
        "learner": {"minibatch_size": 20, "target_kl": 6e-4, "reward_scale": "running"},
    },
    "rmsprop": TINY | {"optimizer": {"name": "torch.optim:RMSprop"}},
    "compiled": TINY | {"compile": True, "learner": {"minibatch_size": 20, "desired_kl": 3e-4}},
    "eager": TINY | {"learner": {"minibatch_size": 20, "desired_kl": 3e-4}},
    "lazy": TINY | {"module": {"name": "ranks:lazy"}},
    "workers": TINY | {"collector": {"name": "sync", "steps": 8}},
    "teams": {
        "frames": 200,
        "env": {"name": "pettingzoo", "id": "toy_teams:Skirmish", "num_envs": 2},
        "module": {"normalize_observations": True},
        "collector": {"steps": 10},
        "learner": {"minibatch_size": 7},
    },
    "language": {
        "frames": 400,
        "env": {
            "name": "prompts",
            "prompts": "prompts.csv",
            "reward": "ranks:says_a",
            "num_envs": 2,
            "max_new_tokens": 4,
        },
        "module": {"model": "tiny"},
        "collector": {"samples": 4},
        "learner": {"minibatch_size": 8},
    },
}


def says_a(completion):
    return completion.count("a")


def lazy(observation_spec, action_spec):
    module = ActorCritic(observation_spec, action_spec)
    module.critic_network.network[0] = torch.nn.LazyLinear(64)
    return module


def one_update(batches):
    """The weights after an update on these batches as one, and its metrics."""
    torch.manual_seed(0)
    module = ActorCritic(
        Composite(observation=Unbounded(3)), Categorical(4), normalize_observations=True
    )
    learner = rl_train.OnPolicyLearner(
        ClipPPOLoss(module.actor_network, module.critic_network),
        GAE(value_network=module.critic_network),
        epochs=2,
        minibatch_size=None,
        micro_batch_size=16,
    )
    batch = torch.cat(batches)
    metrics = learner.update(batch)
    module.update_statistics(batch)
    return module.state_dict(), metrics


def batch(rank, share):
    torch.manual_seed(rank)
    done = torch.rand(4, 10, 1) < 0.2
    following = {"observation": torch.randn(4, 10, 3), "reward": torch.randn(4, 10, 1)}
    entries = {
        "observation": torch.randn(4, 10, 3) + rank,
        "action": torch.randint(4, (4, 10)),
        "action_log_prob": -1 - torch.rand(4, 10),
        "mask": torch.rand(4, 10, 1) < share,
        "next": following | {"done": done, "terminated": done},
    }
    return TensorDict(entries, [4, 10])


def outcome(run):
    first = next(iter(run.components["collector"])) if "worker" not in str(run.directory) else None
    loss = run.components["loss"]
    return {
        "weights": run.components["module"].state_dict(),
        "beta": getattr(loss, "beta", None),
        "frames": run.frames,
        "actions": None if first is None else first.get("action", None),
    }


class OnEachRank:
    """Logs its rank, and rank 1 alone stops the run."""

    batches = 0

    def rl_batch_collected(self, run):
        self.batches += 1
        run.log("rank", distributed.get_rank())

    def rl_iteration_end(self, run):
        if distributed.get_rank() and self.batches == 3:
            run.stop()


class Curriculum:
    """As a table of the recipe, it runs on rank 0 alone."""

    def rl_iteration_end(self, run):
        run.set_env_attr("level", run.frames)


def refusal(*arguments, **options):
    try:
        rl_train.train(*arguments, **options, quiet=True)
    except UsageError as error:
        return str(error)
    return ""


def main():
    rank, found = int(os.environ["RANK"]), {}
    if rank:  # another machine, which does not see the run's folder
        os.chdir("elsewhere")
    for name, recipe in RECIPES.items():
        found[name] = outcome(rl_train.train(recipe, out=name, quiet=True))
        if name in ("normalised", "language"):
            rl_train.train(recipe | {"frames": 200}, out=f"{name} in parts", quiet=True)
            rl_train.resume(f"{name} in parts", frames=recipe["frames"], quiet=True)
    for name, shares in SHARES.items():
        found[name] = one_update([batch(rank, shares[rank])])
    offpolicy = rl_train.train(DQN, out="dqn", quiet=True)
    found["dqn"] = outcome(offpolicy), offpolicy.components["module"].epsilon.item()
    found["pooled"] = dict(offpolicy.metrics)
    blocks.BLOCK_BYTES, pixels = 2048, device_recipes.RECIPES["pixels"] | {"checkpoint_frames": 32}
    rl_train.train(pixels | {"frames": 96}, out="pixels in parts", quiet=True)
    found["pixels"] = [
        run.components["buffer"][:]["next", "observation"]
        for run in (
            rl_train.train(pixels | {"frames": 128}, out="pixels", quiet=True),
            rl_train.resume("pixels in parts", frames=128, quiet=True),
        )
    ]
    hook = OnEachRank()
    found["hooked"] = (
        outcome(rl_train.train(TINY | {"frames": 10**6}, out="hooked", hooks=[hook], quiet=True)),
        hook.batches,
    )
    changes = {"curriculum": Curriculum, "env.info_keys": ["is_success"], "stop_return": 100}
    keep = Keep()
    rl_train.train(
        LEVEL | {"frames": 999}, out="levels", overrides=changes, hooks=[keep], quiet=True
    )
    found["levels"] = keep.batches
    with rl_train.Trainer(LEVEL | {"init_from": "levels", "seed": 1}, quiet=True) as trainer:
        found["warm"] = copy.deepcopy(trainer.run.components["module"].state_dict())
    torch.manual_seed(rank)
    own = {"module.encoder": torch.nn.Linear(4, 3), "frames": 10}
    found["targets"] = (
        rl_train.train(DQN, overrides=own, quiet=True).components["loss"].state_dict()
    )
    found["taken"] = refusal(TINY, out="lazy")
    found["different"] = refusal(TINY, seed=rank)
    found["nan"] = refusal(copy.deepcopy(TINY) | {"env": {"id": "ranks:NanOnRank1"}})
    torch.save(found, Path("found.pt"))


def NanOnRank1():
    from toys import GymCounter

    return GymCounter(nan_at=4 if distributed.get_rank() else None)


if __name__ == "__main__":
    main()
