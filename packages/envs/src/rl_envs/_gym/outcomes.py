"""What a Gymnasium env's `reset` and `step` return, beside the observation."""

import reprlib
from collections.abc import Mapping
from typing import Any

import torch
from numpy.typing import NDArray

from rl_core import Unbounded, UsageError, convert

_REWARD = Unbounded((), dtype=torch.float32)
_FLAG = Unbounded((), dtype=torch.bool)


def reset_result(result: Any) -> tuple[Any, Any]:
    """The observation and the info. A bare observation of two numbers would unpack as those."""
    pair = isinstance(result, tuple | list) and len(result) == 2
    if not pair or not isinstance(result[1], Mapping | None):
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
) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """The rewards and flags of a vector env's rows, in `shape`."""
    rows = shape[:1]
    try:
        rewards = convert.to_array(reward, _REWARD, "the env's reward", batch=rows)
    except UsageError as error:
        if "has shape" not in str(error):
            raise
        raise UsageError(
            f"{error}. If it has a reward for each of a tuple of agents, as lbforaging and rware "
            'do, set env.name = "gym-team".'
        ) from None
    return (
        rewards.reshape(shape),
        convert.to_array(terminated, _FLAG, "the env's terminated", batch=rows).reshape(shape),
        convert.to_array(truncated, _FLAG, "the env's truncated", batch=rows).reshape(shape),
    )
