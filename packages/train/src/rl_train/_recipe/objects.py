"""Python objects in a recipe, and how `recipe.toml` records them.

A class or function that can be imported is recorded as "module:Name" where a name is taken, and
as `{ python = "module:Name" }` elsewhere. Anything else leaves `{ python_object = "what it was" }`,
and must be passed again to reopen the run. A tuple that no annotation would restore is
`{ python_tuple = [...] }`, and None there is `{ python = "None" }`.
"""

import datetime
import functools
import hashlib
import inspect
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rl_core import Options, UsageError
from rl_train._recipe import secrets
from rl_train._recipe.imports import is_installed
from rl_train._recipe.origin import Origin
from rl_train._recipe.settings import UNITS, Settings
from rl_train._recipe.tree import mapped, names, refuse_deep

_IMPORT, _ABSENT, _TUPLE = "python", "python_object", "python_tuple"
_DATA = (bool, int, float, str, datetime.date, datetime.time, type(None))
_DEEPEST = 8  # a function may refer to itself


@dataclass(frozen=True)
class ByName:
    """Marks an object that stands where its name may stand."""

    target: object


def is_factory(value: object) -> bool:
    """Whether this makes a component, as against being one that was built by hand."""
    return (
        inspect.isclass(value) or inspect.isroutine(value) or isinstance(value, functools.partial)
    )


def is_data(value: object) -> bool:
    if isinstance(value, Mapping):
        return all(isinstance(key, str) and is_data(item) for key, item in value.items())
    return all(map(is_data, value)) if isinstance(value, list | tuple) else isinstance(value, _DATA)


