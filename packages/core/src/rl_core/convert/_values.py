"""Observations, rewards and flags, as their specs describe them."""

import functools
import logging
import numbers
import reprlib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import TensorDict
from torch import Tensor

from rl_core._errors import UsageError
from rl_core._specs import Categorical, Composite, Spec

log = logging.getLogger("rl_core")
Shape = tuple[int, ...]
Start = int | NDArray[np.int64] | Mapping[str, "Start"] | None


def to_array(
    value: object, spec: Spec, name: str, *, batch: Shape = (), start: Start = None
) -> Any:
    """`value` as a new array with the spec's shape and dtype, or a dict of them for a composite.

    Floats are rounded to the spec's precision, and axes of size 1 may be added or dropped. Any
    other change is a `UsageError`, as is a choice out of range. Bounds are not checked.

    Args:
        value: Numbers, as an array, a tensor or nested lists. For a composite, a mapping or a
            sequence of its parts, or an object array that holds one of those for each row.
        spec: One row's spec.
        name: What messages call the value.
        batch: The axes that come before the spec's.
        start: The number by which `value` names the first choice, which becomes 0. For a
            composite, a mapping with each part's.
    """
    leaf: Any = spec
    if not hasattr(spec, "dtype"):  # a composite; `isinstance` is slow for abstract classes
        starts: Any = start or {}
        return {
            key: to_array(part, leaf[key], f"{name}.{key}", batch=batch, start=starts.get(key))
            for key, part in split(value, leaf.keys(), name, batch).items()
        }
    array = exact(value, _numpy_dtype(leaf.dtype), batch, leaf.shape, name)
    if hasattr(spec, "n"):
        _count_from_zero(array, np.asarray(leaf.n), start, name)
    return array


def to_tensor(
    value: object, spec: Spec, name: str, *, batch: Shape = (), start: Start = None
) -> Any:
    """As `to_array`, but a tensor, or a TensorDict for a composite.

    A tensor keeps its device and its gradient, and is not copied if it fits as it is.
    """
    leaf: Any = spec
    if isinstance(spec, Composite):
        starts: Any = start or {}
        parts = {
            key: to_tensor(part, spec[key], f"{name}.{key}", batch=batch, start=starts.get(key))
            for key, part in split(value, spec.keys(), name, batch).items()
        }
        return TensorDict(parts, (*batch, *spec.shape))
    if not isinstance(value, Tensor):
        array = to_array(value, spec, name, batch=batch, start=start)
        return torch.from_numpy(array).to(leaf.dtype)
    if value.shape != (*batch, *spec.shape):
        _check_shape(value.shape, batch, spec.shape, name)
        value = value.reshape((*batch, *spec.shape))
    choices = isinstance(spec, Categorical)
    fits = value.dtype == leaf.dtype or (
        leaf.dtype is torch.float32 and value.dtype is not torch.float64
    )
    if (
        choices or not fits
    ) and not torch.compiler.is_compiling():  # a graph cannot look at the values
        array = to_array(value, spec, name, batch=batch, start=start)
        if choices:
            return torch.from_numpy(array).to(value.device)
    if choices and start is not None:
        value = value - torch.as_tensor(start, device=value.device)
    return value.to(leaf.dtype)


def split(value: Any, keys: Collection[str], name: str, batch: Shape = ()) -> dict[str, Any]:
    """The parts of a composite value. A sequence's are called "0", "1", and so on."""
    if batch and isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1:
        rows = [split(row, keys, name, batch[1:]) for row in value]
        return {key: np.fromiter((row[key] for row in rows), object) for key in keys}
    parts = by_name(value, name)
    if parts.keys() == keys:
        return parts
    for key in keys:
        if key not in parts:
            raise UsageError(f"{name} has no entry {key!r}; it has {list(parts)}")
    _warn_once(f"{name} has {sorted(parts.keys() - keys)}, which its space lacks; left out")
    return {key: parts[key] for key in keys}


def by_name(value: Any, name: str) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return {str(key): part for key, part in value.items()}
    if isinstance(value, tuple | list) or (isinstance(value, np.ndarray | Tensor) and value.ndim):
        return {str(index): part for index, part in enumerate(value)}
    raise UsageError(f"{name} should be a dict or a tuple, not {reprlib.repr(value)}")


