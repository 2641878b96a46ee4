"""Specs: the shape, dtype and range of an env's entries."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import ItemsView, Iterator, KeysView, Mapping, Sequence
from typing import Any, Self

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase

Shape = int | Sequence[int]
Device = torch.device | str | None


def _size(shape: Shape) -> torch.Size:
    return torch.Size([shape] if isinstance(shape, int) else shape)


class Spec(ABC):
    """What an entry looks like, batch axes included."""

    shape: torch.Size

    @abstractmethod
    def rand(self, shape: Shape = ()) -> Any:
        """A random value, with `shape` as extra leading axes."""

    @abstractmethod
    def zero(self, shape: Shape = ()) -> Any:
        """Zeros, with `shape` as extra leading axes."""

    @abstractmethod
    def is_in(self, value: object) -> bool:
        """Whether `value`, which may have extra leading axes, has this shape, dtype and range."""

    def batched(self, *batch: int) -> Self:
        """This spec with `batch` as leading axes."""
        return self._rebatch(0, batch)

    def unbatched(self, ndim: int) -> Self:
        """This spec without its first `ndim` axes."""
        return self._rebatch(ndim, ())

    def _rebatch(self, drop: int, add: Sequence[int]) -> Self:
        spec = copy.copy(self)
        spec.shape = torch.Size([*add, *self.shape[drop:]])
        for name, value in vars(self).items():
            if isinstance(value, torch.Tensor):
                setattr(spec, name, value[(0,) * drop].expand(spec.shape))
        return spec


class _Leaf(Spec):
    def __init__(self, shape: Shape, dtype: torch.dtype | None, device: Device) -> None:
        self.shape = _size(shape)
        self.dtype = dtype or torch.get_default_dtype()
        self.device = torch.device(device or "cpu")

    def zero(self, shape: Shape = ()) -> torch.Tensor:
        return torch.zeros(_size(shape) + self.shape, dtype=self.dtype, device=self.device)

    def is_in(self, value: object) -> bool:
        return (
            isinstance(value, torch.Tensor)
            and value.dtype == self.dtype
            and value.shape[max(value.ndim - len(self.shape), 0) :] == self.shape
            and bool(self._in_range(value.to(self.device)).all())
        )

    @abstractmethod
    def _in_range(self, value: torch.Tensor) -> torch.Tensor: ...

    def _uniform(self, shape: Shape) -> torch.Tensor:
        """Draw uniform numbers in float64, on the CPU, since not every device has that type."""
        return torch.rand(_size(shape) + self.shape, dtype=torch.float64, device="cpu")

    def __repr__(self) -> str:
        limits = "".join(
            f"{name}={_brief(getattr(self, name))}, "
            for name in ("n", "low", "high")
            if hasattr(self, name)
        )
        return f"{type(self).__name__}({limits}shape={list(self.shape)}, dtype={self.dtype})"


def _brief(limit: int | torch.Tensor) -> str:
    values = torch.as_tensor(limit).unique().tolist() or [0]
    return f"{values[0]:g}" if len(values) == 1 else f"{values[0]:g}..{values[-1]:g}"


class Unbounded(_Leaf):
    """Any finite numbers."""

    def __init__(
        self, shape: Shape = (1,), *, dtype: torch.dtype | None = None, device: Device = None
    ) -> None:
        super().__init__(shape, dtype, device)

    def rand(self, shape: Shape = ()) -> torch.Tensor:
        return torch.randn(_size(shape) + self.shape, device=self.device).to(self.dtype)

    def _in_range(self, value: torch.Tensor) -> torch.Tensor:
        return value.isfinite()


class Bounded(_Leaf):
    """Numbers from `low` to `high`, both included. A bound may be infinite, or vary by element."""

    def __init__(
        self,
        low: Any,
        high: Any,
        shape: Shape | None = None,
        *,
        dtype: torch.dtype | None = None,
        device: Device = None,
    ) -> None:
        dtype = dtype or torch.get_default_dtype()
        low, high = (torch.as_tensor(x, dtype=dtype, device=device) for x in (low, high))
        if shape is None:
            shape = torch.broadcast_shapes(low.shape, high.shape) or (1,)
        super().__init__(shape, dtype, low.device)
        self.low: torch.Tensor = low.expand(self.shape)
        self.high: torch.Tensor = high.expand(self.shape)
        if not (low <= high).all():
            raise ValueError(f"low must not exceed high, as it does in {self}")
        self._finite = dtype.is_floating_point and bool((high - low).isfinite().all())

    def rand(self, shape: Shape = ()) -> torch.Tensor:
        if self._finite:
            share = torch.rand(_size(shape) + self.shape, dtype=self.dtype, device=self.device)
            return self.low.lerp(self.high, share)
        low, high, u = self.low.cpu().double(), self.high.cpu().double(), self._uniform(shape)
        if not self.dtype.is_floating_point:
            return (low + u * (high - low + 1)).floor().minimum(high).to(self.dtype).to(self.device)
        normal = torch.randn_like(u)
        one_sided = torch.where(low.isfinite(), low + normal.abs(), high - normal.abs())
        value = torch.where(low.isfinite() | high.isfinite(), one_sided, normal)
        value = torch.where(low.isfinite() & high.isfinite(), low + u * (high - low), value)
        return value.to(self.dtype).to(self.device)

    def _in_range(self, value: torch.Tensor) -> torch.Tensor:
        return (self.low <= value) & (value <= self.high)


class Categorical(_Leaf):
    """Choices from 0 to `n - 1`. A sequence as `n` gives each element its own count.

    `start` is what the simulator calls the first choice, if not 0. Only a loaded policy heeds it.
    """

    start: torch.Tensor | None = None

    def __init__(
        self,
        n: Any,
        shape: Shape | None = None,
        *,
        dtype: torch.dtype = torch.int64,
        device: Device = None,
        start: Any = None,
    ) -> None:
        counts = torch.as_tensor(n, device=device)
        if counts.is_floating_point() or not (counts > 0).all():
            raise ValueError(f"n must be a whole number from 1 up, not {n}")
        super().__init__(counts.shape if shape is None else shape, dtype, counts.device)
        self.n: int | torch.Tensor = counts.expand(self.shape) if counts.ndim else int(counts)
        if start is not None and (first := torch.as_tensor(start, device=self.device)).any():
            self.start = first.expand(self.shape)

    def rand(self, shape: Shape = ()) -> torch.Tensor:
        if isinstance(self.n, int):
            size = _size(shape) + self.shape
            return torch.randint(self.n, size, dtype=self.dtype, device=self.device)
        return (self._uniform(shape) * self.n.cpu()).floor().to(self.dtype).to(self.device)

    def _in_range(self, value: torch.Tensor) -> torch.Tensor:
        return (value >= 0) & (value < self.n)


class Composite(Spec):
    """Specs by key. `shape` is the leading axes that they all share."""

    def __init__(
        self, specs: Mapping[str, Spec] | None = None, /, *, shape: Shape = (), **named: Spec
    ) -> None:
        self.shape = _size(shape)
        self._specs = {**(specs or {}), **named}
        for key, spec in self.items():
            if spec.shape[: len(self.shape)] != self.shape:
                raise ValueError(
                    f"the shape of {key!r}, {list(spec.shape)}, must start with the composite's, "
                    f"{list(self.shape)}"
                )

    def __getitem__(self, key: NestedKey) -> Any:
        if isinstance(key, str):
            return self._specs[key]
        return self[key[0]][key[1:]] if len(key) > 1 else self[key[0]] if key else self

    def __iter__(self) -> Iterator[str]:
        return iter(self._specs)

    def keys(self) -> KeysView[str]:
        return self._specs.keys()

    def items(self) -> ItemsView[str, Spec]:
        return self._specs.items()

    def leaves(self) -> Iterator[tuple[tuple[str, ...], Any]]:
        """Every spec that is not a composite, at any depth, with its key, in order of key."""
        for key, spec in sorted(self.items()):
            if isinstance(spec, Composite):
                yield from (((key, *inner), leaf) for inner, leaf in spec.leaves())
            else:
                yield (key,), spec

    def rand(self, shape: Shape = ()) -> TensorDict:
        return TensorDict({k: s.rand(shape) for k, s in self.items()}, _size(shape) + self.shape)

    def zero(self, shape: Shape = ()) -> TensorDict:
        return TensorDict({k: s.zero(shape) for k, s in self.items()}, _size(shape) + self.shape)

    def is_in(self, value: object) -> bool:
        return isinstance(value, TensorDictBase) and all(
            spec.is_in(value.get(key, None)) for key, spec in self.items()
        )

    def _rebatch(self, drop: int, add: Sequence[int]) -> Self:
        spec = super()._rebatch(drop, add)
        spec._specs = {key: inner._rebatch(drop, add) for key, inner in self.items()}
        return spec

    def __repr__(self) -> str:
        entries = "".join(f"{key}={spec}, " for key, spec in self.items())
        return f"Composite({entries}shape={list(self.shape)})"
