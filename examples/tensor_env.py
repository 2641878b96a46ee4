"""An env of your own in torch, which is batched for you and compiles together with the policy."""

import torch

import rl_train
from rl_core import Bounded, Unbounded
from rl_envs import TensorTask


class Docking(TensorTask):
    """Steer a point to the origin in a gusty wind. Distance costs, and arriving ends it."""

    observation_spec = Unbounded(4)
    action_spec = Bounded(-1, 1, 2)
    max_episode_steps = 100

    def __init__(self, wind: float = 0.0):
        self.wind = wind

    def reset(self, rng):
        return {"position": rng.uniform(-1, 1, 2), "velocity": torch.zeros(2)}

    def step(self, state, action, rng):
        velocity = 0.9 * state["velocity"] + 0.1 * action + rng.normal(0, self.wind, 2)
        position = state["position"] + 0.2 * velocity
        distance = position.norm()
        return {"position": position, "velocity": velocity}, -distance, distance < 0.1

    def observe(self, state):
        return torch.cat([state["position"], state["velocity"]])


class MoreWind:
    """A curriculum. The compiled graph follows the attribute, and is not compiled again."""

    def rl_iteration_end(self, run):
        run.set_env_attr("wind", 0.05 * run.frames / run.recipe["frames"])


if __name__ == "__main__":
    recipe = {
        "frames": 400_000,
        "compile": True,
        "threads": 1,
        "env": {"name": "tensor", "id": Docking, "num_envs": 64},
        "collector": {"steps": 32},
        "learner": {"minibatch_size": 512},
    }
    run = rl_train.train(recipe, hooks=[MoreWind()])
    print(f"It docks in {run.metrics['length_mean']:.0f} steps.")
