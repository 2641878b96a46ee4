"""Transforms of observations: stacking them, and shrinking images."""

import copy
from collections.abc import Collection, Sequence
from typing import Annotated, Any

import torch
from annotated_types import Interval
from tensordict import NestedKey, unravel_key
from torch import Tensor
from torch.nn.functional import interpolate

from rl_core import (
    Bounded,
    Categorical,
    Composite,
    Spec,
    Unbounded,
    UsageError,
    checked,
    did_you_mean,
)
from rl_envs._transforms.episodes import with_specs
from rl_envs._transforms.transformed_env import Entries, Transform

Keys = Sequence[str | tuple[str, ...]]
_Side = Annotated[int, Interval(ge=1, le=8192)]


class _OfObservations(Transform):
    """Transforms each of some observations alone.

    Args:
        in_keys: The entries, such as "observation.camera". By default, those of `observation`
            that it suits, in each team.
    """

    _wants = "observation"

    @checked
    def __init__(self, *, in_keys: Keys | None = None) -> None:
        self.in_keys = in_keys

    def transform_spec(self, spec: Composite, groups: Sequence[Any]) -> Composite:
        default = [(group, "observation") if group else ("observation",) for group in groups]
        roots = [tuple(x.split(".") if isinstance(x, str) else x) for x in self.in_keys or default]
        leaves = dict(spec.leaves())
        self._shapes: dict[NestedKey, torch.Size] = {}
        changes: dict[NestedKey, Spec] = {}
        for root in roots:
            found = {path: leaf for path, leaf in leaves.items() if path[: len(root)] == root}
            name, count = ".".join(root), len(changes)
            if not found:
                hint = did_you_mean(name, [".".join(path) for path in leaves])
                raise UsageError(f"{type(self).__name__} finds no entry {name!r}. {hint}")
            for path, leaf in found.items():
                shape = leaf.shape[len(spec[path[:-1]].shape) :]
                if self._suits(leaf, shape):
                    self._shapes[unravel_key(path)] = shape
                    changes[path] = self._spec(leaf, shape)
            if len(changes) == count:
                raise UsageError(
                    f"{type(self).__name__} needs {self._wants}, but {name!r} is {spec[root]}"
                )
        return with_specs(spec, changes)

    def reset(self, entries: Entries) -> Entries:
        return {key: self._apply(entries[key], shape) for key, shape in self._shapes.items()}

    def only_for(self, keys: Collection[NestedKey]) -> Transform:
        narrowed = copy.copy(self)
        narrowed._shapes = {key: shape for key, shape in self._shapes.items() if key in keys}
        return narrowed

    def _suits(self, leaf: Any, shape: torch.Size) -> bool:
        """Whether it applies to this entry. `shape` is one observation's, here and below."""
        return True

    def _apply(self, x: Tensor, shape: torch.Size) -> Tensor:
        raise NotImplementedError

    def _shape(self, shape: torch.Size) -> list[int]:
        """The shape that `_apply` gives. Applying it to find out could take all the memory."""
        raise NotImplementedError

    def _spec(self, leaf: Any, shape: torch.Size) -> Spec:
        """The result's spec. Pixels that are mixed stay within the range of all of them."""
        size = [*leaf.shape[: len(leaf.shape) - len(shape)], *self._shape(shape)]
        if isinstance(leaf, Bounded):
            low, high = _unexpanded(leaf.low).min(), _unexpanded(leaf.high).max()
            return Bounded(low, high, size, dtype=leaf.dtype)
        return Unbounded(size, dtype=leaf.dtype, device=leaf.device)


def _unexpanded(x: Tensor) -> Tensor:
    """`x` with one entry on each axis along which it is only broadcast."""
    return x[tuple(slice(None) if stride else slice(1) for stride in x.stride())]


def _channel_axis(shape: torch.Size) -> int:
    """A 3-D image's channels are beside two equal axes, or else at its shorter end."""
    if (shape[0] == shape[1] >= 8) != (shape[1] == shape[2] >= 8):
        return -1 if shape[0] == shape[1] else -3
    return -3 if shape[0] < shape[-1] else -1


def _is_picture(leaf: Any) -> bool:
    numbers = isinstance(leaf, Bounded | Unbounded)
    return numbers and (leaf.dtype == torch.uint8 or leaf.dtype.is_floating_point)


def _as_before(x: Tensor, like: Tensor) -> Tensor:
    """`x`, a weighted mean of `like`, in its dtype and not rounded out of its range."""
    if like.is_floating_point():
        return x.clamp(like.min(), like.max()).to(like.dtype)
    return x.round_().to(like.dtype)


