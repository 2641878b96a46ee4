"""Where a buffer's rows are kept. The first rows set the layout that all must have."""

import math
import mmap
import os
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from annotated_types import Interval
from torch import Tensor

from rl_core import UsageError, WriteError, check_memory, checked
from rl_core.nn import is_unmodified
from rl_offpolicy._replay.blocks import Blocks
from rl_offpolicy._replay.frames import LEAST_BYTES, FramePool, Stacking
from rl_offpolicy._replay.rows import Columns, Key, name
from rl_offpolicy._replay.saved_rows import SavedRows

Capacity = Annotated[int, Interval(ge=1, le=10**9)]
Layout = dict[Key, tuple[torch.Size, torch.dtype]]


class Storage(ABC):
    """Numbered slots, which the buffer fills in order. Subclass it, and write the three methods.

    Rows come and go as a dict of tensors, each with the rows on its first axis. A key is a tuple,
    such as `("next", "reward")`. The buffer saves and loads the rows through `read` and `write`.

    Args:
        max_size: How many rows it holds, up to 10⁹. The buffer keeps 4 more bytes for each in
            memory, or 9 with priorities.
    """

    @checked
    def __init__(self, max_size: Capacity) -> None:
        self.max_size = max_size
        self.layout: Layout = {}

    def _admit(self, rows: Columns) -> None:
        """Make room for rows like these, or refuse them and change nothing."""
        layout = {key: (x.shape[1:], x.dtype) for key, x in rows.items()}
        if not layout:
            raise UsageError("the data has no entries to store")
        if not self.layout:
            self.allocate(layout)
            self.layout = layout
        if layout != self.layout:
            key = next(k for k in self.layout | layout if layout.get(k) != self.layout.get(k))
            theirs, ours = (
                f"{x[key][1]} of shape {list(x[key][0])}" if key in x else "absent"
                for x in (layout, self.layout)
            )
            raise UsageError(f"{name(key)} is {theirs} in the new rows, but {ours} in the buffer's")

    @abstractmethod
    def allocate(self, layout: Layout) -> None:
        """Make room, before the first `write`, given each key's shape in one row and its dtype."""

    @abstractmethod
    def write(self, start: int, rows: Columns) -> None:
        """Copy `rows` into the slots from `start` on. They never run past the last slot."""

    @abstractmethod
    def read(self, index: Tensor, keys: Iterable[Key]) -> Columns:
        """A copy of these entries from the slots `index`, which may repeat or be empty."""

    def _row_bytes(self) -> int:
        return sum(_bytes(*entry) for entry in self.layout.values())

    def _saved(self, count: int) -> dict[str, Any]:
        """The first rows, to be read only, in the form that `SavedRows` takes."""
        rows = self.read(torch.arange(count), self.layout)
        return {"rows": [{"columns": {key: x.cpu() for key, x in rows.items()}}]}

    def _restore(self, saved: SavedRows, shift: int) -> None:
        """Write the saved rows, from the one in slot `shift` on, into the first slots."""
        for start, rows in saved.in_turn(shift):
            self.write(start, rows)


