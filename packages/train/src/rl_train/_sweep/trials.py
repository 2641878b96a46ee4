"""A sweep's trials. Each is one setting of one recipe, and has a run for each seed."""

import hashlib
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rl_core import UsageError
from rl_train._recipe import objects
from rl_train._recipe.plan import Plan
from rl_train._recipe.reading import Read, read
from rl_train._recipe.settings import Settings
from rl_train._recipe.tree import flat, names
from rl_train._recipe.tuning import undecided
from rl_train._report.groups import task_name

_LONGEST_NAME = 150


@dataclass
class Trial:
    """One setting, and what has become of its runs."""

    name: str
    base: Read
    overrides: Mapping[str, Any]
    """The sweep's own, which `settings` go over."""
    settings: dict[str, Any]
    pruned: bool = False
    scores: dict[Path, float] = field(default_factory=dict)
    errors: dict[Path, str] = field(default_factory=dict)
    runs: list[Path] = field(default_factory=list)
    """The folders of those that have ended, in whichever way."""

    def folder(self, sweep: Path, seed: int) -> Path:
        return sweep / f"{self.name},seed={seed}"

    def top_level(self) -> dict[str, Any]:
        """The keys that belong to no table, such as `seed` and `frames`."""
        return vars(Settings()) | self.base.tables | {**self.overrides, **self.settings}

    def task(self) -> str:
        """Name the trial's task as the report does."""
        _, tables, origin = read(self.base, {**self.overrides, **self.settings})
        return task_name(flat(objects.record(tables, origin)[0]))

    def planned(self) -> Read:
        """Return its recipe as a run records it, so that another process finds the code by name.

        Objects that have no name stay in it, to be pickled. So do the script's own, which then
        take along the globals that its guarded code has set.
        """
        name, tables, origin = read(self.base, {**self.overrides, **self.settings})
        undo = origin.make_importable()
        try:
            recorded, given = (plan := Plan(tables, origin)).record(for_reopening=True)
            for *table, key in (dotted.split(".") for dotted in undecided(plan)):
                (recorded[table[0]] if table else recorded).pop(key, None)
        finally:
            undo()
        kept = list(objects.withheld(recorded))
        kept += [
            key.removesuffix(".python")
            for key, x in flat(recorded).items()
            if origin.script in names(x)
        ]
        return Read(
            name, objects.override(recorded, {k: given[k] for k in kept if k in given}), origin
        )


def grid_trials(
    bases: Sequence[Read], overrides: Mapping[str, Any], grid: Mapping[str, Sequence[Any]]
) -> list[Trial]:
    """A name depends only on the trial itself, so that a sweep can be run again with more."""
    trials = {}
    for base, *values in itertools.product(bases, *grid.values()):
        settings = dict(zip(grid, values, strict=True))
        parts = [f"{key}={spelt(settings[key], base)}" for key in sorted(settings)]
        name = _file_name(",".join([base.name, *parts]))
        if name in trials:
            raise UsageError(
                f"two of the sweep's settings are both {name}; give each recipe and each value "
                "once, and functions and classes names of their own"
            )
        trials[name] = Trial(name, base, overrides, settings)
    return list(trials.values())


def spelt(value: object, base: Read) -> str:
    if isinstance(value, str):
        return value
    if not objects.is_data(value) and hasattr(value, "__name__"):
        return value.__name__
    recorded, _ = objects.record(objects.as_tables({"": [value]}), base.origin)
    return json.dumps(recorded[""], separators=(",", ":"), default=str).strip()[1:-1]


def _file_name(text: str) -> str:
    """Make a name that a shell takes without quotes. A digest keeps apart any that look alike."""
    plain = re.sub(r"[^\w.,=+-]+", "_", text, flags=re.ASCII).lstrip(".-")[:_LONGEST_NAME]
    digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:6]
    return text if plain == text else f"{plain.rstrip('_')}-{digest}"
