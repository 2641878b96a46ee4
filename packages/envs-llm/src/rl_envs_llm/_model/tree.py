"""The distinct prefixes of some chains, and how to cut them into forward passes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rl_envs_llm._model.backbone import Ints


class Pass(NamedTuple):
    """Nodes that go through the model together, all below one node.

    Attributes:
        rows: The nodes of each row of the batch.
        level: How many passes lie on the way to it. It continues the latest pass of the level
            before its own.
        continued: Whether others continue it. It is then one row with no fork.
    """

    rows: list[range]
    level: int
    continued: bool


class Tree:
    """A node for each distinct prefix, numbered depth first, so that a subtree is a range.

    These are the nodes that a forest would hold under their ids. Sorting finds them here, so no
    collision can merge two.

    Args:
        chains: Their tokens.
        share: If false, each chain has nodes of its own.

    Attributes:
        tokens: Each node's last token.
        depth: That token's position, from 0.
        end: One past the last node of each node's subtree.
        paths: Each chain's nodes.
    """

    def __init__(self, chains: Sequence[ArrayLike], *, share: bool = True) -> None:
        arrays = [np.asarray(chain, np.int64) for chain in chains]
        self.tokens, self.depth, self.end = np.empty((3, sum(map(len, arrays))), np.int64)
        previous = path = np.empty(0, np.int64)
        self.paths, size = [path] * len(arrays), 0
        for row in sorted(range(len(arrays)), key=lambda row: arrays[row].tobytes()):
            chain = arrays[row]
            common = common_length(previous, chain) if share else 0
            new = np.arange(size, size + len(chain) - common)
            self.tokens[new], self.depth[new] = chain[common:], np.arange(common, len(chain))
            self.end[path[common:]] = size
            self.paths[row] = path = np.concatenate([path[:common], new])
            previous, size = chain, size + len(new)
        self.end[path] = size
        self.tokens, self.depth, self.end = (x[:size] for x in (self.tokens, self.depth, self.end))
        # A node's subtree ends with that of the next node only if that is its one child.
        self.run_ends = np.append(np.flatnonzero(np.diff(self.end)) + 1, size)

    def __len__(self) -> int:
        return len(self.tokens)

    def run_end(self, node: int) -> int:
        """One past the first fork or leaf at or below `node`."""
        return int(self.run_ends[np.searchsorted(self.run_ends, node, "right")])

    def ancestors(self, nodes: Ints) -> Ints:
        """Every other node that lies above one of `nodes`, which are in order."""
        others = np.arange(nodes[-1])
        following = nodes[np.searchsorted(nodes, others)]
        return others[(others < following) & (following < self.end[others])]

    def passes(self, budget: float, packed_size: int | None) -> Iterator[Pass]:
        """Every node once, depth first.

        Args:
            budget: The most tokens in a pass and the passes on the way to it. One chain may
                exceed it.
            packed_size: Pack whole subtrees into one row, of at most so many nodes. With none,
                a pass has a row for each of some runs that end in leaves.
        """
        siblings = [(0, len(self), 0)] if len(self) else []
        while siblings:
            start, stop, level = siblings.pop()
            room = budget - self.depth[start]
            if packed_size:
                rows = self._subtrees(start, stop, min(room, packed_size))
            else:
                rows = self._leaf_runs(start, stop, room)
            rows = rows or [range(start, self.run_end(start))]
            done = max(rows[-1].stop, int(self.end[start]))
            if done < stop:
                siblings.append((done, stop, level))
            if continued := rows[-1].stop < done:
                siblings.append((rows[-1].stop, done, level + 1))
            yield Pass(rows, level, continued)

    def _subtrees(self, start: int, stop: int, room: float) -> list[range]:
        node = start
        while node < stop and self.end[node] - start <= room:
            node = int(self.end[node])
        return [range(start, node)] if node > start else []

    def _leaf_runs(self, start: int, stop: int, room: float) -> list[range]:
        rows, width = list[range](), 0
        while start < stop and (end := self.run_end(start)) == self.end[start]:
            width = max(width, end - start)
            if width * (len(rows) + 1) > room:
                break
            rows.append(range(start, end))
            start = end
        return rows


def common_length(one: Ints, other: Ints) -> int:
    """How many tokens two chains share at their start."""
    length = min(len(one), len(other))
    return int(np.append(one[:length] != other[:length], True).argmax())
