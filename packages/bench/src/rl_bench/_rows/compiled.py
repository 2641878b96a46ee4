"""Compiled training in its steady state: a run is warmed up, and each call takes it further."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

import rl_train
from rl_bench._harness.side import Rows, Side
from rl_bench._rows import ppo
from rl_bench._rows.work import Work, same_work, steps_taken, training_row

Recipe = dict[str, Any]


class _Workload(NamedTuple):
    recipe: str | Recipe
    changes: dict[str, Any]
    batches: int  # in a call


def _ppo(envs: int, steps: int, minibatch: int, kind: str, **changes: Any) -> _Workload:
    env = {"name": kind, "id": "CartPole-v1", "num_envs": envs}
    return _Workload(ppo.settings(envs, steps, minibatch) | {"env": env}, changes, 4)


# The shipped recipes, with networks and losses that the peers have too.
_PLAIN: dict[str, Any] = {"module.norm": "none", "module.normalize_observations": False}
_SAC = _PLAIN | {"module.noise_hold": 1}
_DQN = _PLAIN | {"loss.double_dqn": False, "learner.n_steps": 1}
_LSTM = {"module.name": "recurrent", "module.memory": "lstm"}
_LARGE = _SAC | {"module.hidden": [256, 256], "buffer.batch_size": 256}
_PIXELS = {"env.id": "rl_bench._rows.screen:Screen-v0", "module.hidden": []}
_PIXEL_DQN = _PIXELS | {"storage.max_size": 2000, "buffer.batch_size": 32, "collector.steps": 4}
_PIXEL_DQN |= _DQN
_ACROBOT = {"env.id": "Acrobot-v1", "module.hidden": [128, 128]}
_PENDULUM = {"env.id": "Pendulum-v1", "module.hidden": [32, 32]}
_WORKLOADS = {
    "PPO, 8 envs": _ppo(8, 128, 256, "gym"),
    "PPO, 64 envs": _ppo(64, 64, 1024, "gym"),
    "PPO, 8 tensor envs": _ppo(8, 128, 256, "tensor"),
    "PPO, 64 tensor envs": _ppo(64, 64, 1024, "tensor"),
    "PPO, 2,048 tensor envs": _ppo(2048, 32, 16384, "tensor"),
    "PPO, tensor Acrobot": _ppo(32, 64, 512, "tensor", **_ACROBOT),
    "PPO, tensor Pendulum": _ppo(128, 32, 512, "tensor", **_PENDULUM),
    "PPO, recurrent": _ppo(8, 128, 256, "gym", **_LSTM)._replace(batches=1),
    "PPO, pixels": _ppo(8, 32, 128, "gym", **_PIXELS)._replace(batches=1),
    "SAC, 64x64": _Workload("pendulum-sac", _SAC, 4),
    "SAC, 256x256": _Workload("pendulum-sac", _LARGE, 2),
    "DQN": _Workload("cartpole-dqn", _DQN, 16),
    "DQN, pixels": _Workload("cartpole-dqn", _PIXEL_DQN, 2),
}
_Targets = dict[str, float | None]


def rows(device: str = "cpu") -> Rows:
    targets: _Targets = {"PPO, 8 envs": 5.5, "PPO, 64 envs": 6.5}
    targets |= {"PPO, 8 tensor envs": 12, "PPO, 64 tensor envs": 10}
    targets |= {"PPO, recurrent": 4, "PPO, pixels": 1.3, "DQN, pixels": 1.3}
    return _against(_sb3, targets | {"SAC, 64x64": 11, "SAC, 256x256": 3.2, "DQN": 5}, device)


def sbx_rows() -> Rows:
    others: _Targets = dict.fromkeys(["PPO, 8 envs", "PPO, 64 envs", "SAC, 64x64", "SAC, 256x256"])
    return _against(_sbx, others | {"DQN": 1.5})


def rejax_rows(device: str = "cpu") -> Rows:
    targets: _Targets = {name: 1.2 for name in _WORKLOADS if "tensor" in name}
    return _against(_rejax, targets | {"PPO, 64 tensor envs": 1.7}, device)


def rltools_rows() -> Rows:
    return _against(_rltools, {"SAC, 64x64": 1.3, "SAC, 256x256": None})


def _against(peer: Any, targets: _Targets, device: str = "cpu") -> Rows:
    return {k: functools.partial(_row, _WORKLOADS[k], peer, x, device) for k, x in targets.items()}


def steady(
    recipe: str | Recipe, changes: dict[str, Any], batches: int
) -> tuple[Callable[[], Work], Recipe, Callable[[], None]]:
    """A function that trains on so many more batches, the whole recipe, and what ends the run."""
    changes = changes | {"compile": True, "frames": 10**12, "optimizer.schedule": "constant"}
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        trainer = rl_train.Trainer(recipe, out=folder, overrides=changes, quiet=True)
        stack.callback(trainer.close)

        def train(batches: int = batches) -> Work:
            before, rows = trainer.run.frames, [trainer.step() for _ in range(batches)]
            updates = sum(x for row in rows for key, x in row.items() if key.endswith("updates"))
            return Work(trainer.run.frames - before, int(updates))

        while not train(1).updates:  # off-policy learners wait for their first frames
            pass
        return train, dict(trainer.run.recipe), stack.pop_all().close


def _row(
    workload: _Workload,
    peer: Callable[[Recipe, int], dict[str, Side]],
    target: float | None,
    device: str = "cpu",
) -> dict[str, Any]:
    changes = workload.changes | {"device": device}
    ours, recipe, close = steady(workload.recipe, changes, workload.batches)
    frames = workload.batches * recipe["env"]["num_envs"] * recipe["collector"]["steps"]

    def check(mine: Work, theirs: Work) -> None:
        """Our frames leave out the steps that a vector env spends on its resets."""
        same_work(mine.updates, theirs.updates)

    return training_row(ours, lambda: peer(recipe, frames), target, check=check, close=close)


def _going_on(model: Any, frames: int, updates: Callable[[], int]) -> Side:
    from stable_baselines3.common.logger import Logger

    model.set_logger(Logger(None, []))  # or each call would make a folder for its logs

    def train() -> Work:
        before = model.num_timesteps, updates()
        model.learn(frames, reset_num_timesteps=False, log_interval=None)
        return Work(model.num_timesteps - before[0], updates() - before[1])

    model.learn(getattr(model, "learning_starts", 0) + frames)
    return train


def _sb3(recipe: Recipe, frames: int) -> dict[str, Side]:
    from rl_bench._harness import sb3

    model = sb3.make_agent(recipe, sb3.make_env(recipe, recipe["env"]["num_envs"]))
    optimizer = getattr(model, "critic", model.policy).optimizer
    return {"Stable-Baselines3": _going_on(model, frames, lambda: steps_taken(optimizer))}


def _rltools(recipe: Recipe, frames: int) -> dict[str, Side]:
    """It steps one Gymnasium env, with an update for each step."""
    import gymnasium
    import rltools

    loss, (width, _), size = (
        recipe["loss"],
        recipe["module"]["hidden"],
        recipe["buffer"]["batch_size"],
    )
    os.environ.setdefault("RL_TOOLS_IGNORE_TORCH_WARNING", "1")  # or it refuses to use MKL
    one = np.float32(1)
    agent = rltools.SAC(
        lambda: gymnasium.wrappers.RescaleAction(gymnasium.make(recipe["env"]["id"]), -one, one),
        enable_evaluation=False,
        interface_name=f"rl_bench_{width}",
        GAMMA=loss["gamma"],
        ALPHA=loss["alpha_init"],
        OPTIMIZER_ALPHA=recipe["learner"]["learning_rate"],
        STEP_LIMIT=10**9,
        REPLAY_BUFFER_CAP=recipe["storage"]["max_size"],
        **{f"{x}_BATCH_SIZE": size for x in ("ACTOR", "CRITIC")},
        **{f"{x}_HIDDEN_DIM": width for x in ("ACTOR", "CRITIC")},
    )
    state = agent.State(0)

    def train(frames: int = frames) -> Work:
        for _ in range(frames):
            state.step()
        return Work(frames, frames)

    train(size + 1)  # its first updates wait for a minibatch of frames
    return {"RLtools": train}


def import_jax(device: str) -> Any:
    """On torch's `device`, whose memory it shares; and on one thread, as far as XLA's flags go."""
    flags = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
    os.environ.setdefault("XLA_FLAGS", flags)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    place = torch.device(device)
    jax.config.update("jax_default_device", jax.devices(place.type)[place.index or 0])
    return jax


def _sbx(recipe: Recipe, frames: int) -> dict[str, Side]:
    import_jax(recipe["device"])
    import sbx

    from rl_bench._harness import sb3

    name, env = recipe["loss"]["name"], sb3.make_env(recipe, recipe["env"]["num_envs"])
    options = sb3.ppo_options(recipe) if name == "ppo-clip" else sb3.replay_options(recipe, env)
    model = getattr(sbx, name.removesuffix("-clip").upper())(
        "MlpPolicy",
        env,
        learning_rate=recipe["learner"]["learning_rate"],
        policy_kwargs={"net_arch": list(recipe["module"]["hidden"])},
        seed=0,
        **options,
    )
    state = "actor_state" if name == "ppo-clip" else "qf_state"
    return {"SBX": _going_on(model, frames, lambda: int(getattr(model.policy, state).step))}


def _rejax(recipe: Recipe, frames: int) -> dict[str, Side]:
    """All the batches of a call are one compiled loop, with no evaluation and no logging."""
    jax = import_jax(recipe["device"])
    import rejax

    envs, steps, learner = (
        recipe["env"]["num_envs"],
        recipe["collector"]["steps"],
        recipe["learner"],
    )
    algorithm = rejax.PPO.create(
        env=recipe["env"]["id"],
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": recipe["module"]["hidden"]},
        num_envs=envs,
        num_steps=steps,
        num_epochs=learner["epochs"],
        num_minibatches=envs * steps // learner["minibatch_size"],
        learning_rate=learner["learning_rate"],
        max_grad_norm=recipe["optimizer"]["max_grad_norm"],
        ent_coef=recipe["loss"]["entropy_coeff"],
    )
    state, batches = algorithm.init_state(jax.random.PRNGKey(0)), frames // (envs * steps)
    go_on = jax.jit(
        lambda x: jax.lax.fori_loop(0, batches, lambda _, y: algorithm.train_iteration(y), x)
    )

    def train() -> Work:
        nonlocal state
        before, state = state, jax.block_until_ready(go_on(state))
        updates = int(state.actor_ts.step) - int(before.actor_ts.step)
        return Work(int(state.global_step) - int(before.global_step), updates)

    train()  # the second call is compiled anew, for the dtypes that the first gives
    return {"Rejax": train}
