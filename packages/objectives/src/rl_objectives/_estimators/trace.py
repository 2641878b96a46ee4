"""The one recurrence behind every multi-step estimator, and the choice of how to run it.

    x[t] = term[t] + carry[t] * x[t + 1]

`carry` is gamma * lambda, or 0 where the episode, the data or the real steps end. With a `value`,
`term` is the TD error and x the advantage. Without, it is reward + (gamma - carry) * next value,
and x is the lambda-return.
"""

import functools
import importlib.util
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from rl_core import UsageError
from rl_core.nn import runs_eagerly

Rate = float | Tensor
_HAS_NUMBA = importlib.util.find_spec("numba") is not None


def trace(
    gamma: Rate,
    lmbda: Rate,
    value: Tensor | None,
    next_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor,
    mask: Tensor | None,
    time_dim: int | None,
) -> Tensor:
    """x for inputs of one shape, in their common dtype; half precision runs in float32.

    With no `time_dim` nothing carries, and x is `term`.
    """
    if time_dim is not None and not -reward.ndim <= time_dim < reward.ndim:
        raise UsageError(
            f"time_dim is {time_dim}, but the inputs have shape {list(reward.shape)}; "
            "by default they are [*batch, time, 1]"
        )
    dtype = reward.dtype
    for x in (value, next_value):
        if x is not None and x.dtype is not dtype:
            dtype = torch.promote_types(dtype, x.dtype)
    work = torch.float64 if dtype == torch.float64 else torch.float32
    numbers = [_prepare(x, reward, work) for x in (gamma, lmbda, value, next_value, reward)]
    run = _loop if _HAS_NUMBA and runs_eagerly() and reward.is_cpu and reward.numel() > 0 else _scan
    out = run(numbers, done, terminated, mask, time_dim)
    return out if dtype is work or not dtype.is_floating_point else out.to(dtype)


def _prepare(x: Rate | None, like: Tensor, dtype: torch.dtype) -> Rate | None:
    if x is None or type(x) is float:
        return x
    if not isinstance(x, Tensor):
        return float(x)
    if x.dtype is not dtype or x.ndim != like.ndim or x.numel() == 1:
        return x.to(like.device, dtype).expand_as(like)
    return x


@functools.cache
def _kernel() -> Callable[..., None]:
    from rl_objectives._estimators.trace_kernel import trace

    return trace


def _loop(
    numbers: list[Any], done: Tensor, terminated: Tensor, mask: Tensor | None, time_dim: int | None
) -> Tensor:
    shape = done.shape
    rows = 1 if time_dim is None else math.prod(shape[:time_dim])
    try:
        arrays: list[Any] = [
            x if x is None or type(x) is float else x.numpy().ravel().reshape(rows, -1)
            for x in (*numbers, done, terminated, mask)
        ]
    except RuntimeError:  # a gradient is wanted, or there is no memory to read, as under vmap
        return _scan(numbers, done, terminated, mask, time_dim)
    out = np.empty_like(arrays[4])
    _kernel()(*arrays, out, 0 if time_dim is None else out.shape[1] // shape[time_dim])
    return torch.from_numpy(out.reshape(shape))


def _scan(
    numbers: list[Any], done: Tensor, terminated: Tensor, mask: Tensor | None, time_dim: int | None
) -> Tensor:
    """The same in log2(time) parallel steps, each of which doubles how far a step looks ahead."""
    gamma, lmbda, value, next_value, reward = numbers
    real = torch.ones_like(done) if mask is None else mask
    flows = torch.zeros_like(done)
    if time_dim is not None:
        flows = real & ~(done | terminated) & ahead(real, time_dim)
    carry = flows.to(reward.dtype) * _keep(gamma, real) * _keep(lmbda, real)
    next_value = next_value.where(real & ~terminated, 0)
    if value is None:
        term = reward.where(real, 0) + (_keep(gamma, real) - carry) * next_value
    else:
        term = (reward - value).where(real, 0) + _keep(gamma, real) * next_value
    reach = 1
    while time_dim is not None and reach < term.shape[time_dim]:
        term = term + carry * ahead(term, time_dim, reach)
        carry = carry * ahead(carry, time_dim, reach)
        reach *= 2
    return term


def _keep(rate: Rate, real: Tensor) -> Rate:
    return rate.where(real, 0) if isinstance(rate, Tensor) else rate


def ahead(x: Tensor, time_dim: int, steps: int = 1) -> Tensor:
    """x[t + steps], and zero past the end."""
    x = x.movedim(time_dim, -1)
    return pad(x, (0, steps))[..., steps:].movedim(-1, time_dim)
