"""Eager PPO on CartPole-v1, from building the agent to the end of training."""

import functools
import tempfile
from typing import Any, NamedTuple

import rl_train
from rl_bench._harness.side import Rows, Side
from rl_bench._rows.work import same_work, steps_taken, training_row

BATCHES = 32
_SIZES = ((8, 128, 256, 2.0), (64, 64, 1024, 2.0))  # envs, steps, minibatch, target


class _Answer(NamedTuple):
    frames: int
    parameters: int
    updates_per_batch: int


def rows(device: str = "cpu") -> Rows:
    return {
        f"{envs} envs{suffix}": functools.partial(
            _row, settings(envs, steps, minibatch, mode, device), goal
        )
        for envs, steps, minibatch, target in _SIZES
        for suffix, mode, goal in (("", None, target), (", SB3's simulator", "sync", None))
    }


def settings(
    envs: int, steps: int, minibatch: int, mode: str | None = None, device: str = "cpu"
) -> dict[str, Any]:
    return {
        "frames": BATCHES * envs * steps,
        "device": device,
        "compile": False,
        "env": {"id": "CartPole-v1", "num_envs": envs, "vectorization_mode": mode},
        "module": {"normalize_observations": False},
        "loss": {
            "normalize_advantage": True,
            "entropy_coeff": 0.0,
            "critic_coeff": 0.5,
        },
        "collector": {"steps": steps},
        "learner": {
            "epochs": 4,
            "minibatch_size": minibatch,
            "learning_rate": 3e-4,
            "reward_scale": 1.0,
        },
        "optimizer": {"schedule": "constant"},
    }


def train(recipe: dict[str, Any]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        return rl_train.train(recipe, out=folder, quiet=True)


def _row(recipe: dict[str, Any], target: float | None) -> dict[str, Any]:
    def ours() -> _Answer:
        run = train(recipe)
        size = sum(p.numel() for p in run.components["module"].parameters())
        return _Answer(run.frames, size, int(run.metrics["updates"]))

    def check(mine: _Answer, theirs: _Answer) -> None:
        same_work(mine[1:], theirs[1:])

    return training_row(ours, functools.partial(_sb3, recipe), target, check=check)


def _sb3(recipe: dict[str, Any]) -> dict[str, Side]:
    from rl_bench._harness import sb3

    recipe = train(recipe | {"frames": 1}).recipe | {"frames": recipe["frames"]}

    def theirs() -> _Answer:
        env = sb3.make_env(recipe, recipe["env"]["num_envs"])
        model = sb3.make_agent(recipe, env).learn(recipe["frames"])
        size = sum(p.numel() for p in model.policy.parameters())
        return _Answer(model.num_timesteps, size, steps_taken(model.policy.optimizer) // BATCHES)

    return {"Stable-Baselines3": theirs}
