"""The recurrence of `trace`, as a compiled loop for CPUs. Imported on first use."""

import contextlib
import pickle
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.extending import overload
from numpy.typing import NDArray

_OPTIONS: dict[str, Any] = {
    "fastmath": {"contract"},  # fused multiply-add; NaN keeps its rules
    "error_model": "numpy",
    "nogil": True,
}


def _compiled(function: Callable[..., Any]) -> Any:
    """Compiled through Numba's cache, or without it if that is damaged or cannot be written."""
    plain = kernel = numba.njit(**_OPTIONS)(function)
    with contextlib.suppress(RuntimeError):  # there is nowhere to write
        kernel = numba.njit(cache=True, **_OPTIONS)(function)

    def call(*arguments: object) -> Any:
        nonlocal kernel
        try:
            return kernel(*arguments)
        except (EOFError, pickle.UnpicklingError, OSError):
            with contextlib.suppress(OSError):
                kernel.recompile()  # which starts a new index, for the next process
            kernel = plain
            return kernel(*arguments)

    return call


def _at(x: Any, row: int, i: int) -> Any:
    """`x[row, i]`, or `x` itself if it is a scalar. The choice is made when compiling."""


@overload(_at, inline="always")
def _compile_at(x, row, i):  # type: ignore[no-untyped-def]  # Numba wants the same signature
    if isinstance(x, numba.types.Array):
        return lambda x, row, i: x[row, i]
    return lambda x, row, i: x


@_compiled
def trace(
    gamma: float | NDArray[np.floating],
    lmbda: float | NDArray[np.floating],
    value: NDArray[np.floating] | None,
    next_value: NDArray[np.floating],
    reward: NDArray[np.floating],
    done: NDArray[np.bool_],
    terminated: NDArray[np.bool_],
    mask: NDArray[np.bool_] | None,
    out: NDArray[np.floating],
    stride: int,
) -> None:
    """Fill `out`. Arrays are `[rows, time * stride]`; `value` and `mask` may be None.

    A `stride` of 0 means that nothing carries from step to step.
    """
    rows, size = out.shape
    real = out.dtype.type
    carry = np.zeros(size if stride else 0, out.dtype)  # stays 0 for a row's last step
    for row in range(rows):
        # The first two loops have no dependence between steps, so they become SIMD.
        for i in range(size - stride if stride else 0):
            flows = not (done[row, i] | terminated[row, i])
            if mask is not None:
                flows &= mask[row, i] & mask[row, np.uint64(i + stride)]
            rate = real(_at(gamma, row, i)) * real(_at(lmbda, row, i))
            carry[i] = rate if flows else real(0)
        for i in range(size):
            ahead = next_value[row, i]
            ahead = real(0) if terminated[row, i] else ahead
            term = reward[row, i] + real(_at(gamma, row, i)) * ahead
            if value is not None:
                term -= value[row, i]
            elif stride:
                term -= carry[i] * ahead
            if mask is not None:
                term = term if mask[row, i] else real(0)
            out[row, i] = term
        for lane in range(stride):
            total = real(0)
            for step in range(size - 1 - lane, -1, -stride):
                j = np.uint64(step)  # unsigned, to skip the check for a negative index
                total = out[row, j] + carry[j] * total
                out[row, j] = total
