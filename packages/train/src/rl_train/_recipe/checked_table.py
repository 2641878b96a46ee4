"""One checked table of a recipe, and what an option's annotation says about its value."""

import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from rl_core import Options
from rl_train._recipe.by_hand import is_built
from rl_train._recipe.objects import ByName, mark_literals
from rl_train._recipe.origin import Origin
from rl_train._recipe.tree import leaves, mapped


@dataclass
class CheckedTable:
    """A checked table. In `values`, an inline component is a `CheckedTable` too."""

    name: Any
    """The recipe's `name`: a string, a class, a function, or the component itself."""
    target: Any
    options: Options
    values: dict[str, Any] = field(default_factory=dict)
    needs: dict[str, str | None] = field(default_factory=dict)
    """The parameters that are filled by name, each with its table; None for a setting."""
    arrangement: dict[str, Any] = field(default_factory=dict)
    """The keys that we serve for it: an env's workers, or a torch optimiser's schedule."""
    passed_on: dict[str, Any] = field(default_factory=dict)
    """The run's defaults for the options that a subclass passes on to its base."""
    deferred: bool = False
    """Whether its owner gets a function that builds it."""

    @property
    def built(self) -> bool:
        return is_built(self.name)

    @property
    def label(self) -> str:
        """What messages call it."""
        if isinstance(self.name, str):
            return self.name
        return getattr(self.name, "__name__", type(self.name).__name__)

    def options_in_effect(self) -> dict[str, Any]:
        """Return the value of each option, whether it was given or is a default."""
        defaults = {key: x.default for key, x in self.options.items() if not x.required}
        return defaults | self.passed_on | self.values | self.arrangement

    def resolved(self, *, for_reopening: bool) -> dict[str, Any]:
        """The table with its defaults filled in, as far as TOML can spell them."""
        table: dict[str, Any] = {"name": ByName(self.name)}
        for key, option in self.options.items():
            items = option.default if isinstance(option.default, tuple | list) else [option.default]
            spelt = all(isinstance(x, bool | int | float | str | tuple | list) for x in items)
            # A default that a subclass has changed must not be forced back when the run reopens.
            if spelt and key not in self.needs and not (for_reopening and option.may_be_preset):
                table[key] = self.passed_on.get(key, option.default)

        def inline(leaf: object) -> object:
            if isinstance(leaf, CheckedTable):
                return leaf.resolved(for_reopening=for_reopening)
            return leaf

        for key, value in (table | self.values).items():
            choices = self.choices(key)
            if callable(value) and _takes_name(choices):
                table[key] = ByName(value)
            elif choices == (Any,) and not any(isinstance(x, CheckedTable) for x in leaves(value)):
                table[key] = mark_literals(value)  # no annotation will restore them
            else:
                table[key] = mapped(inline, value)
        return table | mapped(inline, self.arrangement)

    def choices(self, key: str) -> tuple[Any, ...]:
        """Return the types that an option may have. One that is not declared may have any."""
        return self.options[key].choices if key in self.options else (Any,)


def hidden_options(part: CheckedTable, wanted: Mapping[str, Any]) -> list[str]:
    """List the `wanted` defaults that cannot reach a base class, since a subclass hides them."""
    kinds = part.target.__mro__ if isinstance(part.target, type) else ()
    base = next((x for x in kinds if is_ours(x)), None)
    if base is None or base is part.target:
        return []
    inherited = Options(base)
    hidden = (key for key in wanted if key in inherited and key not in part.options)
    return [key for key in hidden if inherited[key].default != wanted[key]]


def take_run_defaults(part: CheckedTable, origin: Origin) -> dict[str, Any]:
    """The run's own defaults for it, as tuned for the env or as they were when the run began.

    A user's subclass may have chosen its own. What that passes on is left to `checked`, and noted.
    """
    found: dict[str, Any] = {}
    for kind in reversed(part.target.__mro__) if isinstance(part.target, type) else ():
        for key, value in origin.sources.defaults_of(kind).items():
            if (option := part.options.get(key)) is None:
                continue
            if option.may_be_preset and not is_ours(part.target):
                part.passed_on[key] = value
            elif is_ours(part.target) or option.default == Options(kind)[key].default:
                found[key] = value
    return found


def is_ours(kind: type) -> bool:
    return kind.__module__.startswith("rl_")


def _takes_name(choices: Sequence[Any]) -> bool:
    """Say whether an option is a function or the name of one, as an env's `id` is."""
    return str in choices and any(typing.get_origin(kind) is Callable for kind in choices)


def takes_factory(choices: Sequence[Any]) -> bool:
    """Say whether an option is a function that makes a network, as a module's `encoder` is."""
    functions = (kind for kind in choices if typing.get_origin(kind) is Callable)
    return any(typing.get_args(function)[1:] == (nn.Module,) for function in functions)


def takes_tables(annotation: Any) -> bool:
    """Whether an option is a table or a list of them, and so not an inline component."""
    origin, inner = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (list, Sequence) and inner:
        return any(map(takes_tables, [inner[0], *typing.get_args(inner[0])]))
    return origin in (dict, Mapping)
