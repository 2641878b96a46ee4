"""Checking the values in a recipe's tables, and saying where a misplaced key belongs."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

import torch

from rl_core import Options, UsageError, did_you_mean
from rl_train._recipe.checked_table import CheckedTable
from rl_train._recipe.settings import Arrangement, Settings
from rl_train._recipe.tree import mapped

# For the names that torch and TRL have.
_OUR_NAMES = {
    "lr": "learning_rate",
    "num_generations": "samples",
    "max_completion_length": "max_new_tokens",
}


class ValueChecker:
    """Checks one table after another, and remembers the first key that none was found for."""

    def __init__(self, any_none_is_null: bool = False) -> None:
        self._any_none_is_null = any_none_is_null
        self._unknown: tuple[str, str, str, Options] | None = None

    def __call__(
        self, options: Options, values: Mapping[str, Any], label: str, owner: str
    ) -> dict[str, Any]:
        """Check the values. Unknown keys wait until we know if another table would take them."""
        known = {}
        for key, value in values.items():
            if key not in options and not options.open:
                self._unknown = self._unknown or (label, key, owner, options)
                continue
            choices = options[key].choices if key in options else (Any,)
            if inspect.isroutine(value) and float in choices and "Callable" not in str(choices):
                raise UsageError(
                    f"{label}.{key} must be a number. A function of the progress goes in "
                    f"schedule.{label}.{key}."
                )
            if choices == (Any,) and self._any_none_is_null:
                value = mapped(_null_for_none, value)
            known[key] = _null_for_none(value) if type(None) in choices else value
        return options.check(known, owner=owner, prefix=f"{label}." if label else "")

    def refuse_unknown_keys(self, parts: Mapping[str, CheckedTable]) -> None:
        if self._unknown:
            label, key, owner, options = self._unknown
            full = _OUR_NAMES.get(key, key)
            full = full if any(full in part.options for part in parts.values()) else key
            homes = [
                f"in [{table}]" + f", as {full}" * (full != key)
                for table, part in parts.items()
                if full in part.options
            ]
            if key in Options(Arrangement) and not homes:
                homes = ["in [env]"]
            if key in Options(Settings):
                homes = ["at the top of the recipe, before any table"]
            hint = f"It belongs {homes[0]}." if homes else did_you_mean(key, options)
            if (label, key) == ("module", "memory"):
                hint = 'One on-policy agent gets a GRU from module.name = "recurrent".'
            raise UsageError(f"{owner} has no option {f'{label}.{key}'.lstrip('.')!r}. {hint}")


def _null_for_none(value: object) -> object:
    """TOML has no null, so it is spelt "none"."""
    return None if isinstance(value, str) and value.lower() == "none" else value


def naming_hint(kind: str, name: str) -> str:
    if kind == "env" and re.search(r"-v\d+$", name):
        return f' A Gymnasium env is named as id = "{name}".'
    if kind == "loss" and name.lower() in ("mappo", "ippo"):
        return ' MAPPO is "ppo-clip", and IPPO is that with module.centralized_critic = false.'
    classes = [x for x in dir(torch.optim) if kind == "optimizer" and x.lower() == name.lower()]
    return f' torch\'s own is named as "torch.optim:{classes[0]}".' if classes else ""
