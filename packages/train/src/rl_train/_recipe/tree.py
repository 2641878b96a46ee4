"""Walking the tables and lists of a recipe."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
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


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """Copy nested dicts, lists and tuples, with `change(leaf)` in the place of each other value."""
    if type(value) is dict:
        return {key: mapped(change, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(mapped(change, item) for item in value)
    return change(value)


def leaves(value: object) -> Iterator[object]:
    """Yield the values in nested dicts, lists and tuples."""
    if not isinstance(value, dict | list | tuple):
        yield value
    for _, item in _items(value):
        yield from leaves(item)


def names(value: object) -> set[str]:
    """Return all that may name a file or a module: each string, with and without any ":Name"."""
    texts = {leaf for leaf in leaves(value) if isinstance(leaf, str)}
    return texts | {text.rpartition(":")[0] or text for text in texts}


def flat(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the values of nested tables by their dotted keys."""
    values: dict[str, Any] = {}
    for key, value in table.items():
        values |= flat(value, f"{prefix}{key}.") if type(value) is dict else {prefix + key: value}
    return values
