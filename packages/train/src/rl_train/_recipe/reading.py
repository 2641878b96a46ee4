"""Reading a recipe in any of its forms, applying changes to it, and noting where its code is."""

import copy
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rl_core import Sources
from rl_train._recipe import files, objects, schedules, secrets
from rl_train._recipe.origin import Origin
from rl_train._recipe.tables import without_stale_options


class Read(NamedTuple):
    """A recipe that no longer depends on its file."""

    name: str
    tables: dict[str, Any]
    origin: Origin


Recipe = str | os.PathLike[str] | Mapping[str, Any] | Read


def read(recipe: Recipe, changes: Mapping[str, Any]) -> Read:
    name, origin = "run", Origin(Sources(folders=[Path.cwd()]))
    if isinstance(recipe, Read):
        name, origin, recipe = recipe.name, copy.deepcopy(recipe.origin), recipe.tables
    elif not isinstance(recipe, Mapping):
        if isinstance(found := files.locate(recipe), Path):
            name, recipe = Path(recipe).stem, files.read(found)
            origin.preferred = [found.resolve().parent]
            origin.sources.folders = list(dict.fromkeys([*origin.preferred, Path.cwd()]))
        else:
            name, recipe = re.sub(r"[^\w.]+", "-", str(recipe))[-100:].strip(".-"), found
    tables = objects.override_as_typed(without_stale_options(recipe, changes), changes, origin)
    schedules.refuse_overridden(tables, changes)
    return Read(name, secrets.with_public_values(tables), origin)
