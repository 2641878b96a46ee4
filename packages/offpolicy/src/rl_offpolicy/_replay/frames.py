"""Keeping each frame of an observation once.

Frames are recognised by their contents, and not by where the episodes say they ought to recur. So
a row reads back exactly as it was written, however the env pads, stacks or restarts.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rl_offpolicy._replay.blocks import Blocks, Piece, block_size, gather, slots_in

LEAST_BYTES = 256  # of an observation; a smaller one costs less to copy than to look up
FRAMES = ("frames",)  # the one column of a pool's pieces
_LEAST_FRAME_BYTES, _MOST_FRAMES = 64, 64
_WORK_BYTES = 2**20  # looked up at a time, which a CPU's cache holds
_HINTS = 2**20


class Stacking(NamedTuple):
    """An observation is `count` frames, joined along its `axis`."""

    axis: int
    count: int  # type: ignore[assignment]

    @classmethod
    def of(cls, now: Tensor, following: Tensor) -> "Stacking":
        """The one by which most of these observations, moved on by a frame, are the following.

        In blank images any would do, so short axes are tried first. A wrong one only costs memory.
        """
        now, following, shape = now[:64], following[:64], now.shape[1:]
        most = min(_MOST_FRAMES, now[0].nbytes // _LEAST_FRAME_BYTES)
        for axis in sorted(range(len(shape)), key=shape.__getitem__):
            for count in (x for x in range(most, 1, -1) if shape[axis] % x == 0):
                stacking = cls(axis, count)
                kept = stacking.cut(now)[:, 1:] == stacking.cut(following)[:, :-1]
                if 2 * int(kept.flatten(1).all(1).sum()) > len(now):
                    return stacking
        return cls(0, 1)

    def cut(self, observations: Tensor) -> Tensor:
        """A view of `[rows, *shape]` as `[rows, count, *frame]`."""
        axis = self.axis + 1
        return observations.unflatten(axis, (self.count, -1)).movedim(axis, 1)

    def join(self, parts: Sequence[Tensor], slots: Tensor) -> Tensor:
        """The observations whose frames lie in the `[rows, count]` slots of a pool's parts."""
        frames = gather(parts, slots.flatten()).unflatten(0, slots.shape)
        return torch.cat(frames.unbind(1), self.axis + 1) if self.axis else frames.flatten(1, 2)


