"""TensorDicts as flat dicts, which are far cheaper to copy, send and compile."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import NestedKey, NonTensorStack, TensorDict, TensorDictBase

from rl_core import Composite, Spec

Path = tuple[str, ...]
Flat = dict[Path, Any]
Shapes = dict[Path, tuple[int, ...]]


def as_path(key: NestedKey) -> Path:
    return (key,) if isinstance(key, str) else tuple(map(str, key))


def rooted(action_spec: Spec) -> Composite:
    """Return an env's action spec as one that describes entries from the TensorDict's root."""
    return action_spec if isinstance(action_spec, Composite) else Composite(action=action_spec)


def walk(td: TensorDictBase, path: Path = ()) -> tuple[Flat, Shapes]:
    """The leaves by path, and the batch size of each node."""
    leaves: Flat = {}
    shapes: Shapes = {path: tuple(td.batch_size)}
    for key, value in td.items():
        here = (*path, str(key))
        if isinstance(value, TensorDictBase) and not isinstance(value, NonTensorStack):
            inner = walk(value, here)
            leaves |= inner[0]
            shapes |= inner[1]
        else:
            leaves[here] = value
    return leaves, shapes


def flatten(td: TensorDictBase) -> Flat:
    """The leaves, as arrays where NumPy has their type."""
    return {path: as_array(value) for path, value in walk(td)[0].items()}


def as_array(value: Any) -> Any:
    plain = isinstance(value, torch.Tensor) and value.dtype is not torch.bfloat16
    return value.numpy(force=True) if plain else value


def nest(flat: Flat, shapes: Shapes, path: Path = ()) -> TensorDict:
    """The reverse. A node that is not in `shapes` has its parent's batch size."""
    entries: dict[str, Any] = {}
    nodes: dict[str, Flat] = {}
    for key, value in flat.items():
        if len(key) > 1:
            nodes.setdefault(key[0], {})[key[1:]] = value
        else:
            entries[key[0]] = torch.from_numpy(value) if type(value) is np.ndarray else value
    for name, node in nodes.items():
        entries[name] = nest(node, {(*path, name): shapes[path], **shapes}, (*path, name))
    return TensorDict(entries, shapes[path])


class Structure(NamedTuple):
    """All of a TensorDict but its tensors and the length of its first axis."""

    keys: tuple[Path, ...]
    nodes: tuple[tuple[Path, tuple[int, ...]], ...]

    def build(self, tensors: Sequence[torch.Tensor]) -> TensorDict:
        shapes = {path: (tensors[0].shape[0], *shape) for path, shape in self.nodes}
        return nest(dict(zip(self.keys, tensors, strict=True)), shapes)


def as_tensors(td: TensorDictBase) -> tuple[Structure, list[torch.Tensor]]:
    """In order of key, so that the same entries always make the same graph."""
    leaves, shapes = walk(td)
    keys = tuple(sorted(leaves))
    nodes = tuple((path, shapes[path][1:]) for path in sorted(shapes))
    return Structure(keys, nodes), [leaves[key] for key in keys]


def not_a_tensor(structure: Structure, values: Sequence[object]) -> str | None:
    """Why a graph cannot take these, if it cannot."""
    pairs = zip(structure.keys, values, strict=True)
    others = (".".join(key) for key, x in pairs if not isinstance(x, torch.Tensor))
    return next((f"the entry {name!r} is not a tensor" for name in others), None)
