"""The recipe that an env's id stands for."""

from collections.abc import Mapping
from typing import Any

import rl_core
from rl_core import UsageError

_GENERAL = "gym"  # it takes whatever looks like an id, so it gives way to the others


def recipe_for(id: str) -> dict[str, Any] | None:
    """Return a recipe with just that env, or None if no plugin's `env-finder` knows the id."""
    finders = (
        rl_core.load(component.kind, f"{plugin.name}/{component.name}")
        for plugin in rl_core.list_plugins()
        for component in plugin.components
        if component.kind == "env-finder"
    )
    tables: list[Mapping[str, Any]] = [table for find in finders if (table := find(id))]
    tables = [table for table in tables if table["name"] != _GENERAL] or tables
    if len(tables) > 1:
        names = " and ".join(repr(table["name"]) for table in tables)
        raise UsageError(f"the envs {names} each know {id!r}; write a recipe that names one")
    return {"env": dict(tables[0])} if tables else None
