"""What a Gymnasium env's `reset` and `step` return, beside the observation."""

import math
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rl_core import Unbounded, UsageError, convert

_REWARD = Unbounded((), dtype=torch.float32)
_FLAG = Unbounded((), dtype=torch.bool)
_FLOATS = {float, np.float32, np.float64}


def reset_result(result: Any) -> tuple[Any, Any]:
    """The observation and the info. A bare observation is refused, even one of two numbers."""
    pair = isinstance(result, (tuple, list)) and len(result) == 2
    if not pair or not (result[1] is None or isinstance(result[1], (dict, Mapping))):
        raise UsageError(
            f"the env's reset must return (observation, info), not {reprlib.repr(result)}"
        )
    return result[0], result[1] or {}


def step(env: Any, action: Any) -> tuple[Any, Any, Any, Any, Any]:
    try:
        observation, reward, terminated, truncated, info = env.step(action)
    except ValueError as error:
        if "(expected 5, got 4)" not in str(error):  # raised here, or in the first wrapper
            raise
        raise UsageError(
            "the env's step returns 4 values, as in the old Gym; it must return "
            "(observation, reward, terminated, truncated, info)"
        ) from error
    return observation, reward, terminated, truncated, info or {}


def columns(
    reward: object, terminated: object, truncated: object, shape: tuple[int, ...]
) -> tuple[NDArray[Any], ...]:
    """A vector env's rewards, and its flags `terminated`, `truncated` and `done`, in `shape`."""
    rows = shape[:1]
    if type(reward) is tuple and _is_ordinary(reward, terminated, truncated, rows[0]):
        flags = np.zeros((3, *shape), bool)
        return np.array(reward, np.float32).reshape(shape), flags[0], flags[1], flags[2]
    try:
        rewards = convert.to_array(reward, _REWARD, "the env's reward", batch=rows)
    except UsageError as error:
        if "has shape" not in str(error):
            raise
        raise UsageError(
            f"{error}. If it has a reward for each of a tuple of agents, as lbforaging and rware "
            'do, set env.name = "gym-team".'
        ) from None
    ended = convert.to_array(terminated, _FLAG, "the env's terminated", batch=rows).reshape(shape)
    cut = convert.to_array(truncated, _FLAG, "the env's truncated", batch=rows).reshape(shape)
    return rewards.reshape(shape), ended, cut, ended | cut


def _is_ordinary(rewards: tuple[Any, ...], terminated: Any, truncated: Any, rows: int) -> bool:
    """Whether copies gave floats and went on. `convert`'s checks would cost a fifth of a step."""
    try:
        goes_on = type(terminated) is tuple and terminated == truncated == (False,) * rows
        floats = goes_on and len(rewards) == rows and _FLOATS.issuperset(map(type, rewards))
        return floats and math.hypot(*rewards) < 1e38  # so that each fits in float32
    except (ValueError, RuntimeError):  # a flag is an array or a tensor
        return False
