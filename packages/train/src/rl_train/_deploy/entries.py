"""Reading and writing the nested dicts that a loaded policy takes and gives."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from rl_core import Spec, UsageError
from rl_train._flat import Path


def batch_axes(value: Any, spec: Spec, name: str) -> tuple[int, ...]:
    try:
        shape = tuple(value.shape if isinstance(value, torch.Tensor) else np.shape(value))
    except ValueError:  # it is ragged, which converting it will report
        return ()
    batch = shape[: max(len(shape) - len(spec.shape), 0)]
    if shape == (*batch, *spec.shape):
        return batch
    if [size for size in shape if size != 1] == [size for size in spec.shape if size != 1]:
        return ()
    raise UsageError(f"{name!r} has shape {list(shape)}, which should end in {list(spec.shape)}")


def at(tree: Any, path: Path) -> Any:
    try:
        for key in path:
            if isinstance(tree, Mapping):  # a Dict space's keys need not be strings
                tree = tree[key] if key in tree else {str(k): x for k, x in tree.items()}[key]
            else:
                tree = tree[int(key)]
    except (KeyError, IndexError, TypeError, ValueError):
        hint = ""
        if path[-1] in ("observation", "action_mask"):
            hint = '; with an action mask, pass {"observation": ..., "action_mask": ...}'
        elif path == ("state",):
            hint = '; pass {**observations, "state": env.state()}'
        raise UsageError(f"the observation has no entry {'.'.join(path)!r}{hint}") from None
    return tree


def put(tree: dict[str, Any], path: Path, value: object) -> None:
    for key in path[:-1]:
        tree = tree.setdefault(key, {})
    tree[path[-1]] = value


def first_choice(spec: Spec) -> Any:
    """What the simulator calls a categorical spec's 0; None if that is 0 too."""
    start = getattr(spec, "start", None)
    return None if start is None else start.cpu()


def as_the_simulator_counts(value: torch.Tensor, spec: Spec) -> torch.Tensor:
    start = getattr(spec, "start", None)
    return value if start is None else value + start.to(value)