def exact(value: Any, dtype: np.dtype[Any], batch: Shape, shape: Shape, name: str) -> NDArray[Any]:
    """`value` as a new array of `dtype` and the shape `[*batch, *shape]`."""
    array = as_numbers(value)
    if array is None:
        return _piece_by_piece(value, dtype, batch, shape, name)
    if array.shape != (whole := (*batch, *shape)):
        _check_shape(array.shape, batch, shape, name)
        array = array.reshape(whole)
    if array.dtype == dtype:
        return array
    if dtype.kind != "f":
        return _to_whole(array, dtype, name)
    try:
        return _to_float(array, dtype)
    except FloatingPointError:
        largest = np.abs(array[np.isfinite(array)].astype(np.longdouble)).max()
        raise UsageError(f"{name} has a number of size {largest}, too large for {dtype}") from None


def as_numbers(value: Any) -> NDArray[Any] | None:
    """A new array of `value`, or None if NumPy cannot read it as one block of real numbers."""
    if type(value) is np.ndarray:
        if value.dtype.hasobject and value.ndim:
            value = value.tolist()
    elif type(value) is not tuple and isinstance(value, Tensor):
        value = (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
    try:
        array = np.array(value, order="C")
    except (ValueError, TypeError, RuntimeError):  # rows of unlike shapes, or tensors on a device
        return None
    return array if array.dtype.kind in "biuf" else None


def _piece_by_piece(
    value: Any, dtype: np.dtype[Any], batch: Shape, shape: Shape, name: str
) -> NDArray[Any]:
    """Convert each row alone, down to the one that is at fault, if any is."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    whole = (*batch, *shape)
    if isinstance(value, list | tuple):
        if whole and len(value) == whole[0]:
            inner = (batch[1:], shape) if batch else ((), shape[1:])
            return np.array([exact(row, dtype, *inner, name) for row in value], dtype)
        if len(value) == 1:
            return exact(value[0], dtype, batch, shape, name)
        raise UsageError(f"{name} is {reprlib.repr(value)}, expected numbers of shape {[*whole]}")
    if not isinstance(value, numbers.Real):
        raise UsageError(f"{name} holds {reprlib.repr(value)}, which is not a real number")
    try:  # such as a fraction, or an integer of more than 64 bits
        return exact(float(value), dtype, batch, shape, name)
    except OverflowError:
        raise UsageError(f"{name} has a number that is too large for {dtype}") from None


def same_but_for_ones(one: Shape, other: Shape) -> bool:
    return [size for size in one if size != 1] == [size for size in other if size != 1]


def _check_shape(found: Shape, batch: Shape, shape: Shape, name: str) -> None:
    if not same_but_for_ones(found, (*batch, *shape)):
        if found[: len(batch)] == batch:
            found, batch = found[len(batch) :], ()
        raise UsageError(f"{name} has shape {[*found]}, expected {[*batch, *shape]}")


@np.errstate(over="raise", under="ignore")
def _to_float(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    return array.astype(dtype)


@np.errstate(invalid="ignore")
def _to_whole(array: NDArray[Any], dtype: np.dtype[Any], name: str) -> NDArray[Any]:
    converted = array.astype(dtype)
    changed = converted != array
    if array.dtype.kind == "f":  # NumPy rounds a large integer that shares a list with a float
        changed |= np.abs(array) >= np.float64(2**53)
    if np.count_nonzero(changed):
        fault = "is neither true nor false" if dtype.kind == "b" else f"does not fit in {dtype}"
        raise UsageError(f"{name} holds {array[changed].flat[0]}, which {fault}")
    return converted


def _count_from_zero(array: NDArray[Any], counts: NDArray[Any], start: Any, name: str) -> None:
    if start is not None:
        array -= (start := np.asarray(start))
    if np.count_nonzero(outside := array // counts):
        place = np.flatnonzero(outside)[0]
        first, count = (np.broadcast_to(x, array.shape).flat[place] for x in (start, counts))
        first = first or 0
        raise UsageError(
            f"{name} holds {array.flat[place] + first}, which is not one of the choices from "
            f"{first} to {first + count - 1}"
        )


@functools.cache
def _numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return np.dtype("float32" if dtype is torch.bfloat16 else str(dtype).removeprefix("torch."))


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)
