"""Which of a component's parameters are filled by name, and with what."""

import logging
import typing
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Literal

from rl_core import optional
from rl_core._errors import UsageError
from rl_core._plugins.options import Option, Options
from rl_core._sides import Side, sides_by_team

log = logging.getLogger("rl_core")
_SETTINGS = ("seed", "device", "compile", "rank", "evaluation")
_ATTRIBUTES = {
    **dict.fromkeys(("observation_spec", "action_spec", "groups", "team_sides"), "env"),
    **dict.fromkeys(("actor_network", "critic_network", "value_network", "side"), "module"),
}
_SYNONYMS = {"critic_network": "value_network", "value_network": "critic_network"}
_SCALARS = (bool, int, float, str)
_ABSENT = object()


class Resolver:
    """Fills a component's parameters by name, from the run's settings and the other tables.

    Recipes and `rl-core check-plugin` both build with it, so they agree on what a name means.

    Args:
        tables: The tables whose components are on offer.
        fill_defaults: Fill even plain options that have a default, to rebuild a run of version
            0.1.0, which did so and left them out of its recipe.
    """

    def __init__(self, tables: Iterable[str], *, fill_defaults: bool = False) -> None:
        self._tables, self._fill_defaults = set(tables), fill_defaults
        self._provided: dict[str, str] = {}

    def add(self, table: str, target: object) -> None:
        """Offer what a table's class `provides`, and the tables that it has defaults for."""
        declared = optional.Part(target)
        self._provided |= dict.fromkeys(declared.provides, table)
        self._tables.update(declared.recipe_defaults, declared.recipe_fallbacks)

    def needs(self, options: Options, table: str, given: Collection[str]) -> dict[str, str | None]:
        """The parameters to fill, each with the table that it comes from; None for a setting.

        Args:
            options: The component's.
            table: The table that it is in, from which it can ask for nothing.
            given: The parameters that already have a value.
        """
        needs: dict[str, str | None] = {}
        for name, option in options.items():
            source = self._owner(name) or name.removeprefix("make_")
            if name in given or (name == "side" and table != "loss"):
                continue
            if name in _SETTINGS:
                # A `rank` whose default is not 0, such as LoRA's, is not the process rank.
                if name != "rank" or option.required or not option.default:
                    needs[name] = None
            elif source in self._tables and source != table:
                if not self._is_plain(option):
                    needs[name] = source
                elif name in self._provided:
                    log.warning(
                        "%s.%s keeps its default, %r, though the %s provides that name; "
                        "to be given it, the parameter must have no default, or None",
                        table,
                        name,
                        option.default,
                        source,
                    )
        return needs

    def call(
        self,
        target: Callable[..., Any],
        values: Mapping[str, Any],
        needs: Mapping[str, bool],
        supply: Callable[[str], Any],
        *,
        owner: str,
    ) -> Any:
        """`target(**values)` with its needs filled; or a dict of results, if networks are by team.

        Args:
            target: Builds the component.
            values: Its options.
            needs: The parameters to fill, and whether each is required.
            supply: Gives a setting, a table's component or a `make_<table>` function, by name.
            owner: What errors call the component.
        """
        from torch import nn

        values, by_team = dict(values), dict[str, Any]()
        if "team_sides" in needs:
            values["team_sides"] = sides_by_team(supply("env"))
        for name in (name for name in needs if name not in ("team_sides", "side")):
            table = None if name in _SETTINGS else self._owner(name)
            value = supply(name) if table is None else _attribute(supply(table), name)
            if value is not _ABSENT:
                values[name] = value
            elif needs[name]:
                raise UsageError(f"{owner} needs {name}, which the {table} does not have")
            if table and isinstance(value, Mapping | nn.ModuleDict):
                by_team[name] = value
        if "side" in needs and (by_team or needs["side"]):
            if not (sides := sides_by_team(supply("env"), supply("module"))):
                raise UsageError(f"{owner} needs an env with teams")
            by_team["side"] = sides
        if not by_team:
            return target(**values)
        each_team = {
            team: values | {name: each[team] for name, each in by_team.items()}
            for team in next(iter(by_team.values()))
            if all(team in each for each in by_team.values())
        }
        return {
            team: target(**own)
            for team, own in each_team.items()
            if not _is_left_to_another(target, own.get("side"))
        }

    def _owner(self, name: str) -> str | None:
        """The table whose component has `name` as an attribute."""
        return self._provided.get(name) or _ATTRIBUTES.get(name)

    def _is_plain(self, option: Option) -> bool:
        """Whether it is an option of the component's own, such as a convolution's `groups = 1`."""
        default = option.default
        if default is None:  # optional; a number or text may be wanted from `provides` alone
            scalar = any(x in _SCALARS or typing.get_origin(x) is Literal for x in option.choices)
            return scalar and option.name not in self._provided
        items = default if isinstance(default, list | tuple) else [default]
        return not self._fill_defaults and all(isinstance(item, _SCALARS) for item in items)


def _is_left_to_another(loss: object, side: Side | None) -> bool:
    return side is not None and optional.Loss(loss).learns_whole_side and not side.is_first


def _attribute(component: object, name: str) -> Any:
    if name == "actor_network":  # a module that has none is the policy itself
        return getattr(component, name, component)
    return getattr(component, name, getattr(component, _SYNONYMS.get(name, name), _ABSENT))
