"""The model's output after chains that grow a token at a time, for sampling and for search."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
from torch import Tensor

from rl_envs_llm._model import fixed_step, packing
from rl_envs_llm._model.backbone import Backbone, Ints, Output, Sharing, joined
from rl_envs_llm._model.prefix_cache import PrefixCache
from rl_envs_llm._model.tree import Tree

if TYPE_CHECKING:
    from transformers import Cache

Chains = Sequence[Sequence[int]]
_EXAMPLES = weakref.WeakKeyDictionary[Backbone, Any]()
# Recording costs about two steps, so it waits for a batch that lasts. A graph reads all its places.
_PLAIN_STEPS, _FEWEST_REPLAYS, _MOST_REPLAYS = 2, 4, 256


class Decoder(Protocol):
    """Gives a model's outputs as chains grow. The weights must not change while it is in use."""

    def start(self, chains: Chains, room: int, *, remember: bool = True) -> Output:
        """The output after each chain.

        Args:
            chains: Their tokens, one at least in each.
            room: How often `advance` may follow.
            remember: Whether a later `start` may go on from the tokens that `advance` adds.
        """
        ...

    def advance(self, rows: Sequence[int], tokens: Sequence[int]) -> Output:
        """The output after these of the latest call's chains, each with one more token.

        They may repeat and come in any order, but are no more than `start` was given.
        """
        ...


