"""Gymnasium spaces as specs, with the conversions of their values in both directions."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from tensordict import TensorDict
from torch import Tensor

from rl_core import Bounded, Categorical, Composite, Spec, Unbounded, UsageError, convert

OBSERVATION = "the env's observation"
_FLOAT64 = np.dtype(np.float64)


class Codec:
    """Converts the values of `space` for a vector env whose rows we lay out as `batch`."""

    spec: Spec
    start: Any = None
    """What Gymnasium calls the first choice, in the form that `convert` takes."""

    def _lay_out(self, row: Spec, batch: torch.Size) -> None:
        self.row_spec, self.spec, self.batch = row, row.batched(*batch), batch
        self._rows = (batch.numel(),)

    def to_torch(self, value: Any, name: str = OBSERVATION) -> Any:
        """An observation, checked and in new memory: Gymnasium may reuse its own."""
        return self._tensors(self.to_array(value, name))

    def to_array(self, value: Any, name: str = OBSERVATION) -> Any:
        arrays = convert.to_array(value, self.row_spec, name, batch=self._rows, start=self.start)
        return arrays if len(self.batch) == 1 else self._reshaped(arrays)

    def from_rows(self, rows: Sequence[Any], name: str = OBSERVATION) -> Any:
        """`to_torch` of values that have not been batched."""
        return self.to_torch(unbatched(rows), name)

    def _tensors(self, arrays: Any) -> Any:
        return torch.from_numpy(arrays)

    def _reshaped(self, arrays: Any) -> Any:
        return arrays.reshape(self.spec.shape)

    def to_gym(self, value: Any) -> Any:
        """An action, from a tensor or an array, within the space and in its dtype."""
        raise NotImplementedError


def codec(space: spaces.Space[Any], batch: torch.Size) -> Codec:
    """Convert the values of a Gymnasium space, `batch.numel()` at a time.

    The result has the `spec`, `to_torch(observations)` and `to_gym(actions)`. On Gymnasium's side
    the values are batched as a vector env's are; `from_rows` takes a list of observations instead.
    """
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return _Nested(space, batch)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return _Choices(space, batch)
    if isinstance(space, spaces.MultiBinary):
        return _Numbers(spaces.Box(0, 1, space.shape, np.int8), batch)
    if isinstance(space, spaces.Box):
        return _Numbers(space, batch)
    raise UsageError(
        f"the space {space} is not supported; Box, Discrete, MultiDiscrete, MultiBinary, and "
        "Dict or Tuple of these are"
    )


class _Numbers(Codec):
    def __init__(self, space: spaces.Box, batch: torch.Size) -> None:
        self.space = space
        self.whole = not np.issubdtype(space.dtype, np.floating)
        self.shape = (*batch, *space.shape)
        self.gym_shape = (batch.numel(), *space.shape)
        low, high = (torch.tensor(_as_ours(x)) for x in (space.low, space.high))
        if low.isinf().all() and high.isinf().all():
            self._lay_out(Unbounded(space.shape, dtype=low.dtype), batch)
        else:
            self._lay_out(Bounded(low, high, space.shape, dtype=low.dtype), batch)

    def to_array(self, value: Any, name: str = OBSERVATION) -> Any:
        """Most values plainly fit, and `convert`'s checks would cost a tenth of a small step."""
        if type(value) not in (tuple, np.ndarray):
            return super().to_array(value, name)
        try:
            array = np.array(value, order="C")
        except (ValueError, TypeError, RuntimeError):
            return super().to_array(value, name)
        if array.shape == self.gym_shape:
            if array.dtype == self._dtype:
                return array.reshape(self.shape)
            # A sum of squares is the quickest proof that each number fits in float32.
            if array.dtype is _FLOAT64 and not self.whole and np.vdot(array, array) < 1e76:
                return array.astype(self._dtype).reshape(self.shape)
        return super().to_array(value, name)

    @functools.cached_property
    def _dtype(self) -> np.dtype[Any]:
        return _as_ours(self.space.low).dtype

    @functools.cached_property
    def _bounds(self) -> list[NDArray[Any]]:
        """The bounds of every row, since broadcasting is slow in small arrays."""
        return [
            np.broadcast_to(x, self.gym_shape).copy() for x in (self.space.low, self.space.high)
        ]

    def to_gym(self, value: Any) -> Any:
        action, (low, high) = _as_array(value, self.shape).reshape(self.gym_shape), self._bounds
        action = np.minimum(np.maximum(action, low), high)
        return (np.rint(action) if self.whole else action).astype(self.space.dtype, copy=False)


