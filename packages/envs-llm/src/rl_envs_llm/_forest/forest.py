"""A store of token chains that share their prefixes."""

import os
from typing import Any, Self

import torch
from numpy.typing import ArrayLike
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rl_core import UsageError
from rl_envs_llm._chains import token_chains
from rl_envs_llm._chains.hashing import (
    MAX_VOCAB,
    ChainHash,
    HashingModule,
    extend_ids,
    hash_name,
    prefix_ids,
)
from rl_envs_llm._forest import forest_file, rollouts
from rl_envs_llm._forest.index import Index


class HashCollisionError(UsageError):
    """Two different chains have one id. The forest is as it was."""


class PrefixForest:
    """Chains of tokens as trees, with a node for each prefix, keyed by the env's `hashing`.

    Methods take ids of any shape, from any device; the forest and its answers are on the CPU.
    Id 0 is the empty chain, the parent of every tree's root, which `len` does not count.

    Args:
        hashing_module: The env's, if that has its own.
    """

    def __init__(self, *, hashing_module: HashingModule | None = None) -> None:
        self.hashing_module = ChainHash() if hashing_module is None else hashing_module
        # Row 0 is the empty chain. `parent` is a row, and always an earlier one.
        self._adopt({name: torch.zeros(1, dtype=x) for name, x in forest_file.COLUMNS.items()})

    def _adopt(self, columns: dict[str, Tensor]) -> None:
        self._columns, self._size = columns, len(columns["id"])
        self._index = Index(columns["id"])

    def _column(self, name: str) -> Tensor:
        return self._columns[name][: self._size]

    def __len__(self) -> int:
        return self._size - 1

    def __repr__(self) -> str:
        return f"PrefixForest({len(self):,} nodes, {hash_name(self.hashing_module)})"

    @property
    def ids(self) -> Tensor:
        """Every node's id, parents before their children."""
        return self._column("id")[1:].clone()

    def insert(self, tokens: ArrayLike, attention_mask: Tensor | None = None) -> Tensor:
        """Add `[*batch, length]` chains with all their prefixes, and return their ids."""
        tokens = token_chains.integers(tokens, "tokens").cpu()
        mask = token_chains.read_mask(attention_mask, tokens).cpu()
        tokens, mask = token_chains.align(tokens, mask, "start")
        token_chains.check_range(tokens, MAX_VOCAB, "the chain")
        ids = torch.nn.functional.pad(prefix_ids(self.hashing_module, tokens), (1, 0))
        depth = mask.cumsum(-1)
        self._add(ids[..., 1:][mask], ids[..., :-1][mask], tokens[mask], depth[mask])
        return ids.gather(-1, mask.sum(-1, keepdim=True)).squeeze(-1)

    def append(self, ids: ArrayLike, tokens: ArrayLike) -> Tensor:
        """Add a child to each of the nodes `ids`, and return the children's ids."""
        ids, tokens = _ids(ids), token_chains.integers(tokens, "tokens").cpu()
        if ids.ndim and ids.shape != tokens.shape:
            raise UsageError(
                f"the ids have shape {list(ids.shape)}, the tokens {list(tokens.shape)}"
            )
        parents, column = ids.expand_as(tokens).reshape(-1, 1), tokens.reshape(-1, 1)
        token_chains.check_range(column, MAX_VOCAB, "the edge")
        depth = self._columns["depth"][self._rows(parents)]
        children = extend_ids(self.hashing_module, parents, depth, column)
        self._add(*(x.flatten() for x in (children, parents, column, depth + 1)))
        return children.reshape(tokens.shape)

    def extend(self, rollout: TensorDictBase) -> Tensor:
        """Add the episodes that end in a `[*batch, time]` rollout of the hashing env.

        Each one's reward is backed up along its chain. Returns the ids of their prompts.
        """
        episodes = list(rollouts.finished(rollout))
        chains = self.insert(*token_chains.pad_left([chain for chain, _, _ in episodes]))
        self.backup(chains, [reward for _, _, reward in episodes])
        return self.insert(*token_chains.pad_left([chain[:n] for chain, n, _ in episodes]))

    def _add(self, ids: Tensor, parents: Tensor, tokens: Tensor, depth: Tensor) -> Tensor:
        """Add edges, each of which comes after its parent's if that is new; return their rows."""
        stored, start = self._columns, self._size
        rows = self._index.find(stored["id"], ids)
        fresh = (rows < 0).nonzero().squeeze(1)
        if len(fresh):
            distinct, which = ids[fresh].unique(return_inverse=True)
            first = torch.empty_like(distinct).scatter_reduce_(
                0, which, fresh, "amin", include_self=False
            )
            first, order = first.sort()
            places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order)))
            rows[fresh] = start + places[which]
            parent_rows = self._index.find(stored["id"], parents[first])
            waiting = parent_rows < 0
            found = torch.searchsorted(distinct, parents[first][waiting])
            parent_rows[waiting] = start + places[found]
            new = {"id": ids[first], "parent": parent_rows, "token": tokens[first]}
            self._write({**new, "depth": depth[first], "visits": 0, "value_sum": 0}, len(first))

        # The new rows lie past the end until every edge is seen to be the one stored under its id.
        differs = (stored["token"][rows] != tokens) | (stored["depth"][rows] != depth)
        differs |= stored["id"][stored["parent"][rows]] != parents
        for edge in differs.nonzero()[:1, 0].tolist():
            row = rows[edge]
            raise HashCollisionError(
                f"two chains have the id {ids[edge]} under {hash_name(self.hashing_module)}: one "
                f"of {stored['depth'][row]} tokens that ends in {stored['token'][row]}, and "
                f"another of {depth[edge]} that ends in {tokens[edge]}. Nothing was added."
            )
        if len(fresh):
            self._size += len(first)
            if self._index.has_room(self._size):
                self._index.add(new["id"], start)
            else:
                self._index = Index(self._column("id"))
        return rows

    def _write(self, values: dict[str, Any], count: int) -> None:
        end = self._size + count
        for name, column in self._columns.items():
            if end > len(column):
                grown = column.new_empty(max(end, 2 * len(column)))
                grown[: self._size] = column[: self._size]
                column = self._columns[name] = grown
            column[self._size : end] = values[name]

    def contains(self, ids: ArrayLike) -> Tensor:
        """Which of `ids` are nodes."""
        ids = _ids(ids)
        return (self._index.find(self._columns["id"], ids.flatten()) >= 0).view(ids.shape)

    def _rows(self, ids: ArrayLike) -> Tensor:
        ids = _ids(ids)
        rows = self._index.find(self._columns["id"], ids.flatten())
        for missing in ids.flatten()[rows < 0][:1].tolist():
            raise UsageError(f"the forest has no chain with the id {missing}; insert it first")
        return rows.view(ids.shape)

    def lookup(self, ids: ArrayLike) -> TensorDict:
        """The nodes' `id`, `parent`, `token`, `depth`, `visits` and mean `value` (0 if none)."""
        return self._describe(self._rows(ids))

    def _describe(self, rows: Tensor) -> TensorDict:
        nodes: dict[Any, Tensor] = {name: x.take(rows) for name, x in self._columns.items()}
        nodes["parent"] = self._columns["id"].take(nodes["parent"])
        nodes["value"] = nodes.pop("value_sum") / nodes["visits"].clamp(min=1)
        return TensorDict(nodes, rows.shape)

    def children(self, ids: ArrayLike) -> TensorDict:
        """What `lookup` gives, for all children of any of `ids`. It scans the forest once."""
        is_child = self._marked(ids)[self._column("parent")]
        return self._describe(is_child[1:].nonzero().squeeze(1) + 1)

    def path(self, ids: ArrayLike) -> tuple[Tensor, Tensor]:
        """The chains that `ids` stand for: tokens, padded on the left, and their mask."""
        lineage = self._lineage(self._rows(ids))[..., 1:]
        return self._columns["token"][lineage], lineage > 0

    def _lineage(self, rows: Tensor) -> Tensor:
        """Along a new last axis, the rows from the empty chain down; a short path repeats that."""
        steps = [rows]
        for _ in range(int(self._columns["depth"][rows].max()) if rows.numel() else 0):
            steps.append(self._columns["parent"][steps[-1]])
        return torch.stack(steps[::-1], -1)

    def backup(self, ids: ArrayLike, values: ArrayLike) -> None:
        """Count a visit worth `values` at each of `ids` and at all of their ancestors."""
        rows, values = self._rows(ids), torch.as_tensor(values, dtype=torch.float64).detach().cpu()
        if values.ndim and values.shape != rows.shape:
            raise UsageError(
                f"the ids have shape {list(rows.shape)}, the values {list(values.shape)}"
            )
        if not values.isfinite().all():
            raise UsageError("a value to back up is NaN or infinite")
        lineage = self._lineage(rows)
        real = lineage > 0
        real[..., 0] = True
        visited, worth = lineage[real], values.unsqueeze(-1).expand_as(lineage)[real]
        self._columns["visits"].index_add_(0, visited, torch.ones_like(visited))
        self._columns["value_sum"].index_add_(0, visited, worth)

    def endings(self) -> tuple[Tensor, Tensor, Tensor]:
        """The ids that `backup` was given, how often, and with what mean value."""
        parents = self._column("parent")[1:]
        visits, sums = (
            x.index_add(0, parents, x[1:], alpha=-1)
            for x in map(self._column, ("visits", "value_sum"))
        )
        ended = visits > 0
        return self._column("id")[ended], visits[ended], sums[ended] / visits[ended]

    def prune(self, ids: ArrayLike) -> None:
        """Remove these nodes and all below them. Their ancestors keep the visits."""
        gone, ancestor = self._marked(ids), self._column("parent")
        # Each round doubles how far up a node has looked.
        for _ in range(int(self._column("depth").max()).bit_length()):
            gone, ancestor = gone | gone[ancestor], ancestor[ancestor]
        gone[0] = False
        columns = {name: self._column(name)[~gone] for name in self._columns}
        columns["parent"] = ((~gone).cumsum(0) - 1)[columns["parent"]]
        self._adopt(columns)

    def _marked(self, ids: ArrayLike) -> Tensor:
        return torch.zeros(self._size, dtype=torch.bool).index_fill_(
            0, self._rows(ids).flatten(), True
        )

    def merge(self, other: "PrefixForest") -> None:
        """Add another forest's nodes to this one, and its visits and values to these."""
        names = [hash_name(forest.hashing_module) for forest in (self, other)]
        if names[0] != names[1]:
            raise UsageError(f"cannot merge ids made by {names[1]} into those made by {names[0]}")
        ids, parent, token, depth = map(other._column, ("id", "parent", "token", "depth"))
        rows = self._add(ids, ids[parent], token, depth)
        for name in ("visits", "value_sum"):
            self._columns[name][rows] += other._column(name)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file, which names the hash function."""
        columns = {name: self._column(name) for name in self._columns}
        forest_file.write(path, columns, self.hashing_module)

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], *, hashing_module: HashingModule | None = None
    ) -> Self:
        """Read what `save` wrote, and check every id against its chain."""
        forest = cls(hashing_module=hashing_module)
        forest._adopt(forest_file.read(path, forest.hashing_module))
        return forest


def _ids(ids: ArrayLike) -> Tensor:
    return token_chains.integers(ids, "ids").cpu()
