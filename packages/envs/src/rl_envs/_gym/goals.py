"""Asking a goal env what steps would have earned, in the way of Gymnasium-Robotics' `GoalEnv`."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, VectorEnv
from numpy.typing import NDArray
from tensordict import TensorDict, TensorDictBase

from rl_core import Unbounded, UsageError, convert
from rl_envs._gym import simulators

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
    infos, outcomes = _infos(steps), TensorDict(batch_size=steps.batch_size)
    for key, method in methods.items():
        if method is not None and len(steps):
            values = _for_each(method, achieved, desired, infos)
            spec, name = Unbounded(1, dtype=_OUTCOMES[key]), f"the result of compute_{key}"
            outcomes[key] = convert.to_tensor(values, spec, name, batch=steps.batch_size)
    return outcomes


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
    """In one call if the method takes a batch, as most do; or else step by step."""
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
    """None if it takes no batch. A missing entry of `info` is a fault in either form."""
    try:
        return method(*arguments)
    except KeyError:
        raise
    except Exception:
        return None
