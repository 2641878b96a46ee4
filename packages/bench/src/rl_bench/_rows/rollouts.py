"""Rollouts of random actions."""

import functools
from typing import Any

import torch
from tensordict import TensorDictBase

import rl_core
import rl_envs
import rl_train
from rl_bench._harness.side import Rows, Side

STEPS, ENVS, LIMIT = 1000, 3, 50
_FORMS = ("single", "transformed", "serial", "parallel")


def rows() -> Rows:
    return {
        f"{id}, {form}": functools.partial(_row, id, form, target)
        for id, target in (("CartPole-v1", 5.0), ("HalfCheetah-v5", 2.0))
        for form in _FORMS
    }


def _arranged(library: Any, form: str, make: Any, **options: Any) -> Any:
    if form == "transformed":
        return library.TransformedEnv(make(), library.StepCounter(LIMIT))
    if form == "single":
        return make()
    return (library.SerialEnv if form == "serial" else library.ParallelEnv)(ENVS, make, **options)


class _Ours:
    TransformedEnv, StepCounter = rl_envs.TransformedEnv, rl_envs.StepCounter
    SerialEnv, ParallelEnv = rl_core.SerialEnv, rl_train.ParallelEnv


def _row(id: str, form: str, target: float) -> dict[str, Any]:
    env = _arranged(_Ours, form, functools.partial(rl_envs.GymEnv, id))
    closing = [env]

    def peer() -> dict[str, Side]:
        from torchrl import envs

        make = functools.partial(envs.GymEnv, id, **peer_options(id))
        options = {"mp_start_method": "fork"} if form == "parallel" else {}
        theirs = _arranged(envs, form, make, **options)
        closing.append(theirs)
        return {"TorchRL": lambda: theirs.rollout(STEPS, break_when_any_done=False)}

    def check(ours: TensorDictBase, theirs: TensorDictBase) -> None:
        """The actions are random, so replay ours from the same start in their simulator."""
        for key in ("observation", "action", ("next", "observation"), ("next", "reward")):
            assert ours[key].shape == theirs[key].shape, f"{key} differs in shape"
        replay(id, env)

    return {
        "ours": lambda: rl_core.rollout(env, STEPS, break_when_any_done=False),
        "peer": peer,
        "check": check,
        "target": target,
        "work": lambda steps: steps.numel(),
        "unit": "frame",
        "close": lambda: [each.close() for each in closing],
    }


def peer_options(id: str) -> dict[str, Any]:
    """TorchRL would replace Atari's own four frames a step by one, and make actions one-hot."""
    return {"categorical_action_encoding": True} | ({"frame_skip": 4} if "ALE" in id else {})


def replay(id: str, env: rl_core.Env) -> None:
    """Our first episode's actions must lead to the same steps in TorchRL's env."""
    from torchrl.envs import GymEnv

    env.set_seed(0)
    ours = rl_core.rollout(env, 20)
    ours = ours[(0,) * len(env.batch_size)] if env.batch_size else ours
    theirs = GymEnv(id, **peer_options(id))
    theirs.set_seed(0)
    start = theirs.reset(seed=0)
    actions = iter(ours["action"])
    steps = theirs.rollout(
        len(ours), lambda td: td.set("action", next(actions)), auto_reset=False, tensordict=start
    )
    for key in ("pixels" if "pixels" in steps else "observation", "reward", "terminated"):
        mine = ours["next", key.replace("pixels", "observation")]
        torch.testing.assert_close(mine, steps["next", key].to(mine.dtype))