def as_tables(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of the recipe's tables and lists, in which `"loss": x` is `"loss": {"name": x}`."""
    tables = {}
    for key, value in recipe.items():
        value = _copied(dict(value) if isinstance(value, Mapping) else value)
        if key == "device" and isinstance(value, torch.device):
            value = str(value)
        if key in ("init_from", "eval_opponent") and isinstance(value, os.PathLike):
            value = os.fspath(value)
        stays = isinstance(value, dict | list | tuple) or is_data(value) or key in Options(Settings)
        tables[key] = value = value if stays else {"name": value}
        if isinstance(value, dict) and "name" in value:
            name, options = unwrapped(value["name"])
            tables[key] = {**options, **value, "name": name}
    return tables


def unwrapped(name: Any) -> tuple[Any, dict[str, Any]]:
    """A `functools.partial` that sets only options, as the component and those options."""
    if isinstance(name, functools.partial) and not name.args:
        return name.func, _copied(name.keywords)
    return name, {}


def override(recipe: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `recipe` with each dotted key set."""
    refuse_deep(recipe, "the recipe")
    result = as_tables(recipe)
    for unit in UNITS if values.keys() & UNITS else ():  # a new length replaces one in any unit
        result.pop(unit, None)
    for dotted, value in values.items():
        *tables, key = dotted.split(".")
        refuse_deep({dotted: value}, "the recipe", len(tables))
        node = result
        for table in tables:
            node = node.setdefault(table, {})
            if not isinstance(node, dict):
                raise UsageError(f"cannot set {dotted}: {table} is not a table")
        name, options = unwrapped(value) if key == "name" and tables else (value, {})
        node.update({**options, key: name})
        result = as_tables(result)
    return result


def override_as_typed(
    recipe: Mapping[str, Any], values: Mapping[str, Any], origin: Origin
) -> dict[str, Any]:
    """Set dotted keys, and have the files that they name looked for in the current folder first."""
    # An empty table stands in for each value, since a later key may lie inside an earlier one.
    emptied: dict[str, Any] = {key: {} for key in values}
    result, kept = override(recipe, values), override(recipe, emptied)
    typed = names(dict(values)) - names(kept)
    origin.sources.homes |= dict.fromkeys(typed, Path.cwd())
    if typed and Path.cwd() not in origin.sources.folders:  # for a module of the user's
        origin.sources.folders.append(Path.cwd())
    return result


def _copied(value: Any) -> Any:
    """Objects are shared, since they may be large or may be what the user wants trained."""
    if isinstance(value, np.generic):
        return value.item()
    if type(value) is dict or (isinstance(value, Mapping) and value and is_data(value)):
        return {key: _copied(item) for key, item in value.items()}
    return type(value)(map(_copied, value)) if type(value) in (list, tuple) else value


class _NotRecordable(Exception):
    pass


def record(recipe: Mapping[str, Any], origin: Origin) -> tuple[dict[str, Any], dict[str, Any]]:
    """The recipe as TOML can hold it, and the objects and secrets that were in it, by key."""
    objects: dict[str, Any] = {}

    def entry(key: str, value: object) -> object:
        if type(value) is dict and all(
            isinstance(x, str) and "." not in x and x != _TUPLE for x in value
        ):
            return {name: entry(f"{key}.{name}", item) for name, item in value.items()}
        bare = mapped(lambda leaf: leaf.target if isinstance(leaf, ByName) else leaf, value)
        if not is_data(bare):
            objects[key] = bare
        try:
            spelt = _spelt(value, origin)
        except _NotRecordable:
            return {_ABSENT: _describe(bare)}
        if (public := secrets.hidden(key, spelt)) != spelt:
            objects[key] = bare
        return public

    return {key: entry(key, value) for key, value in recipe.items()}, objects


def _spelt(value: object, origin: Origin) -> object:
    by_name, value = (True, value.target) if isinstance(value, ByName) else (False, value)
    if value is None:
        return "none"  # TOML has no null
    if isinstance(value, _DATA):
        return value
    if isinstance(value, list | tuple):
        return [_spelt(item, origin) for item in value]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: _spelt(item, origin) for key, item in value.items()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if (name := origin.name(value)) is None:
        raise _NotRecordable
    return name if by_name else {_IMPORT: name}


def _describe(value: object) -> str:
    """Say what an object is without its address, so that all ranks record the same text."""
    if inspect.isclass(value) or inspect.isroutine(value):
        return f"the {'class' if inspect.isclass(value) else 'function'} {value.__name__}"
    return f"an instance of {type(value).__name__}"


def digests(recorded: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, str]:
    """Return a digest of each function that could not be recorded, to tell two lambdas apart."""
    functions = {key: given.get(key) for key, _ in absent(dict(recorded))}
    texts = {key: repr(_fingerprint(x)) for key, x in functions.items() if is_factory(x)}
    return {key: hashlib.sha256(text.encode()).hexdigest() for key, text in texts.items()}


def _fingerprint(value: Any, depth: int = 0) -> object:
    """A function's code and the plain values that it reads, without its place in a file."""
    if isinstance(value, _DATA):
        return value
    parts: Any = ()
    if isinstance(value, functools.partial):
        parts = value.func, value.args, value.keywords
    elif inspect.isfunction(value) and not is_installed(Path(value.__code__.co_filename)):
        read = inspect.getclosurevars(value)
        parts = value.__code__, value.__defaults__, read.nonlocals, sorted(read.globals.items())
    elif inspect.iscode(value):
        parts = value.co_code.hex(), value.co_names, value.co_consts
    elif type(value) in (list, tuple, dict):
        parts = value.items() if type(value) is dict else value
    name = getattr(value, "__name__", type(value).__name__)
    return [name, *(_fingerprint(part, depth + 1) for part in parts if depth < _DEEPEST)]


def mark_literals(value: Any) -> object:
    """Mark the tuples and Nones in a value, since TOML would give them back as lists and text."""
    if value is None:
        return {_IMPORT: "None"}
    if type(value) is dict:
        return {key: mark_literals(item) for key, item in value.items()}
    if type(value) not in (list, tuple):
        return value
    items = [mark_literals(item) for item in value]
    return {_TUPLE: items} if type(value) is tuple else items


def imported(value: Any, load: Callable[[str], object]) -> Any:
    """`value` with its tuples, and what each `{ python = "module:Name" }` names."""
    if type(value) is dict and list(value) == [_TUPLE] and type(value[_TUPLE]) is list:
        return tuple(imported(value[_TUPLE], load))
    if type(value) is dict and list(value) == [_IMPORT] and value[_IMPORT] == "None":
        return None
    if type(value) is dict and list(value) == [_IMPORT] and ":" in str(value[_IMPORT]):
        return load(value[_IMPORT])
    if type(value) is dict:
        return {key: imported(item, load) for key, item in value.items()}
    return [imported(item, load) for item in value] if type(value) is list else value


def is_absent(value: object) -> bool:
    return type(value) is dict and list(value) == [_ABSENT]


def absent(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """The dotted key and the description of each object that a recorded recipe lacks."""
    if is_absent(value):
        yield key, value[_ABSENT]
    elif type(value) is dict:
        for name, item in value.items():
            yield from absent(item, f"{key}.{name}" if key else name)


def refuse_absent(recipe: Mapping[str, Any], tables: Collection[str]) -> None:
    lacking = dict(absent({table: recipe[table] for table in recipe if table in tables}))
    if lacking:
        listed = "".join(f"\n  {key}: {what}" for key, what in lacking.items())
        example = ", ".join(f'"{key}": ...' for key in lacking)
        raise UsageError(
            f"this run was given Python objects that cannot be imported by name:{listed}\n"
            f"Pass them again from Python, as overrides={{{example}}}"
        )


def withheld(recipe: Mapping[str, Any]) -> set[str]:
    """The dotted keys whose values a recorded recipe does not hold: objects and secrets."""
    return {key for key, _ in (*absent(dict(recipe)), *secrets.variables(recipe))}


def passed_again(
    recipe: Mapping[str, Any], overrides: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split a reopened run's overrides into the objects that it lacks, and the real changes."""
    lacking = withheld(recipe)
    named = {f"{k}.name" if f"{k}.name" in lacking else k: x for k, x in overrides.items()}
    again = {key: value for key, value in named.items() if key in lacking}
    return again, {key: value for key, value in named.items() if key not in lacking}
