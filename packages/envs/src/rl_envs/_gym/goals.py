"""Asking a goal env what steps would have earned, in the way of Gymnasium-Robotics' `GoalEnv`."""

import contextlib
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import RewardWrapper
from gymnasium.spaces import Dict
from gymnasium.vector import AsyncVectorEnv, VectorEnv
from numpy.typing import NDArray
from tensordict import TensorDict, TensorDictBase

from rl_core import Unbounded, UsageError, convert, refuse
from rl_envs._gym import simulators
from rl_envs._gym.layers import layers_by_copy

_OUTCOMES = {"reward": torch.float32, "terminated": torch.bool}


def score(vector: VectorEnv[Any, Any, Any], steps: TensorDictBase) -> TensorDictBase:
    if isinstance(vector.unwrapped, AsyncVectorEnv):
        raise UsageError(
            'hindsight replay cannot go with vectorization_mode = "async"; set env.num_workers'
        )
    methods = {key: simulators.first_method(vector, f"compute_{key}") for key in _OUTCOMES}
    if methods["reward"] is None:
        raise UsageError(
            "hindsight replay needs an env with a method "
            "compute_reward(achieved_goal, desired_goal, info)"
        )
    spaces: Any = vector.single_observation_space
    achieved, desired = (
        steps["observation", key].numpy(force=True).astype(spaces[key].dtype)
        + getattr(spaces[key], "start", spaces[key].dtype.type(0))
        for key in ("achieved_goal", "desired_goal")
    )
    if any(hasattr(x, "return_rms") for x in layers_by_copy(vector)[0]):
        refuse("hindsight replay cannot go with NormalizeReward; set learner.reward_scale instead")
    infos, outcomes = _infos(steps), TensorDict(batch_size=steps.batch_size)
    for key, method in methods.items():
        if method is not None and len(steps):
            values = _for_each(method, achieved, desired, infos)
            for wrapper in _reward_wrappers(vector) if key == "reward" else ():
                values = [wrapper.reward(x) for x in np.ravel(values)]
            spec, name = Unbounded(1, dtype=_OUTCOMES[key]), f"the result of compute_{key}"
            outcomes[key] = convert.to_tensor(values, spec, name, batch=steps.batch_size)
    return outcomes


def info_keys(vector: VectorEnv[Any, Any, Any]) -> list[str]:
    """The entries of `info` that a goal env's `compute_reward` and `compute_terminated` read."""
    space: Any = vector.single_observation_space
    if not isinstance(space, Dict) or "achieved_goal" not in space.spaces:
        return []
    goal, info = np.zeros(space["achieved_goal"].shape or (), space["achieved_goal"].dtype), _Info()
    for key in _OUTCOMES:
        method: Any = simulators.first_method(vector, f"compute_{key}")
        for arguments in ((goal, goal, info), (goal[None], goal[None], np.array([info], object))):
            with contextlib.suppress(Exception), np.errstate(all="ignore"):  # one form may fit
                method(*arguments)
    return [key for key in info if isinstance(key, str)]


class _Info(dict[Any, float]):
    """An info that notes each key that it is asked for, and gives 0 for it."""

    def __missing__(self, key: Any) -> float:
        return self.setdefault(key, 0.0)

    def __contains__(self, key: Any) -> bool:
        return self[key] == 0

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key]


def _reward_wrappers(vector: VectorEnv[Any, Any, Any]) -> list[Any]:
    """The wrappers that change what `compute_reward` gives, innermost first."""
    outside = itertools.takewhile(
        lambda x: not hasattr(x, "compute_reward"), layers_by_copy(vector)[0]
    )
    return [x for x in outside if isinstance(x, RewardWrapper)][::-1]


def _infos(steps: TensorDictBase) -> NDArray[np.object_]:
    """A dict for each step, of the numbers that `info_keys` has carried."""
    infos: list[dict[str, Any]] = [{} for _ in range(len(steps))]
    for key, column in steps.get("info", {}).items():
        *outer, last = key.split(".")
        for info, value in zip(infos, column.flatten().tolist(), strict=True):
            if not math.isnan(value):
                info[key] = value
                for name in outer:
                    info = info.setdefault(name, {})
                info[last] = value
    return np.array(infos, object)


def _for_each(
    method: Callable[..., Any], achieved: NDArray[Any], desired: NDArray[Any], infos: NDArray[Any]
) -> Any:
    """The method's result for each step, in one call if it takes a batch, as most do."""
    count = len(infos)
    # With as many rows as a goal has numbers, a result for one goal could pass for a batch's.
    size = next(x for x in itertools.count(count) if x not in achieved.shape[1:])
    rows = np.arange(size) % count
    try:
        values = _in_one_call(method, achieved[rows], desired[rows], infos[rows])
        if np.shape(values) in ((size,), (size, 1)):
            return values[:count]
        return [method(*step) for step in zip(achieved, desired, infos, strict=True)]
    except KeyError as error:
        raise UsageError(
            f"{method.__name__} reads {error}; if that is an entry of info, add it to env.info_keys"
        ) from error


def _in_one_call(method: Callable[..., Any], *arguments: NDArray[Any]) -> Any:
    """Its result, or None if it takes no batch. A missing entry of `info` still raises."""
    try:
        return method(*arguments)
    except KeyError:
        raise
    except Exception:
        return None
