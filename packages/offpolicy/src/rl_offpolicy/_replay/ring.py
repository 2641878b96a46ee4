"""Which slots of a buffer are filled, and which step follows which in an episode."""

import numpy as np
from numpy.typing import NDArray

from rl_offpolicy._replay import kernels


class Ring:
    """Rows are numbered as they are written, and row `n` lies in slot `n % capacity`.

    `gaps[slot]` is how many rows later the same episode goes on, or 0 if that step is not stored.
    A step is newer than the one before it and so outlives it: no gap leads to an overwritten row.
    """

    _backs: NDArray[np.int32] | None = None  # the same links backwards, once they are asked for

    def __init__(self, capacity: int) -> None:
        self.capacity, self.written = capacity, 0
        self.gaps: NDArray[np.int32] = np.zeros(capacity, np.int32)
        self.open_ids: NDArray[np.int64] = np.zeros(0, np.int64)  # the episodes that have not ended
        self.open_rows: NDArray[np.int64] = np.zeros(
            0, np.int64
        )  # and the number of each one's latest row

    def __len__(self) -> int:
        return min(self.written, self.capacity)

    def link(
        self, ids: NDArray[np.int64], first: NDArray[np.bool_], last: NDArray[np.bool_]
    ) -> None:
        """Join the newest rows to their episodes, given each one's id and if it starts or ends."""
        oldest, opened = self.written - len(self), np.zeros(len(self.open_ids), bool)
        rows = np.concatenate([self.open_rows, np.arange(self.written - len(ids), self.written)])
        ids = np.concatenate([self.open_ids, ids])
        order = np.argsort(ids, kind="stable")
        ids, rows = ids[order], rows[order]
        first, last = np.concatenate([opened, first])[order], np.concatenate([opened, last])[order]
        same, going = ids[:-1] == ids[1:], ~last & (rows >= oldest)
        joined = same & going[:-1] & ~first[1:]
        self.gaps[rows[:-1][joined] % self.capacity] = np.diff(rows)[joined]
        if self._backs is not None:
            self._backs[rows[1:][joined] % self.capacity] = np.diff(rows)[joined]
        going[:-1] &= ~same
        self.open_ids, self.open_rows = ids[going], rows[going]

    def advance(self, count: int) -> NDArray[np.int64]:
        """Take the next slots, at most `capacity` of them, and return their numbers."""
        start = self.written % self.capacity
        slots = np.arange(start, start + count)
        slots[self.capacity - start :] -= self.capacity
        self.gaps[slots] = 0
        if self._backs is not None:
            self._backs[slots] = 0
        self.written += count
        return slots

    def move(
        self, slots: NDArray[np.int64], steps: NDArray[np.int64]
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Each slot moved along its episode, as far as that is stored, and the steps it went."""
        if self._backs is None and (steps < 0).any():
            self._backs = np.zeros(self.capacity, np.int32)
            (linked,) = self.gaps.nonzero()
            self._backs[(linked + self.gaps[linked]) % self.capacity] = self.gaps[linked]
        backs = self.gaps if self._backs is None else self._backs
        return kernels.move(self.gaps, backs, self.written, slots, steps)
