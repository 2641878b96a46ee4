"""Keys and values kept by prefix, so that the chains of a tree can be extended in any order."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from rl_core import UsageError
from rl_envs_llm._env import token_chains
from rl_envs_llm._model.backbone import Backbone, Output, joined

MAX_ROWS = 64  # in one forward pass


class PrefixCache:
    """Gives the model's output after any chain, computing only the tokens that it does not hold.

    Each token of each distinct prefix has one slot in a pool. When that is full, the slots used
    longest ago are freed, leaves first.

    Args:
        backbone: The model, whose weights must not change.
        max_bytes: The most keys and values to hold at once: half in the pool, and half in the
            batch that the model is reading. With none, the pool holds twice the largest request.
    """

    def __init__(self, backbone: Backbone, max_bytes: int | None) -> None:
        from transformers import DynamicCache

        self._backbone, self._max_bytes = backbone, max_bytes
        token = torch.zeros(1, 1, dtype=torch.int64, device=backbone.device)
        with torch.no_grad():  # every layer of this cache is whole; the masks do any sliding
            _, cache = backbone.last(token, token + 1, DynamicCache())
        parts = [x for layer in cache.layers for x in (layer.keys, layer.values)]
        self._pools = [x.new_empty(0, x.shape[1], x.shape[3]) for x in parts]
        self._token_bytes = sum(x.nbytes for x in parts)
        self.capacity = (max_bytes or 0) // (2 * self._token_bytes)
        self.peak_bytes = 0
        self._slots: dict[tuple[int, int], int] = {}  # by the parent's slot and the token
        self._keys: dict[int, tuple[int, int]] = {}
        self._free: list[int] = []
        self._used = torch.zeros(0, dtype=torch.int64)  # when last, and within that how shallow
        self._clock = 0

    def check_fits(self, length: int) -> None:
        if length > self.capacity:
            raise UsageError(
                f"a chain of {length:,} tokens needs a cache of at least "
                f"{-(-2 * length * self._token_bytes // 2**20):,} MiB; raise cache_mb"
            )

    @torch.no_grad()
    def __call__(self, chains: Sequence[Sequence[int]]) -> Output:
        places: dict[tuple[int, ...], int] = {}
        index = [places.setdefault(tuple(chain), len(places)) for chain in chains]
        distinct, longest = list(places), max(map(len, places))
        if self._max_bytes is None:
            self.capacity = max(self.capacity, 2 * len(distinct) * longest)
        self.check_fits(longest)
        size = min(self.capacity // longest, MAX_ROWS)
        batches = [distinct[start : start + size] for start in range(0, len(distinct), size)]
        output = joined([self._batch(batch) for batch in batches])
        return output if len(distinct) == len(index) else output.rows(torch.tensor(index))

    def _batch(self, chains: list[tuple[int, ...]]) -> Output:
        self._clock += 1
        paths = [self._held(chain[:-1]) for chain in chains]  # the last token gives the logits
        self._touch(paths)
        missing = [len(chain) - len(path) for chain, path in zip(chains, paths, strict=True)]
        self._make_room(sum(missing))
        order = sorted(range(len(chains)), key=missing.__getitem__)
        outputs = []
        for count, group in itertools.groupby(order, missing.__getitem__):
            rows = list(group)
            outputs.append(self._run([paths[i] for i in rows], [chains[i][-count:] for i in rows]))
        self._touch(paths)
        return (
            outputs[0] if len(outputs) == 1 else joined(outputs).rows(torch.tensor(order).argsort())
        )

    def _held(self, chain: Sequence[int]) -> list[int]:
        """The slots of the longest prefix that is here."""
        path, slot = [], -1
        for token in chain:
            slot = self._slots.get((slot, token), -1)
            if slot < 0:
                break
            path.append(slot)
        return path

    def _touch(self, paths: list[list[int]]) -> None:
        slots, real = token_chains.pad_left(paths)
        self._used[slots[real]] = (self._clock << 32) - real.cumsum(1)[real]

    def _make_room(self, count: int) -> None:
        size = len(self._used)
        if count > len(self._free) and size < self.capacity:
            grown = min(max(2 * size, size + count), self.capacity)
            for number, pool in enumerate(self._pools):  # zeros, as padding must not be NaN
                self._pools[number] = pool.new_zeros(grown, *pool.shape[1:])
                self._pools[number][:size] = pool
            self._used = torch.cat([self._used, self._used.new_zeros(grown - size)])
            self._free += range(size, grown)
        if count > len(self._free):
            self._used[self._free] = torch.iinfo(torch.int64).max
            for slot in self._used.topk(count - len(self._free), largest=False).indices.tolist():
                del self._slots[self._keys.pop(slot)]
                self._free.append(slot)

    def _run(self, paths: list[list[int]], new: list[tuple[int, ...]]) -> Output:
        """Continue `paths`, in place, with equally many `new` tokens each."""
        from transformers import Cache

        from rl_envs_llm._model.kv_cache import RoomyLayer

        device, count = self._backbone.device, len(new[0])
        slots, mask = (
            x.to(device) for x in token_chains.pad_left([x + [0] * count for x in paths])
        )
        stores = [
            pool.index_select(0, slots.flatten()).unflatten(0, slots.shape).transpose(1, 2)
            for pool in self._pools
        ]
        self.peak_bytes = max(self.peak_bytes, sum(x.nbytes for x in [*stores, *self._pools]))
        length = slots.shape[1] - count
        layers = [RoomyLayer(stores[i : i + 2], length) for i in range(0, len(stores), 2)]
        output, _ = self._backbone.last(
            torch.tensor(new, device=device), mask, Cache(layers=layers)
        )
        taken: Any = [self._claim(path, tokens) for path, tokens in zip(paths, new, strict=True)]
        taken = torch.tensor(taken, device=device)
        for pool, store in zip(self._pools, stores, strict=True):
            pool[taken] = store[:, :, length:].transpose(1, 2)
        return output

    def _claim(self, path: list[int], tokens: Sequence[int]) -> list[int]:
        for token in tokens:
            key = (path[-1] if path else -1, token)
            if key not in self._slots:
                self._slots[key] = self._free.pop()
                self._keys[self._slots[key]] = key
            path.append(self._slots[key])
        return path[-len(tokens) :]
