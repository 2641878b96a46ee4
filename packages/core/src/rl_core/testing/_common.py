"""What the checks share."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase

from rl_core._specs import Composite, Spec

Key = tuple[str, ...]


def require(holds: object, fault: str, remedy: str) -> None:
    if not holds:
        raise AssertionError(f"{fault}. To mend it, {remedy}.")


@contextlib.contextmanager
def seeded(seed: int = 0) -> Iterator[None]:
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        yield


def as_key(key: Any) -> Key:
    return (key,) if isinstance(key, str) else tuple(key)


def name(key: NestedKey) -> str:
    return repr(".".join(as_key(key)))


def tensors(td: TensorDictBase) -> dict[Key, Any]:
    return {as_key(k): x for k, x in td.items(True, True) if isinstance(x, torch.Tensor)}


def covers(declared: Iterable[NestedKey], key: Key) -> bool:
    """Whether `key` is one of the declared keys, or lies under one."""
    return any(key[: len(as_key(other))] == as_key(other) for other in declared)


def differing(one: TensorDictBase, other: TensorDictBase, tolerance: float = 0.0) -> str | None:
    """The name of an entry that is missing from either, or unequal."""
    first, second = tensors(one), tensors(other)
    for key in {**first, **second}:
        a, b = first.get(key), second.get(key)
        if a is None or b is None or a.shape != b.shape or a.dtype != b.dtype:
            return name(key)
        if not torch.allclose(a, b, tolerance, tolerance, equal_nan=True):
            return name(key)
    return None


def rooted(action_spec: Spec) -> Composite:
    return action_spec if isinstance(action_spec, Composite) else Composite(action=action_spec)


def describe(value: object) -> str:
    if not isinstance(value, torch.Tensor):
        return "missing" if value is None else f"a {type(value).__name__}"
    span = f" from {value.min().item():g} to {value.max().item():g}" if value.numel() else ""
    return f"{value.dtype} of shape {list(value.shape)}{span}"
