"""PPO on CartPole-v1, from building the agent to the end of training, with the same settings."""

import functools
import tempfile
from typing import Any, NamedTuple

import torch

import rl_train
from rl_bench._side import Rows, Side

BATCHES = 32
EPOCHS = 4


class _Answer(NamedTuple):
    frames: int
    parameters: int
    updates_per_batch: int


def rows() -> Rows:
    return {
        f"{envs} envs{suffix}": functools.partial(_row, envs, steps, minibatch, mode, goal)
        for envs, steps, minibatch, target in ((8, 128, 256, 2.0), (64, 64, 1024, 2.5))
        for suffix, mode, goal in (("", None, target), (", SB3's simulator", "sync", None))
    }


def _row(
    envs: int, steps: int, minibatch: int, mode: str | None, target: float | None
) -> dict[str, Any]:
    recipe = {
        "frames": BATCHES * envs * steps,
        "env": {"id": "CartPole-v1", "num_envs": envs, "vectorization_mode": mode},
        "loss": {
            "normalize_advantage": True,
            "entropy_coeff": 0.0,
            "critic_coeff": 0.5,
            "loss_critic_type": "l2",
        },
        "collector": {"steps": steps},
        "learner": {"epochs": EPOCHS, "minibatch_size": minibatch, "learning_rate": 3e-4},
    }

    def ours() -> _Answer:
        with tempfile.TemporaryDirectory() as folder:
            run = rl_train.train(recipe, out=folder, quiet=True)
        size = sum(p.numel() for p in run.components["module"].parameters())
        return _Answer(run.frames, size, int(run.metrics["updates"]))

    def peer() -> dict[str, Side]:
        import gymnasium
        from stable_baselines3 import PPO
        from stable_baselines3.common.vec_env import DummyVecEnv

        def theirs() -> _Answer:
            # Its fastest form: no Monitor, no argument checks, and a fused optimiser.
            torch.distributions.Distribution.set_default_validate_args(False)
            model = PPO(
                "MlpPolicy",
                DummyVecEnv([lambda: gymnasium.make("CartPole-v1")] * envs),
                n_steps=steps,
                batch_size=minibatch,
                n_epochs=EPOCHS,
                policy_kwargs={"optimizer_kwargs": {"fused": True, "eps": 1e-5}},
                device="cpu",
                seed=0,
            ).learn(BATCHES * envs * steps)
            updates = int(next(iter(model.policy.optimizer.state.values()))["step"])
            size = sum(p.numel() for p in model.policy.parameters())
            return _Answer(model.num_timesteps, size, updates * envs * steps // model.num_timesteps)

        return {"Stable-Baselines3": theirs}

    def check(mine: _Answer, theirs: _Answer) -> None:
        assert mine[1:] == theirs[1:], f"the work differs: {mine} and {theirs}"

    return {
        "ours": ours,
        "peer": peer,
        "check": check,
        "target": target,
        "work": lambda answer: answer.frames,
        "unit": "frame",
    }