class LazyTensorStorage(Storage):
    """One tensor for each entry, allocated when the first rows arrive.

    Args:
        max_size: How many rows it holds.
        device: Where they are kept.
        compact: Keep each frame of an observation of 256 bytes or more once, though it comes again
            under `next` and in stacks of up to 64. Rows read the same either way.
    """

    @checked
    def __init__(
        self, max_size: Capacity, *, device: torch.device | str = "cpu", compact: bool = True
    ) -> None:
        super().__init__(max_size)
        self.device, self.compact = torch.device(device), compact
        self._blocks = Blocks({})
        self._observed: list[Key] = []  # whose columns, and those of `next`, hold frames' slots
        self._pools: dict[Key, FramePool] = {}

    def allocate(self, layout: Layout) -> None:
        self._planned = layout
        self._observed = [
            key
            for key, entry in layout.items()
            if self.compact
            and layout.get(("next", *key)) == entry
            and _bytes(*entry) >= LEAST_BYTES
        ]
        if not self._observed:  # or else the first rows must show how their frames are stacked
            self._reserve({})

    def _reserve(self, frames: Mapping[Key, tuple[Stacking, Tensor, int]]) -> None:
        """Given each observation's stacking, one of its frames, and the fewest to hold."""
        layout, pools, needed = dict(self._planned), {}, 0
        for key, (stacking, like, least) in frames.items():
            layout[key] = layout["next", *key] = torch.Size([stacking.count]), torch.int64
            pools[key] = stacking, like, max(self.max_size + self.max_size // 32 + 64, least)
            needed += like.nbytes * pools[key][2]
        self._check_room(needed + self.max_size * sum(_bytes(*x) for x in layout.values()), 0)
        self._blocks = Blocks(
            {key: self._empty((self.max_size, *x), dtype) for key, (x, dtype) in layout.items()}
        )
        self._pools = {k: FramePool(*x, self._empty, self._check_growth) for k, x in pools.items()}
        if pools:
            self._taken_slots = np.zeros(self.max_size, bool)

    def _check_growth(self, more: int) -> None:
        held: list[Tensor | FramePool] = [*self._blocks.columns.values(), *self._pools.values()]
        self._check_room(more, sum(x.nbytes for x in held))

    def _check_room(self, more: int, held: int) -> None:
        advice = "lower storage.max_size, or take the memmap storage"
        check_memory(held + more, f"a buffer of {self.max_size:,} rows", advice, device=self.device)

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def write(self, start: int, rows: Columns) -> None:
        rows = self._with_slots(start, rows) if self._observed else rows
        self._blocks.write(start, rows)

    def _with_slots(self, start: int, rows: Columns) -> Columns:
        """Move the rows' frames into the pools, and let go of those that the old rows had."""
        if not self._pools:
            stackings = {x: Stacking.of(rows[x], rows["next", *x]) for x in self._observed}
            self._reserve({k: (x, x.cut(rows[k])[0, 0], 0) for k, x in stackings.items()})
        rows, columns = dict(rows), self._blocks.columns
        given = {key: [x for x in (key, ("next", *key)) if x in rows] for key in self._pools}
        for key in filter(given.get, given):  # first, since a pool may fail to grow
            slots = self._pools[key].add(*(rows[own] for own in given[key]))
            rows.update(zip(given[key], slots, strict=True))
        stop = start + len(next(iter(rows.values())))
        if len(old := start + self._taken_slots[start:stop].nonzero()[0]):
            index = torch.from_numpy(old).to(self.device)
            for key, pool in self._pools.items():
                for own in given[key]:
                    pool.release(columns[own].index_select(0, index))
        self._taken_slots[start:stop] = True
        return rows

    def read(self, index: Tensor, keys: Iterable[Key]) -> Columns:
        index, columns = index.to(self.device), self._blocks.columns
        rows = {key: columns[key].index_select(0, index) for key in keys}
        for key, pool in self._pools.items():
            rows |= {own: pool.read(rows[own]) for own in (key, ("next", *key)) if own in rows}
        return rows

    def _is_stock(self) -> bool:
        """A subclass may encode as it writes, and decode as it reads."""
        return is_unmodified(self, LazyTensorStorage, LazyMemmapStorage)

    def _saved(self, count: int) -> dict[str, Any]:
        if not self._is_stock():
            return super()._saved(count)
        frames = {key: pool.state() for key, pool in self._pools.items()}
        return {"rows": self._blocks.pieces(count), "frames": frames}

    def _restore(self, saved: SavedRows, shift: int) -> None:
        if not self._is_stock() or saved.frames.keys() != {*self._observed}:
            super()._restore(saved, shift)
            return
        if pools := {key: saved.pool(key) for key in saved.frames}:
            self._reserve(
                {k: (saved.stacking(k), x[0][0], sum(map(len, x))) for k, x in pools.items()}
            )
            self._taken_slots[: len(saved)] = True
        for key, pool in self._pools.items():
            pool.restore(saved.frames[key], saved.references(key))
        for start, rows in saved.in_turn(shift, joined=False):
            self._blocks.write(start, rows)
        self._blocks.take_names(() if shift else saved.pieces)


class LazyMemmapStorage(LazyTensorStorage):
    """Like `LazyTensorStorage`, in scratch files that vanish with the process.

    Args:
        max_size: How many rows it holds.
        scratch_dir: A folder on the disk to use; by default, the system's for temporary files.
        compact: Keep each frame of a large observation once.
    """

    @checked
    def __init__(
        self, max_size: Capacity, *, scratch_dir: str | Path | None = None, compact: bool = True
    ) -> None:
        super().__init__(max_size, compact=compact)
        self.scratch_dir = Path(scratch_dir or tempfile.gettempdir()).expanduser()
        try:
            self.scratch_dir.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot use {scratch_dir} for scratch: {error.strerror}") from error

    def _check_room(self, more: int, held: int) -> None:
        if more > (free := shutil.disk_usage(self.scratch_dir).free):
            raise UsageError(
                f"{self.max_size:,} rows need {(held + more) / 1e9:,.1f} GB and {self.scratch_dir} "
                f"has {free / 1e9:,.1f} GB free; lower max_size, or choose another scratch_dir"
            )

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if (size := _bytes(shape, dtype)) < 2**14:  # a few pages are not worth a file
            return super()._empty(shape, dtype)
        try:
            with tempfile.TemporaryFile(dir=self.scratch_dir) as file:
                file.truncate(size)
                if hasattr(os, "posix_fallocate"):  # or a write to a full disk would be a SIGBUS
                    os.posix_fallocate(file.fileno(), 0, size)
                memory = mmap.mmap(file.fileno(), size)
        except OSError as error:
            raise WriteError(
                f"cannot make a scratch file of {size:,} bytes in {self.scratch_dir}: "
                f"{error.strerror}; lower max_size, or choose another scratch_dir"
            ) from error
        return torch.frombuffer(memory, dtype=dtype).view(shape)


class ListStorage(Storage):
    """A list of packed rows, which reserves nothing for those that have not come yet.

    Args:
        max_size: How many rows it holds.
    """

    @checked
    def __init__(self, max_size: Capacity) -> None:
        super().__init__(max_size)
        self._rows: list[bytes] = []
        self._places: dict[Key, slice] = {}

    def allocate(self, layout: Layout) -> None:
        start = 0
        for key, entry in layout.items():
            self._places[key] = slice(start, start := start + _bytes(*entry))

    def write(self, start: int, rows: Columns) -> None:
        parts = [rows[key].cpu().contiguous() for key in self.layout]
        count = parts[0].shape[0]
        packed = np.hstack([x.view(-1).view(torch.uint8).numpy().reshape(count, -1) for x in parts])
        self._rows[start : start + count] = map(bytes, packed)

    def read(self, index: Tensor, keys: Iterable[Key]) -> Columns:
        rows = [self._rows[slot] for slot in index.tolist()]
        if not rows:
            return {k: torch.empty(0, *self.layout[k][0], dtype=self.layout[k][1]) for k in keys}
        packed = np.frombuffer(b"".join(rows), np.uint8).reshape(len(rows), -1)
        columns = {}
        for key in keys:
            shape, dtype = self.layout[key]
            own = torch.from_numpy(packed[:, self._places[key]].flatten())
            columns[key] = own.view(dtype).view(len(rows), *shape)
        return columns


def _bytes(shape: Iterable[int], dtype: torch.dtype) -> int:
    return math.prod(shape) * dtype.itemsize