class PlainDecoder:
    """Computes each chain whole, with no padding and no cache: right for any model."""

    def __init__(self, backbone: Backbone) -> None:
        self._backbone = backbone

    @torch.no_grad()
    def start(self, chains: Chains, room: int = 0, *, remember: bool = True) -> Output:
        self._chains, outputs = chains, []
        order = sorted(range(len(chains)), key=lambda row: len(chains[row]))
        for length, rows in itertools.groupby(order, lambda row: len(chains[row])):
            (tokens,) = self._backbone.upload(np.array([chains[row] for row in rows]))
            for part in tokens.split(max(8192 // length, 1)):
                outputs.append(self._backbone.last(part, torch.ones_like(part)))
        return joined(outputs).rows(*self._backbone.upload(np.argsort(order)))

    def advance(self, rows: Sequence[int], tokens: Sequence[int]) -> Output:
        return self.start([[*self._chains[i], x] for i, x in zip(rows, tokens, strict=True)])


class CachedDecoder:
    """Computes each distinct prefix once, as long as its cache holds it.

    `start` computes what the cache lacks as a tree, and copies the chains' keys and values into a
    batch, padded on the left. Each step then writes into that batch in place. Equal chains have
    one row of it, which is copied when they part.

    Args:
        backbone: The model.
        sharing: How it can take a tree.
        share: If false, no chain uses another's tokens, or those of an earlier `start`.
        max_bytes: The most keys and values to hold.
        budget: The most tokens to pack into one pass.
    """

    @torch.no_grad()
    def __init__(
        self,
        backbone: Backbone,
        sharing: Sharing,
        *,
        share: bool = True,
        max_bytes: int | None = None,
        budget: int | None = None,
    ) -> None:
        from rl_envs_llm._model import kv_cache

        self._backbone, self._sharing, self._share = backbone, sharing, share
        self._packed_size = min(packing.packed_size(backbone), budget or 2**31)
        self._example = _example_cache(backbone)
        example = kv_cache.read(self._example)
        self._no_states = [torch.zeros_like(x) for x in example.states]
        self.cache, self.peak_bytes = PrefixCache(example, max_bytes), 0
        self._roots = itertools.count(-1, -1)
        # The batch: its keys and states, each row's last slot and length, and each chain's row.
        self._batch = kv_cache.Past([], [])
        self._tips, self._lengths, self._rows = np.zeros((3, 0), np.int64)
        self._width, self._remember = 0, False
        self._recorder = sharing == "packed" and fixed_step.recorder_of(backbone, self._example)
        self._fixed: fixed_step.FixedStep | None = None

    @torch.no_grad()
    def start(self, chains: Chains, room: int, *, remember: bool = True) -> Output:
        self._keep_states(np.arange(len(self._tips)))
        self._batch, self._remember = self._batch._replace(keys=[], states=[]), remember
        # A chain's last token is left to a step, which gives its logits.
        starts = [(-1 if self._share else next(self._roots), tuple(x[:-1])) for x in chains]
        places = {start: row for row, start in enumerate(dict.fromkeys(starts))}
        self._width = max(len(chain) for _, chain in places)
        self._fixed, self._first_width = None, self._width
        self.cache.begin(len(chains), self._width + 1 + room)
        paths = self._prefill(list(places))

        slots = np.zeros((len(paths), self._width), np.int64)
        for row, path in enumerate(paths):
            slots[row, self._width - len(path) :] = path
        self._lengths = np.array([len(path) for path in paths])
        self._tips = np.array([[root, *x][-1] for (root, _), x in zip(places, paths, strict=True)])
        self._batch.keys.extend(self._read(slots, len(chains), self._width + 1 + room))
        self._batch.states.extend(self._states_at(self._tips))
        return self._step([places[start] for start in starts], [x[-1] for x in chains])

    @torch.no_grad()
    def advance(self, rows: Sequence[int], tokens: Sequence[int]) -> Output:
        return self._step(self._rows[list(rows)].tolist(), tokens)

    def _step(self, parents: Sequence[int], tokens: Sequence[int]) -> Output:
        """Append each token to a row of the batch."""
        pairs = list(zip(parents, tokens, strict=True))
        layout = _lay_out(list(dict.fromkeys(pairs)))
        places = {pair: row for row, pair in enumerate(layout)}
        sources, new = np.array(layout).T
        self._keep_states(np.setdiff1d(np.arange(len(self._tips)), sources))
        self._rows = np.array([places[pair] for pair in pairs])
        self._tips, self._lengths = self._tips[sources], self._lengths[sources] + 1
        if self._remember:
            self._tips = self._claim(self._tips, new, self._lengths - 1)
        moved = np.flatnonzero(sources != np.arange(len(layout)))
        inputs, lengths, slots, rows, origins, targets = self._backbone.upload(
            new[:, None], self._lengths[:, None], self._tips[:, None], self._rows, sources, moved
        )

        for store in self._batch.keys if len(moved) else ():
            store[targets, :, : self._width] = store[origins[targets], :, : self._width]
        output = self._replay(inputs, lengths) or self._compute(inputs, lengths, origins)
        self._width += 1
        if self._remember:
            self.cache.write(slots, [x[: len(layout), :, : self._width] for x in self._batch.keys])
        self._note_size(self._batch.keys)
        return output.rows(rows)

    def _compute(self, inputs: Tensor, lengths: Tensor, origins: Tensor) -> Output:
        from rl_envs_llm._model import kv_cache

        keys, states = self._batch
        past = kv_cache.Past([x[: len(inputs)] for x in keys], [x[origins] for x in states])
        cache = kv_cache.holding(self._example, past, self._width)
        mask = torch.arange(self._width + 1, device=inputs.device) > self._width - lengths
        output = self._backbone.last(inputs, mask.long(), cache)
        states[:] = kv_cache.read(cache).states
        return output

    def _replay(self, inputs: Tensor, lengths: Tensor) -> Output | None:
        """The same by a CUDA graph, where that is possible and pays."""
        if not self._recorder or self._width - self._first_width < _PLAIN_STEPS:
            return None
        if not (self._fixed and self._fixed.fits(len(inputs), self._width)):
            length = self._width + _MOST_REPLAYS
            keys = [x[: len(self._rows), :, :length] for x in self._batch.keys]
            if keys[0].shape[2] - self._width < _FEWEST_REPLAYS:
                return None
            self._fixed = fixed_step.FixedStep(
                self._backbone, self._example, keys, len(inputs), self._width
            )
        return self._fixed(inputs, lengths, self._width, self._recorder)

    def _prefill(self, starts: list[tuple[int, tuple[int, ...]]]) -> list[list[int]]:
        """Compute what the cache lacks of some chains, and return each one's slots."""
        from rl_envs_llm._model import kv_cache

        held = [self.cache.find(root, chain) for root, chain in starts]
        if all(len(path) == len(chain) for path, (_, chain) in zip(held, starts, strict=True)):
            return held
        tree = Tree([x for _, x in starts], share=self._share and self._sharing != "chains")
        slots, parents, roots = np.zeros((3, len(tree)), np.int64)
        missing, ends = np.zeros((2, len(tree)), bool)
        for (root, _), path, found in zip(starts, tree.paths, held, strict=True):
            count = 0 if self._sharing == "chains" and len(found) < len(path) else len(found)
            slots[path[:count]], parents[path[1:]], roots[path] = found[:count], path[:-1], root
            missing[path[count:]] = ends[path[-1:]] = True

        self.cache.make_room(int(missing.sum()))
        for nodes in self._pieces(tree, np.flatnonzero(missing), ends):
            above = slots[tree.ancestors(nodes)]
            cache = kv_cache.empty(self._backbone.config)
            if len(above):
                keys = self._read(above[None], 1, len(above) + len(nodes))
                past = kv_cache.Past(keys, self._states_at(above[-1:]))
                cache = kv_cache.holding(self._example, past, len(above))
            if self._sharing == "packed" and len(above) + len(nodes) > tree.depth[nodes[-1]] + 1:
                packing.run_packed(self._backbone, tree, nodes, cache)
            else:
                packing.run_rows(self._backbone, tree, [range(nodes[0], nodes[-1] + 1)], cache)
            for node, token, depth in np.c_[nodes, tree.tokens[nodes], tree.depth[nodes]].tolist():
                parent = slots[parents[node]] if depth else roots[node]
                slots[node] = self.cache.claim(int(parent), token, depth)
            past = kv_cache.read(cache)
            self.cache.write(self._backbone.upload(slots[None, nodes])[0], past.keys)
            if past.states:
                self.cache.states[int(slots[nodes[-1]])] = past.states
        return [slots[path].tolist() for path in tree.paths]

    def _pieces(self, tree: Tree, nodes: Ints, ends: Ints) -> Iterator[Ints]:
        """The nodes of each pass. A recurrent state is needed at each fork and each chain's end."""
        while len(nodes):
            first = int(nodes[0])
            if self._sharing == "packed":  # the nodes in between are held, but must be read
                stop = first + 4 * self._packed_size
                count = min(int(np.searchsorted(nodes, stop)), self._packed_size)
            else:
                run = nodes[: np.searchsorted(nodes, tree.run_end(first))]
                count = int(np.append(ends[run[:-1]] | (np.diff(run) > 1), True).argmax()) + 1
            yield nodes[:count]
            nodes = nodes[count:]

    def _claim(self, parents: Ints, tokens: Ints, depths: Ints) -> Ints:
        self.cache.make_room(len(tokens))
        return np.array([self.cache.claim(*x) for x in np.c_[parents, tokens, depths].tolist()])

    def _read(self, slots: Ints, rows: int, length: int) -> list[Tensor]:
        keys = self.cache.read(self._backbone.upload(slots)[0], rows, length)
        self._note_size(keys)
        return keys

    def _states_at(self, slots: Ints) -> list[Tensor]:
        rows = [self.cache.states.get(slot, self._no_states) for slot in slots.tolist()]
        return [torch.cat(layer) for layer in zip(*rows, strict=True)]

    def _keep_states(self, rows: Ints) -> None:
        """Put the recurrent states of some rows in the cache, before they leave the batch."""
        for row in rows.tolist() if self._remember and self._batch.states else ():
            states = [x[row : row + 1].clone() for x in self._batch.states]
            self.cache.states[int(self._tips[row])] = states

    def _note_size(self, keys: list[Tensor]) -> None:
        size = sum(x.nbytes for x in [*keys, *self.cache.pools])
        self.peak_bytes = max(self.peak_bytes, size)


def _example_cache(backbone: Backbone) -> Cache:
    """The cache of one token, which shows each layer's shapes."""
    from rl_envs_llm._model import kv_cache

    device = backbone.device
    form = (device, backbone.precision, backbone.mixed, torch.is_autocast_enabled(device.type))
    if _EXAMPLES.get(backbone, [None])[0] != form:
        cache, (token,) = kv_cache.empty(backbone.config), backbone.upload(np.zeros((1, 1), int))
        backbone.hidden(token, token + 1, token, cache)
        backbone.tokens_computed -= 1
        _EXAMPLES[backbone] = (form, cache)
    return _EXAMPLES[backbone][1]


def _lay_out(pairs: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Order `(row, token)` pairs so that as many as possible stay in their rows."""
    staying = {row: (row, token) for row, token in pairs if row < len(pairs)}
    others = (pair for pair in pairs if staying.get(pair[0]) != pair)
    return [staying.get(row) or next(others) for row in range(len(pairs))]
