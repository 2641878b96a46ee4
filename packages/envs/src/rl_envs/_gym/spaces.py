"""Gymnasium spaces as specs, with the conversions of their values in both directions."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from tensordict import TensorDict
from torch import Tensor

from rl_core import Bounded, Categorical, Composite, Spec, Unbounded, UsageError


class Codec:
    """Converts the values of `space` for a vector env whose rows we lay out as `batch`."""

    spec: Spec

    def to_torch(self, value: Any) -> Any:
        """An observation, in new memory: Gymnasium may reuse its own."""
        return torch.from_numpy(self.to_array(value))

    def to_array(self, value: Any) -> NDArray[Any]:
        raise NotImplementedError

    def to_gym(self, value: Any) -> Any:
        """An action, from a tensor or an array, within the space and in its dtype."""
        raise NotImplementedError


def codec(space: spaces.Space[Any], batch: torch.Size) -> Codec:
    """Convert the values of a Gymnasium space, `batch.numel()` at a time.

    The result has the `spec`, `to_torch(observations)` and `to_gym(actions)`. On Gymnasium's side
    the values are batched as a vector env's are.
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
        self.dtype: Any = np.float32
        if self.whole:  # torch can do little with unsigned types wider than a byte
            self.dtype = space.dtype if space.dtype.itemsize == 1 else np.int64
        self.shape = (*batch, *space.shape)
        self.gym_shape = (batch.numel(), *space.shape)
        with np.errstate(over="ignore"):
            low, high = (torch.tensor(x.astype(self.dtype)) for x in (space.low, space.high))
        self.spec = Bounded(low, high, self.shape, dtype=low.dtype)
        if low.isinf().all() and high.isinf().all():
            self.spec = Unbounded(self.shape, dtype=low.dtype)

    def to_array(self, value: Any) -> NDArray[Any]:
        return np.array(value, self.dtype, order="C").reshape(self.shape)

    def to_gym(self, value: Any) -> Any:
        action = _as_array(value, self.shape).reshape(self.gym_shape)
        action = np.minimum(np.maximum(action, self.space.low), self.space.high)
        return (np.rint(action) if self.whole else action).astype(self.space.dtype, copy=False)


class _Choices(Codec):
    """Choices count from 0 on our side, and from the space's `start` on Gymnasium's."""

    def __init__(self, space: Any, batch: torch.Size) -> None:
        self.space = space
        self.counts = np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        self.counts = self.counts.astype(np.int64)
        self.start = np.asarray(space.start, np.int64)
        self.shape = (*batch, *space.shape)
        self.gym_shape = (batch.numel(), *space.shape)
        self.spec = Categorical(self.counts.tolist(), self.shape)

    def to_array(self, value: Any) -> NDArray[Any]:
        return np.asarray(np.asarray(value, np.int64) - self.start).reshape(self.shape)

    def to_gym(self, value: Any) -> Any:
        action = _as_array(value, self.shape).reshape(self.gym_shape)
        if action.dtype.kind == "f" or np.count_nonzero(action // self.counts):
            raise UsageError(f"the action {value} is not in {self.spec}")
        return (action + self.start).astype(self.space.dtype, copy=False)


class _Nested(Codec):
    """A Dict's parts keep their names; a Tuple's are called "0", "1", and so on."""

    def __init__(self, space: Any, batch: torch.Size) -> None:
        self.is_tuple = isinstance(space, spaces.Tuple)
        parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        self.parts: dict[Any, Codec] = {key: codec(part, batch) for key, part in parts}
        self.batch = batch
        self.spec = Composite({str(k): part.spec for k, part in self.parts.items()}, shape=batch)

    def to_torch(self, value: Any) -> TensorDict:
        parts = {str(key): part.to_torch(value[key]) for key, part in self.parts.items()}
        return TensorDict(parts, self.batch)

    def to_gym(self, value: TensorDict) -> Any:
        parts = {key: part.to_gym(value[str(key)]) for key, part in self.parts.items()}
        return tuple(parts.values()) if self.is_tuple else parts


def _as_array(action: Tensor | NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    if action.shape != shape:
        raise UsageError(f"'action' has shape {list(action.shape)}, expected {list(shape)}")
    return action if isinstance(action, np.ndarray) else action.numpy(force=True)
