"""Walking the tables and lists of a recipe."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from rl_core import UsageError

MAX_DEPTH = 32


def too_deep(key: str, where: object) -> UsageError:
    name = key if len(key) <= 60 else f"{key[:60]}..."
    return UsageError(f"{name} in {where} is nested more than {MAX_DEPTH} deep, which is the limit")


def refuse_deep(recipe: Mapping[str, Any], where: object, depth: int = 0) -> None:
    """All that reads a recipe recurses, and one from Python may even hold itself."""
    level: dict[int, tuple[str, Any]] = {id(x): (str(key), x) for key, x in recipe.items()}
    for _ in range(depth, MAX_DEPTH):
        level = {
            id(item): (f"{key}.{name}" if key.count(".") < 1 and name else key, item)
            for key, value in level.values()
            for name, item in _items(value)
            if isinstance(item, dict | list | tuple)
        }
    for key, _ in level.values():
        raise too_deep(key, where)


def _items(value: object) -> Iterable[tuple[object, object]]:
    if isinstance(value, dict):
        return value.items()
    return zip(itertools.repeat(None), value if isinstance(value, list | tuple) else ())


def names(value: object) -> set[str]:
    """Each string in a recipe, less any ":Name": all that may name a file or a module."""
    if isinstance(value, str):
        return {value.rpartition(":")[0] or value, value}
    return {name for _, item in _items(value) for name in names(item)}


def flat(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Each value by its dotted key."""
    values: dict[str, Any] = {}
    for key, value in table.items():
        values |= flat(value, f"{prefix}{key}.") if type(value) is dict else {prefix + key: value}
    return values
