"""Keys and values kept by prefix, so that the chains of a tree can be extended in any order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from rl_core import UsageError

if TYPE_CHECKING:
    from rl_envs_llm._model.kv_cache import Past


class PrefixCache:
    """A pool with one slot for the last token of each distinct prefix.

    When it is full, the slots used longest ago are freed, leaves first. A recurrent layer's state
    is too large to keep for each token, so only some slots have one. Roots are negative slots.

    Args:
        example: What the model's cache holds for one token.
        max_bytes: The most keys and values to hold at once: half in the pool, and half in the
            batch that the model is reading. With none, the pool holds twice the most chains that
            have been asked for at once.
    """

    def __init__(self, example: Past, max_bytes: int | None) -> None:
        self.pools = [x[0, :, :0] for x in example.keys]  # each [heads, slots, size]
        self.states: dict[int, list[Tensor]] = {}
        self._recurrent, self._bounded = bool(example.states), max_bytes is not None
        self._token_bytes = max(sum(x.nbytes for x in example.keys), 1)
        self.capacity = (max_bytes or 0) // (2 * self._token_bytes)
        self._slots: dict[tuple[int, int], int] = {}  # by the parent's slot and the token
        self._keys: dict[int, tuple[int, int]] = {}
        self._free: list[int] = []
        self._used = np.zeros(0, np.int64)  # each slot's latest request << 32, less its depth
        self._clock = self._most_rows = 0

    def check_fits(self, length: int) -> None:
        if length > self.capacity:
            raise UsageError(
                f"a chain of {length:,} tokens needs a cache of at least "
                f"{-(-2 * length * self._token_bytes // 2**20):,} MiB; raise cache_mb"
            )

    def begin(self, rows: int, length: int) -> None:
        """Start a request. Nothing that it finds or claims is freed before the next."""
        self._clock += 1
        self._most_rows = max(self._most_rows, rows)
        if not self._bounded:
            self.capacity = max(self.capacity, 2 * self._most_rows * length)
        self.check_fits(rows * length)
        for slot in sorted(self.states, key=self._used.__getitem__)[: -4 * self._most_rows]:
            del self.states[slot]

    def find(self, root: int, chain: Sequence[int]) -> list[int]:
        """The slots of the longest prefix from which the model can go on."""
        path, slot = list[int](), root
        for token in chain:
            slot = self._slots.get((slot, token), -1)
            if slot < 0:
                break
            path.append(slot)
        self._used[path] = (self._clock << 32) - np.arange(len(path))
        while self._recurrent and path and path[-1] not in self.states:
            path.pop()
        return path

    def make_room(self, count: int) -> None:
        size = len(self._used)
        if count > len(self._free) and size < self.capacity:
            grown = min(max(2 * size, size + count), self.capacity)
            for number, pool in enumerate(self.pools):  # zeros, as padding must not be NaN
                self.pools[number] = pool.new_zeros(len(pool), grown, pool.shape[2])
                self.pools[number][:, :size] = pool
            self._used = np.pad(self._used, (0, grown - size))
            self._free += range(size, grown)
        if (lacking := count - len(self._free)) > 0:
            self._used[self._free] = self._clock << 32
            oldest = np.argpartition(self._used, lacking - 1)[:lacking]
            for slot in oldest[self._used[oldest] <= (self._clock - 1) << 32].tolist():
                del self._slots[self._keys.pop(slot)]
                self.states.pop(slot, None)
                self._free.append(slot)

    def claim(self, parent: int, token: int, depth: int) -> int:
        """The slot of a prefix, for the caller to fill. There must be room."""
        key = (parent, token)
        if key not in self._slots:
            self._slots[key] = self._free.pop()
            self._keys[self._slots[key]] = key
        self._used[self._slots[key]] = (self._clock << 32) - depth
        return self._slots[key]

    def read(self, slots: Tensor, rows: int, length: int) -> list[Tensor]:
        """Keys and values of `[rows, heads, length, size]`, which start with those of `slots`."""
        stores = [pool.new_empty(rows, len(pool), length, pool.shape[2]) for pool in self.pools]
        for store, pool in zip(stores, self.pools, strict=True):
            found = pool.index_select(1, slots.flatten()).unflatten(1, slots.shape)
            store[: len(slots), :, : slots.shape[1]] = found.transpose(0, 1)
        return stores

    def write(self, slots: Tensor, keys: list[Tensor]) -> None:
        """Fill `[rows, n]` slots from the last `n` of each row's keys and values."""
        for pool, new in zip(self.pools, keys, strict=True):
            pool[:, slots] = new[:, :, -slots.shape[1] :].transpose(0, 1)