def _as_ours(bound: NDArray[Any]) -> NDArray[Any]:
    """The bound in float32, bytes or int64: torch can do little with wider unsigned types."""
    if bound.dtype.kind == "f":
        with np.errstate(over="ignore"):
            return bound.astype(np.float32)
    if bound.dtype == np.uint64:
        bound = np.minimum(bound, np.uint64(2**63 - 1))
    return np.array(bound, bound.dtype if bound.itemsize == 1 else np.int64)


class _Choices(Codec):
    """Choices count from 0 on our side, and from the space's `start` on Gymnasium's."""

    def __init__(self, space: Any, batch: torch.Size) -> None:
        self.space = space
        self.counts = np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        self.counts = self.counts.astype(np.int64)
        self.start = np.asarray(space.start, np.int64)
        self.shape = (*batch, *space.shape)
        self.gym_shape = (batch.numel(), *space.shape)
        self._lay_out(
            Categorical(self.counts.tolist(), space.shape, start=self.start.tolist()), batch
        )

    @functools.cached_property
    def _plain(self) -> range:
        """The choices that pass as they are, where a batch is so small that Python is faster."""
        space = self.space
        plain = not space.shape and not space.start and space.dtype == np.int64
        return range(int(self.counts) if plain and self.batch.numel() < 32 else 0)

    def to_gym(self, value: Any) -> Any:
        action, plain = _as_array(value, self.shape).reshape(self.gym_shape), self._plain
        if plain and action.dtype == np.int64 and all(map(plain.__contains__, action.tolist())):
            return action.copy()
        if action.dtype.kind == "f" or np.count_nonzero(action // self.counts):
            raise UsageError(f"the action {value} is not in {self.spec}")
        return (action + self.start).astype(self.space.dtype, copy=False)


class _Nested(Codec):
    """A Dict's parts keep their names; a Tuple's are called "0", "1", and so on."""

    def __init__(self, space: Any, batch: torch.Size) -> None:
        self.is_tuple = isinstance(space, spaces.Tuple)
        parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        self.parts: dict[Any, Codec] = {key: codec(part, batch) for key, part in parts}
        self.start = {str(key): part.start for key, part in self.parts.items()}
        self._lay_out(Composite({str(k): part.row_spec for k, part in self.parts.items()}), batch)

    def _tensors(self, arrays: Any) -> TensorDict:
        parts = {str(key): part._tensors(arrays[str(key)]) for key, part in self.parts.items()}
        return TensorDict(parts, self.batch)

    def _reshaped(self, arrays: Any) -> Any:
        return {str(key): part._reshaped(arrays[str(key)]) for key, part in self.parts.items()}

    def to_gym(self, value: TensorDict) -> Any:
        parts = {key: part.to_gym(value[str(key)]) for key, part in self.parts.items()}
        return tuple(parts.values()) if self.is_tuple else parts


def unbatched(rows: Sequence[Any]) -> NDArray[np.object_]:
    """A batch that leaves each row as the env gave it. Gymnasium's `concatenate` would cast it."""
    return np.fromiter(rows, object, len(rows))


def row_of(space: spaces.Space[Any], batch: Any, index: int) -> Any:
    """One row of a batch of values of `space`."""
    if not is_unbatched(batch):
        if isinstance(space, spaces.Dict):
            return {key: row_of(part, batch[key], index) for key, part in space.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(row_of(part, batch[key], index) for key, part in enumerate(space))
    return batch[index]


def entry_of(batch: Any, key: str) -> Any:
    """One entry of a batch of Dict observations."""
    try:
        return unbatched([row[key] for row in batch]) if is_unbatched(batch) else batch[key]
    except (LookupError, TypeError):
        raise UsageError(f"{OBSERVATION} has no entry {key!r}") from None


def is_unbatched(batch: object) -> bool:
    return isinstance(batch, np.ndarray) and batch.dtype.hasobject


def _as_array(action: Tensor | NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    if action.shape != shape:
        raise UsageError(f"'action' has shape {list(action.shape)}, expected {list(shape)}")
    return action if isinstance(action, np.ndarray) else action.numpy(force=True)
