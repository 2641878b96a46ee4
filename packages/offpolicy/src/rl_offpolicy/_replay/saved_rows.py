"""The rows of a buffer's state, whichever storage they came from."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rl_offpolicy._replay.blocks import Piece, block_size, gather, slots_in
from rl_offpolicy._replay.frames import FRAMES, Stacking
from rl_offpolicy._replay.rows import Columns, Key


class SavedRows:
    """Reads a state's `rows` and `frames` without joining their pieces, which may be on the disk.

    For a key of `frames`, its column and that under `next` hold the slots of frames in its pool.
    """

    def __init__(self, state: Mapping[str, Any]) -> None:
        rows = state["rows"]
        if state["format"] == 1:
            rows = [{"columns": rows}] if rows else []
        self.pieces: Sequence[Piece] = rows
        self.frames: Mapping[Key, Mapping[str, Any]] = state.get("frames", {})
        keys = rows[0]["columns"] if rows else ()
        self.parts = {key: [piece["columns"][key] for piece in rows] for key in keys}

    def __len__(self) -> int:
        return sum(map(slots_in, self.pieces))

    def stacking(self, key: Key) -> Stacking:
        return Stacking(self.frames[key]["axis"], self.parts[key][0].shape[1])

    def pool(self, key: Key) -> list[Tensor]:
        return [piece["columns"][FRAMES] for piece in self.frames[key]["pieces"]]

    def references(self, key: Key) -> list[Tensor]:
        return [*self.parts[key], *self.parts["next", *key]]

    def read(self, index: Tensor, *, joined: bool = True) -> Columns:
        """Those rows. Unless `joined`, observations stay as the slots of their frames."""
        rows = {key: gather(parts, index) for key, parts in self.parts.items()}
        for key in self.frames if joined else ():
            for own in (key, ("next", *key)):
                rows[own] = self.stacking(key).join(self.pool(key), rows[own])
        return rows

    def in_turn(self, shift: int, *, joined: bool = True) -> Iterator[tuple[int, Columns]]:
        """A few rows at a time, from the one in slot `shift` on; each with its first new slot."""
        count, example = len(self), self.read(torch.arange(1), joined=joined)
        for index in torch.arange(count).split(block_size(sum(x.nbytes for x in example.values()))):
            yield int(index[0]), self.read((index + shift) % count, joined=joined)
