"""`sweep.json`: what a sweep must remember besides its runs."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rl_core import UsageError
from rl_train._recipe.reading import Read
from rl_train._recipe.tree import flat
from rl_train._runs import migrations, run_folder
from rl_train._runs.migrations import SWEEP_FORMAT

FILE = "sweep.json"
DIGEST = "the code of "  # begins the key of a function that has no name


class Ledger:
    """The recipes that a sweep's runs came from, and the trials that a search has chosen."""

    def __init__(self, directory: Path) -> None:
        self._file = directory / FILE
        self._format = SWEEP_FORMAT
        self._fixed: dict[str, dict[str, Any]] = {}
        self._trials: dict[str, list[dict[str, Any]]] = {}
        if self._file.exists():
            with run_folder.parsing(self._file) as saved:
                self._format = saved["format"]
                migrations.refuse_newer(self._file, self._format, SWEEP_FORMAT)
                self._fixed, self._trials = dict(saved["fixed"]), dict(saved["trials"])

    def as_begun(self, recipe: Read) -> Read:
        """A sweep's later runs get the defaults of its earlier ones, so that they compare."""
        shared = self._fixed.get(recipe.name, {})
        return migrations.upgrade_sweep_recipe(recipe, self._format, shared)

    def fix(self, name: str, values: Mapping[str, Any]) -> None:
        """Note what the runs of the recipe `name` share. Once there is one, that cannot change."""
        now = json.loads(json.dumps(flat(values), default=str))
        before = self._fixed.get(name, now)
        digests = {key: x for key, x in (now | before).items() if key.startswith(DIGEST)}
        before, now = digests | before, digests | now  # a grid may gain and lose values
        runs = self._file.parent.glob(f"*/{run_folder.INFO}")
        if changed := [key for key in {**before, **now} if before.get(key) != now.get(key)]:
            if any(runs):
                key = changed[0]
                raise UsageError(
                    f"the sweep in {self._file.parent} was started with {key} = "
                    f"{before.get(key, 'unset')}, and this one has {now.get(key, 'unset')}; "
                    "choose another --out"
                )
            self.trials(name).clear()
        self._fixed[name] = now

    def trials(self, name: str) -> list[dict[str, Any]]:
        """The `values` of each trial of that recipe, and whether it was `pruned`."""
        return self._trials.setdefault(name, [])

    def save(self) -> None:
        saved = {"format": self._format, "fixed": self._fixed, "trials": self._trials}
        run_folder.write_whole(self._file, json.dumps(saved, indent=2) + "\n")