class FramePool:
    """Slots for frames, each with a count of the references to it. It grows when it must.

    Args:
        stacking: How observations are cut.
        like: One frame.
        size: The slots to start with.
        allocate: Makes an empty tensor of a shape and dtype.
        check_room: Refuses to let it grow by so many bytes, if there is no room.
    """

    def __init__(
        self,
        stacking: Stacking,
        like: Tensor,
        size: int,
        allocate: Callable[[tuple[int, ...], torch.dtype], Tensor],
        check_room: Callable[[int], None],
    ) -> None:
        self.stacking, self._allocate, self._check_room = stacking, allocate, check_room
        self._shape, self._dtype, self._bytes = like.shape, like.dtype, like.nbytes
        self._segments: list[Blocks] = []  # growing adds one, and so copies nothing
        self._references: NDArray[np.int32] = np.zeros(0, np.int32)
        self._hashes: NDArray[np.int64] = np.zeros(0, np.int64)
        self._hints = np.full(min(64 * size, _HINTS), -1)  # by hash, where a frame may be
        self._hand = self._filled = 0  # where to look for a vacant slot; how many were ever used
        self._grow(size)
        words = _words(self._parts[0][:1]).shape[1]
        weights = np.random.default_rng(0).integers(-(2**63), 2**63, words)
        self._weights = torch.from_numpy(weights).to(self._parts[0].device)

    @property
    def nbytes(self) -> int:
        return len(self._references) * self._bytes

    @property
    def _parts(self) -> list[Tensor]:
        return [segment.columns[FRAMES] for segment in self._segments]

    def read(self, slots: Tensor) -> Tensor:
        return self.stacking.join(self._parts, slots)

    def add(self, *observations: Tensor) -> list[Tensor]:
        """Take references to their frames, and return the `[rows, count]` slots for each tensor."""
        cuts = [self.stacking.cut(x.to(self._weights.device)) for x in observations]
        rows = max(_WORK_BYTES // sum(x[0].nbytes for x in observations), 1)
        found = [
            self._add(torch.cat(parts, 1).flatten(0, 1).contiguous())
            for parts in zip(*(x.split(rows) for x in cuts), strict=True)
        ]
        slots = torch.from_numpy(np.concatenate(found)).view(-1, len(cuts), self.stacking.count)
        return list(slots.unbind(1))

    def release(self, slots: Tensor) -> None:
        self._refer(slots.numpy(force=True).ravel(), -1)

    def _add(self, frames: Tensor) -> NDArray[np.int64]:
        words = _words(frames)
        hashes = (words * self._weights).sum(1).numpy(force=True)
        distinct, first, kinds = np.unique(hashes, return_index=True, return_inverse=True)
        places = (distinct >> 32) % len(self._hints)
        homes = self._hints[places]
        new = (homes < 0) | (self._hashes[homes] != distinct)
        self._refer(homes[~new], 1)  # or one that has just been released might be written over
        homes[new] = self._hints[places[new]] = self._store(frames, hashes, first[new])
        slots = homes[kinds]
        self._refer(slots, 1)
        self._refer(homes, -1)
        stored = _words(gather(self._parts, torch.from_numpy(slots)))
        if not torch.equal(stored, words):  # frames that differ have the same hash
            (others,) = (stored != words).any(1).numpy(force=True).nonzero()
            self._refer(slots[others], -1)
            slots[others] = self._store(frames, hashes, others)
        return slots

    def _refer(self, slots: NDArray[np.int64], change: int) -> None:
        np.add.at(self._references, slots, np.int32(change))

    def _store(
        self, frames: Tensor, hashes: NDArray[np.int64], chosen: NDArray[np.int64]
    ) -> NDArray[np.int64]:
        """Copy the chosen frames into vacant slots, with one reference each."""
        slots, start = self._vacant(len(chosen)), 0
        for segment, part in zip(self._segments, self._parts, strict=True):
            if (inside := (slots >= start) & (slots < start + len(part))).any():
                own = slots[inside] - start
                to, source = (torch.from_numpy(x).to(part.device) for x in (own, chosen[inside]))
                part.index_copy_(0, to, frames.index_select(0, source))
                segment.changed(set((own // segment.size).tolist()))
            start += len(part)
        self._references[slots], self._hashes[slots] = 1, hashes[chosen]
        self._filled = max(self._filled, int(slots.max(initial=-1)) + 1)
        return slots

    def _vacant(self, count: int) -> NDArray[np.int64]:
        """The next ones in turn. Rows leave in the order they came, so few blocks change."""
        width = 2 * count + 256
        while count:
            size = len(self._references)
            ahead = (self._hand + np.arange(min(width, size))) % size
            vacant = ahead[self._references[ahead] == 0]
            if width >= size and len(vacant) < count + size // 128:  # the search would never ease
                more = max(count, size // 8)
                self._check_room(more * self._bytes)
                self._grow(more)
            elif len(vacant) >= count:
                self._hand = vacant[count - 1] + 1
                return vacant[:count]
            width *= 8
        return np.zeros(0, np.int64)

    def _grow(self, count: int) -> None:
        if count > (block := block_size(self._bytes)):
            count = math.ceil(count / block) * block
        self._segments.append(Blocks({FRAMES: self._allocate((count, *self._shape), self._dtype)}))
        self._references = np.pad(self._references, (0, count))
        self._hashes = np.pad(self._hashes, (0, count))

    def state(self) -> dict[str, Any]:
        pieces, left = list[Piece](), self._filled
        for segment, part in zip(self._segments, self._parts, strict=True):
            pieces += segment.pieces(min(left, len(part)))
            left -= len(part)
        return {"axis": self.stacking.axis, "pieces": pieces, "hand": int(self._hand)}

    def restore(self, state: Mapping[str, Any], references: Sequence[Tensor]) -> None:
        """Fill a new pool, which must be large enough, given the slots that the rows refer to."""
        segment = self._segments[0]
        for piece in state["pieces"]:
            segment.write(self._filled, piece["columns"])
            self._filled += slots_in(piece)
        segment.take_names(state["pieces"])
        self._hand = state.get("hand", self._filled)
        for slots in references:
            self._refer(slots.numpy(force=True).ravel(), 1)


def _words(frames: Tensor) -> Tensor:
    """Their bits, in which NaN equals itself and 0 differs from -0."""
    raw = frames.view(len(frames), -1).view(torch.uint8)
    return raw if raw.shape[1] % 4 else raw.view(torch.int32)
