"""Batched simulators: PPO against rsl_rl, and MuJoCo's stepping against Gymnasium."""

import contextlib
import functools
import io
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch

import rl_core
from rl_bench._harness.side import Rows, Side
from rl_bench._rows.compiled import Recipe, steady
from rl_bench._rows.tracking import Tracking
from rl_bench._rows.work import Work, steps_taken, training_row
from rl_envs import MujocoEnv, MujocoTask

STEPS, EPOCHS, MINIBATCHES, CHEETAHS = 24, 5, 4, 64


def rows(device: str = "cpu") -> Rows:
    row = functools.partial(_ppo_row, device=device)
    training: Rows = {
        "PPO, 4,096 envs, 512x256x128": functools.partial(row, 4096, [512, 256, 128]),
        "PPO, 256 envs, 128x128x128": functools.partial(row, 256, [128, 128, 128]),
    }
    return training | ({"stepping 64 HalfCheetahs": _stepping_row} if device == "cpu" else {})


def recipe(envs: int, hidden: list[int]) -> Recipe:
    """rsl_rl's default settings, as `rsl_rl_runner` has them."""
    return {
        "env": {"name": "batched", "id": Tracking, "num_envs": envs},
        "module": {
            "actor_keys": ["policy"],
            "critic_keys": ["policy", "privileged"],
            "hidden": hidden,
            "activation": "elu",
            "normalize_observations": False,
            "ortho_init": False,
        },
        "collector": {"steps": STEPS},
        "loss": {"clip_value": True, "critic_coeff": 1.0, "entropy_coeff": 0.01},
        "learner": {
            "epochs": EPOCHS,
            "minibatch_size": envs * STEPS // MINIBATCHES,
            "learning_rate": 1e-3,
            "desired_kl": 0.01,
            "reward_scale": 1.0,
        },
        "optimizer": {"max_grad_norm": 1.0, "eps": 1e-8},
    }


def rsl_rl_runner(
    simulator: Any, hidden: list[int], compile_mode: str | None = None, **noise: Any
) -> Any:
    from rsl_rl.runners import OnPolicyRunner

    network = {"class_name": "MLPModel", "hidden_dims": hidden, "activation": "elu"}
    config = {
        "num_steps_per_env": STEPS,
        "save_interval": 10**9,
        "obs_groups": {"actor": ["policy"], "critic": ["policy", "privileged"]},
        "actor": network | {"distribution_cfg": {"class_name": "GaussianDistribution", **noise}},
        "critic": dict(network),
        "algorithm": {"class_name": "PPO"},
        "torch_compile_mode": compile_mode,
    }
    with contextlib.redirect_stdout(io.StringIO()):
        runner = OnPolicyRunner(simulator, config, device=simulator.device)
    for group in runner.alg.optimizer.param_groups:
        group["fused"] = True
    return runner


def _ppo_row(envs: int, hidden: list[int], device: str) -> dict[str, Any]:
    ours, _, close = steady(recipe(envs, hidden), {"device": device}, 1)

    def side(compile_mode: str | None) -> Side:
        runner = rsl_rl_runner(Tracking(envs, device), hidden, compile_mode)

        def train() -> Work:
            before = steps_taken(runner.alg.optimizer)
            runner.learn(1)
            return Work(envs * STEPS, steps_taken(runner.alg.optimizer) - before)

        return train

    def peer() -> dict[str, Side]:
        return {"rsl_rl": side(None), "rsl_rl, compiled": side("default")}

    return training_row(ours, peer, 2.0, close=close)


class HalfCheetah(MujocoTask):
    """Gymnasium's HalfCheetah-v5."""

    model = Path(gymnasium.__file__).parent / "envs/mujoco/assets/half_cheetah.xml"
    frame_skip = 5

    def reset(self, sim: Any, rows: Any, rng: np.random.Generator) -> None:
        sim.qpos[rows] += rng.uniform(-0.1, 0.1, (len(rows), 9))
        sim.qvel[rows] = rng.normal(0, 0.1, (len(rows), 9))

    def act(self, sim: Any, action: Any, rng: np.random.Generator) -> None:
        self.start, sim.ctrl[:] = sim.qpos[:, 0].copy(), action

    def observe(self, sim: Any, rng: np.random.Generator) -> Any:
        return np.hstack([sim.qpos[:, 1:], sim.qvel])

    def rewards(self, sim: Any) -> dict[str, Any]:
        speed = (sim.qpos[:, 0] - self.start) / (sim.model.opt.timestep * self.frame_skip)
        return {"forward": speed, "ctrl": -0.1 * np.square(sim.ctrl).sum(1)}


def _stepping_row() -> dict[str, Any]:
    env = MujocoEnv(HalfCheetah, num_envs=CHEETAHS)
    actions, td = env.action_spec.rand(20), rl_core.reset(env)

    def ours() -> Any:
        nonlocal td
        for action in actions:
            step, td = rl_core.step_and_maybe_reset(env, td.set("action", action))
        return step["next", "observation"], step["next", "reward"][:, 0]

    def peer() -> dict[str, Side]:
        theirs: Any = gymnasium.make_vec("HalfCheetah-v5", CHEETAHS, "sync")
        theirs.reset(seed=0)
        return {"Gymnasium": lambda: [theirs.step(x) for x in actions.numpy()][-1][:2]}

    def check(mine: Any, theirs: Any) -> None:
        """Their states differ, so one step from the same state is compared."""
        assert [x.shape for x in mine] == [x.shape for x in theirs]
        one: Any = gymnasium.make("HalfCheetah-v5").unwrapped
        one.set_state(env.sim.qpos[0], env.sim.qvel[0])
        expected = one.step(actions[0, 0].numpy())[:2]
        following = env.step(td.copy().set("action", actions[0]))["next"][0]
        for key, value in zip(("observation", "reward"), expected, strict=True):
            assert torch.allclose(following[key].double(), torch.tensor(value), atol=1e-4), key

    return {
        "ours": ours,
        "peer": peer,
        "check": check,
        "target": 1.8,
        "work": lambda _: len(actions) * CHEETAHS,
        "unit": "frame",
    }
