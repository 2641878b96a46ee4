"""The loops that NumPy cannot vectorise. Numba compiles each on its first use."""

import contextlib
import pickle
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

FAN = 16  # children of a node: a wide tree is shallow, and small beside its leaves


def _compiled(function: Callable[..., Any]) -> Any:
    """Compiled through Numba's cache, or without it if that is damaged or cannot be written."""
    plain = kernel = numba.njit(nogil=True)(function)
    with contextlib.suppress(RuntimeError):  # there is nowhere to write
        kernel = numba.njit(cache=True, nogil=True)(function)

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


@_compiled
def follow(gaps: NDArray[np.int32], starts: NDArray[np.int64], length: int) -> tuple[Any, Any]:
    """Each start's next `length` slots, the last repeated past its end; and how many differ."""
    slots = np.empty((len(starts), length), np.int64)
    counts = np.ones(len(starts), np.int64)
    for row, slot in enumerate(starts):
        if not 0 <= slot < len(gaps):
            raise IndexError("a slot is not among the buffer's rows")
        slots[row, 0] = slot
        for step in range(1, length):
            if gaps[slot]:
                slot = (slot + gaps[slot]) % len(gaps)
                counts[row] += 1
            slots[row, step] = slot
    return slots, counts


@_compiled
def move(
    gaps: NDArray[np.int32],
    backs: NDArray[np.int32],
    written: int,
    starts: NDArray[np.int64],
    steps: NDArray[np.int64],
) -> tuple[Any, Any]:
    """Where each start comes to after so many steps on or back, and how many of them it took."""
    slots, gone, size = starts.copy(), np.zeros(len(starts), np.int64), len(gaps)
    for row, slot in enumerate(starts):
        older = min(written, size) - 1 - (written - 1 - slot) % size  # the rows before it
        while gone[row] < abs(steps[row]):
            gap = gaps[slot] if steps[row] > 0 else -backs[slot]
            if gap == 0 or older + gap < 0:
                break
            slot, older = (slot + gap) % size, older + gap
            gone[row] += 1
        slots[row] = slot
    return slots, gone


@_compiled
def steps_left(gaps: NDArray[np.int32], written: int) -> NDArray[np.int32]:
    """For each filled slot, how many steps of its episode are stored from it on."""
    left = np.ones(min(written, len(gaps)), np.int32)
    for age in range(len(left)):
        slot = (written - 1 - age) % len(gaps)
        if gaps[slot]:
            left[slot] += left[(slot + gaps[slot]) % len(gaps)]
    return left


# The priority tree. `masses` are its leaves. Its nodes lie level by level, lowest first, from
# `levels[i]` on, and each has the sum and the least positive mass of the leaves below it.


@_compiled
def set_masses(
    masses: NDArray[np.float32],
    sums: NDArray[np.float64],
    least: NDArray[np.float32],
    levels: NDArray[np.int64],
    slots: NDArray[np.int64],
    values: NDArray[np.float32],
) -> None:
    """Each node is summed afresh from its children, so rounding errors never add up."""
    for i, slot in enumerate(slots):
        masses[slot] = values[i]
    for level in range(len(levels)):
        width, done = FAN ** (level + 1), -1
        for slot in slots:
            node = slot // width
            if node == done:
                continue
            total, low, done = 0.0, np.inf, node
            for child in range(node * FAN, (node + 1) * FAN):
                if level:
                    total += sums[levels[level - 1] + child]
                    low = min(low, least[levels[level - 1] + child])
                elif masses[child]:
                    total += masses[child]
                    low = min(low, masses[child])
            sums[levels[level] + node], least[levels[level] + node] = total, low


@numba.njit(nogil=True)  # type: ignore[untyped-decorator]
def _child(masses: NDArray[np.float32], first: int, rest: float) -> tuple[int, float]:
    """The child in which `rest` falls. Rounding may overshoot, but never to an empty one."""
    last = 0
    for child in range(FAN):
        mass = masses[first + child]
        if mass > 0:
            if rest < mass:
                return child, rest
            rest, last = rest - mass, child
    return last, np.inf


@_compiled
def find_masses(
    masses: NDArray[np.float32],
    sums: NDArray[np.float64],
    levels: NDArray[np.int64],
    fractions: NDArray[np.float64],
) -> NDArray[np.int64]:
    """The slot at each fraction of the total mass."""
    slots = np.empty(len(fractions), np.int64)
    for i, fraction in enumerate(fractions):
        node, rest = 0, fraction * sums[levels[-1]]
        for level in range(len(levels) - 2, -1, -1):
            child, rest = _child(sums, levels[level] + node * FAN, rest)
            node = node * FAN + child
        slots[i] = node * FAN + _child(masses, node * FAN, rest)[0]
    return slots
