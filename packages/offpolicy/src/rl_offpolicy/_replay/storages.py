"""Where a buffer's rows are kept. The first rows set the layout that all must have."""

import math
import mmap
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from annotated_types import Interval
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from rl_core import UsageError, WriteError, check_memory, checked
from rl_offpolicy._replay.rows import Columns, Key, name

Capacity = Annotated[int, Interval(ge=1, le=10**9)]
Layout = dict[Key, tuple[torch.Size, torch.dtype]]


class Storage(ABC):
    """Numbered slots, which the buffer fills in order. Subclass it, and write the three methods.

    Rows come and go as a dict of tensors, each with the rows on its first axis. A key is a tuple,
    such as `("next", "reward")`. The buffer saves and loads the rows through `read` and `write`.

    Args:
        max_size: How many rows it holds.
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

    def _first(self, count: int) -> Columns:
        """The first rows, on the CPU and to be read only."""
        return {key: x.cpu() for key, x in self.read(torch.arange(count), self.layout).items()}


class LazyTensorStorage(Storage):
    """One tensor for each entry, allocated when the first rows arrive.

    Args:
        max_size: How many rows it holds.
        device: Where they are kept.
    """

    @checked
    def __init__(self, max_size: Capacity, *, device: torch.device | str = "cpu") -> None:
        super().__init__(max_size)
        self.device = torch.device(device)
        self._columns: Columns = {}

    def allocate(self, layout: Layout) -> None:
        self._check_room(self.max_size * sum(_bytes(*entry) for entry in layout.values()))
        self._columns = {
            key: self._empty((self.max_size, *shape), dtype)
            for key, (shape, dtype) in layout.items()
        }

    def _check_room(self, needed: int) -> None:
        advice = "lower storage.max_size, or take the memmap storage"
        check_memory(needed, f"a buffer of {self.max_size:,} rows", advice, device=self.device)

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def write(self, start: int, rows: Columns) -> None:
        for key, value in rows.items():
            self._columns[key][start : start + value.shape[0]] = value

    def read(self, index: Tensor, keys: Iterable[Key]) -> Columns:
        index = index.to(self.device)
        return {key: self._columns[key].index_select(0, index) for key in keys}

    def _first(self, count: int) -> Columns:
        if type(self) not in (LazyTensorStorage, LazyMemmapStorage):  # it may decode as it reads
            return super()._first(count)
        # Of a plain slice, torch.save would write the empty slots too.
        return {key: from_dlpack(x[:count].cpu()) for key, x in self._columns.items()}


class LazyMemmapStorage(LazyTensorStorage):
    """Like `LazyTensorStorage`, in scratch files that vanish with the process.

    Args:
        max_size: How many rows it holds.
        scratch_dir: A folder on the disk to use; by default, the system's for temporary files.
    """

    @checked
    def __init__(self, max_size: Capacity, *, scratch_dir: str | Path | None = None) -> None:
        super().__init__(max_size)
        self.scratch_dir = Path(scratch_dir or tempfile.gettempdir()).expanduser()
        try:
            self.scratch_dir.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot use {scratch_dir} for scratch: {error.strerror}") from error

    def _check_room(self, needed: int) -> None:
        if needed > (free := shutil.disk_usage(self.scratch_dir).free):
            raise UsageError(
                f"{self.max_size:,} rows need {needed / 1e9:,.1f} GB and {self.scratch_dir} has "
                f"{free / 1e9:,.1f} GB free; lower max_size, or choose another scratch_dir"
            )

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if not (size := _bytes(shape, dtype)):
            return super()._empty(shape, dtype)
        try:
            with tempfile.TemporaryFile(dir=self.scratch_dir) as file:
                file.truncate(size)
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
