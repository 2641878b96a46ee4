"""A TensorDict as the list of tensors that a graph takes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.utils import is_non_tensor
from torch import Tensor

from rl_train._compile.state import Untraceable


class Structure(NamedTuple):
    """All of a TensorDict but its tensors and the length of its first axis."""

    keys: tuple[Any, ...]
    shape: torch.Size
    nodes: tuple[tuple[Any, torch.Size], ...]

    def build(self, tensors: Sequence[Tensor]) -> TensorDict:
        rows = len(tensors[0])
        td = TensorDict({}, (rows, *self.shape))
        for key, shape in self.nodes:
            td.set(key, TensorDict({}, (rows, *shape)))
        for key, tensor in zip(self.keys, tensors, strict=True):
            td.set(key, tensor)
        return td


def flatten(td: TensorDictBase, prefix: tuple[str, ...] = ()) -> tuple[Structure, list[Tensor]]:
    """In order of key, so that the same entries always make the same graph."""
    keys, nodes, tensors = [], [], []
    entries: dict[Any, Any] = dict(td.items())
    for name in sorted(entries):
        key, value = (*prefix, name), entries[name]
        if isinstance(value, Tensor):
            keys.append(key)
            tensors.append(value.contiguous())
        elif is_non_tensor(value):
            raise Untraceable(f"the entry {'.'.join(key)!r} is not a tensor")
        else:
            inner, leaves = flatten(value, key)
            keys += inner.keys
            nodes += [(key, inner.shape), *inner.nodes]
            tensors += leaves
    return Structure(tuple(keys), td.shape[1:], tuple(nodes)), tensors
