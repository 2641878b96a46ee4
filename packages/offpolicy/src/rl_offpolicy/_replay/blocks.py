"""Large tensors in blocks, so that a checkpoint need only write those that have changed."""

import functools
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from rl_offpolicy._replay.rows import Columns

BLOCK_BYTES = 2**24
PIECE = "__piece__"  # see rl_core.optional.Part.state_dict
Piece = Mapping[str, Any]
"""Some consecutive slots: their `columns`, and perhaps a name for those very contents."""


def block_size(slot_bytes: int) -> int:
    return max(BLOCK_BYTES // max(slot_bytes, 1), 1)


def slots_in(piece: Piece) -> int:
    return len(next(iter(piece["columns"].values())))


class Blocks:
    """Tensors with the same slots on their first axis. A block keeps its name until it changes."""

    def __init__(self, columns: Columns) -> None:
        self.columns = columns
        self._names: dict[int, tuple[int, str]] = {}  # by block: its filled slots, and its name

    @functools.cached_property
    def size(self) -> int:
        """The slots in a block."""
        return block_size(sum(x[:1].nbytes for x in self.columns.values()))

    def write(self, start: int, rows: Columns) -> None:
        for key, value in rows.items():
            self.columns[key][start : start + value.shape[0]] = value
        if self._names:
            self.changed(range(start // self.size, (start + value.shape[0] - 1) // self.size + 1))

    def changed(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._names.pop(block, None)

    def pieces(self, count: int) -> list[Piece]:
        """The first slots, on the CPU. So few that they fill no block are not worth a name."""
        pieces: list[Piece] = []
        for block, start in enumerate(range(0, count, self.size)):
            filled = min(self.size, count - start)
            if self._names.get(block, (0, ""))[0] != filled:
                self._names[block] = filled, uuid.uuid4().hex
            # Of a plain slice, torch.save would write the whole tensor.
            span = slice(start, start + filled)
            views = {key: from_dlpack(x[span].cpu()) for key, x in self.columns.items()}
            name = {PIECE: self._names[block][1]} if count >= self.size else {}
            pieces.append({"columns": views, **name})
        return pieces

    def take_names(self, pieces: Sequence[Piece]) -> None:
        """After these have been written from slot 0 on, so that they are not saved again."""
        start = 0
        for piece in pieces:
            if PIECE in piece and start % self.size == 0 and slots_in(piece) <= self.size:
                self._names[start // self.size] = slots_in(piece), piece[PIECE]
            start += slots_in(piece)


def gather(parts: Sequence[Tensor], index: Tensor) -> Tensor:
    """`torch.cat(parts)[index]`, without joining them."""
    first = parts[0]
    if len(parts) == 1:
        return first.index_select(0, index.to(first.device))
    index, ends = index.cpu(), torch.tensor([len(part) for part in parts]).cumsum(0)
    found = first.index_select(0, index.clamp(max=len(first) - 1).to(first.device))
    owners = torch.searchsorted(ends, index, right=True)
    for owner in filter(None, owners.unique().tolist()):
        (places,) = (owners == owner).nonzero(as_tuple=True)
        own = parts[owner].index_select(0, (index[places] - ends[owner - 1]).to(first.device))
        found.index_copy_(0, places.to(first.device), own)
    return found