class GrayScale(_OfObservations):
    """Turns RGB images grey by ITU-R BT.601's weights. One channel remains, and the dtype."""

    _wants = "an image with 3 channels, first or last"

    def _suits(self, leaf: Any, shape: torch.Size) -> bool:
        return _is_picture(leaf) and len(shape) == 3 and shape[_channel_axis(shape)] == 3

    def _apply(self, x: Tensor, shape: torch.Size) -> Tensor:
        axis = _channel_axis(shape)
        weights = torch.tensor([0.299, 0.587, 0.114], device=x.device)
        return _as_before(x.movedim(axis, -1).float() @ weights, x).unsqueeze(axis)

    def _shape(self, shape: torch.Size) -> list[int]:
        size = list(shape)
        size[_channel_axis(shape)] = 1
        return size


class Resize(_OfObservations):
    """Resizes images, bilinearly and with antialiasing. Bytes stay bytes.

    Args:
        w: The new width.
        h: The new height; by default, the width.
    """

    _wants = "an image, with no channel axis or one that is first or last"

    @checked
    def __init__(self, w: _Side, h: _Side | None = None, **options: Any) -> None:
        super().__init__(**options)
        self.size = (h or w, w)

    def _suits(self, leaf: Any, shape: torch.Size) -> bool:
        return _is_picture(leaf) and len(shape) in (2, 3)

    def _apply(self, x: Tensor, shape: torch.Size) -> Tensor:
        axis = -3 if len(shape) == 2 else _channel_axis(shape)
        planes = x.unsqueeze(-3) if len(shape) == 2 else x.movedim(axis, -3)
        direct = x.dtype == torch.uint8 and x.is_cpu  # torch has a fast kernel for these
        rows = planes.reshape(-1, *planes.shape[-3:])
        out = interpolate(
            rows if direct else rows.float(), self.size, mode="bilinear", antialias=True
        )
        out = (out if direct else _as_before(out, x)).reshape(*planes.shape[:-2], *self.size)
        return (out.squeeze(-3) if len(shape) == 2 else out.movedim(-3, axis)).contiguous()

    def _shape(self, shape: torch.Size) -> list[int]:
        if len(shape) == 2:
            return [*self.size]
        return [*self.size, shape[-1]] if _channel_axis(shape) == -1 else [shape[0], *self.size]


class CatFrames(_OfObservations):
    """Joins the last `N` observations, oldest first. An episode starts with its first, repeated.

    Args:
        N: How many.
        dim: The axis to join along, counted from the end. By default, a vector's or an image's
            channel axis; a single number or an image without channels gets a new last axis.
    """

    @checked
    def __init__(
        self,
        N: Annotated[int, Interval(ge=1, le=1024)],
        dim: Annotated[int, Interval(le=-1)] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.N, self.dim = N, dim

    def _frame(self, x: Tensor, shape: torch.Size) -> tuple[Tensor, int]:
        if self.dim is not None:
            return x, self.dim
        if len(shape) in (0, 2):
            return x.unsqueeze(-1), -1
        return x, _channel_axis(shape) if len(shape) == 3 else -1

    def _apply(self, x: Tensor, shape: torch.Size) -> Tensor:
        frame, axis = self._frame(x, shape)
        return torch.cat([frame] * self.N, axis)

    def step(self, entries: Entries, before: Entries) -> Entries:
        written: Entries = {}
        for key, shape in self._shapes.items():
            frame, axis = self._frame(entries[key], shape)
            size = frame.shape[axis]
            written[key] = before[key].roll(-size, axis)
            written[key].narrow(axis, -size, size).copy_(frame)
        return written

    def _spec(self, leaf: Any, shape: torch.Size) -> Spec:
        if self.dim is not None and -self.dim > len(shape):
            raise UsageError(
                f"CatFrames cannot join observations of {list(shape)} on axis {self.dim}"
            )
        like, axis = self._frame(torch.empty(()).expand(leaf.shape), shape)
        size = list(like.shape)
        size[axis] *= self.N

        def joined(limit: Tensor) -> Tensor:
            frame = _unexpanded(self._frame(limit, shape)[0])
            if frame.min() == frame.max():
                return frame.min()
            return torch.cat([frame] * self.N, axis) if frame.shape[axis] > 1 else frame

        if isinstance(leaf, Bounded):
            return Bounded(joined(leaf.low), joined(leaf.high), size, dtype=leaf.dtype)
        if isinstance(leaf, Categorical):
            counts = torch.as_tensor(leaf.n, device=leaf.device).expand(leaf.shape)
            start = None if leaf.start is None else joined(leaf.start)
            return Categorical(joined(counts).expand(size), dtype=leaf.dtype, start=start)
        return Unbounded(size, dtype=leaf.dtype, device=leaf.device)
