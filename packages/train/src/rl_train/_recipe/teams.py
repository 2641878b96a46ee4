"""The table `[teams]`: what differs for each team."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from rl_core import Options, Side, UsageError, did_you_mean, optional
from rl_train._learn.on_policy import Rate
from rl_train._recipe.checked_table import CheckedTable

TABLES = ("module", "loss", "estimator")


@dataclass(frozen=True, kw_only=True)
class RoleSettings:
    """The keys of a team's table that belong to no component."""

    frozen: bool = False
    init_from: str | None = None
    init_checkpoint: str | int | None = None
    init_team: str | None = None
    learner: dict[Literal["learning_rate"], Rate] | None = None


@dataclass(frozen=True, kw_only=True)
class Role(RoleSettings):
    """One team's checked table."""

    given: Mapping[str, Any]
    parts: dict[str, CheckedTable] = field(default_factory=dict)
    """Its own module, loss and estimator, if any. One that has a name inherits no options."""

    def record(self, *, for_reopening: bool) -> dict[str, Any]:
        """Return only what differs, so that a later change to a shared table reaches the team."""
        recorded = {key: getattr(self, key) for key in self.given if key not in TABLES}
        for table, part in self.parts.items():
            resolved = part.resolved(for_reopening=for_reopening)
            keys = resolved if "name" in self.given[table] else self.given[table]
            recorded[table] = {key: resolved[key] for key in keys}
        return recorded


def own_settings(label: str, given: object) -> dict[str, Any]:
    """The keys of a team's table that are no tables themselves."""
    if not isinstance(given, Mapping):
        raise UsageError(f"{label} must be a table, as in [teams.red] with frozen = true")
    for key, value in given.items():
        if key not in (known := [*TABLES, *Options(RoleSettings)]):
            raise UsageError(f"a team has no setting '{label}.{key}'. {did_you_mean(key, known)}")
        if key in TABLES and not isinstance(value, Mapping):
            raise UsageError(f"{label}.{key} must be a table of options")
    if "init_team" in given and "init_from" not in given:
        raise UsageError(f"{label}.init_team needs {label}.init_from, the run that has that team")
    own = ((key, value) for key, value in given.items() if key not in TABLES)
    return {key: os.fspath(x) if isinstance(x, os.PathLike) else x for key, x in own}


def with_fitting_module(
    label: str,
    given: Mapping[str, Any],
    shared: Mapping[str, Any],
    load: Callable[[str, Any, str], Any],
) -> Mapping[str, Any]:
    """A team's own loss picks its module, which takes what it can of the `shared` options."""
    loss, own = given.get("loss", {}), given.get("module", {})
    if "name" not in loss or "name" in own:
        return given
    target = load("loss", loss["name"], f"{label}.loss")
    wanted = optional.Part(target).recipe_defaults.get("module", {})
    if "name" not in wanted:
        return given
    options = Options(load("module", wanted["name"], f"{label}.module"))
    taken = {key: value for key, value in shared.items() if key in options}
    return {**given, "module": {**wanted, **taken, **own}}


def learning_rates(roles: Mapping[str, Role], learner: CheckedTable) -> dict[str, Any]:
    """The learner's option for the teams that have a rate of their own, if any has."""
    rates = {team: role.learner["learning_rate"] for team, role in roles.items() if role.learner}
    if rates and (learner.built or "team_learning_rates" not in learner.options):
        raise UsageError(f"the learner {learner.label!r} takes no team_learning_rates")
    return {"team_learning_rates": rates} if rates else {}


def refuse_divided_side(side: Side, roles: Mapping[str, Role]) -> None:
    """One loss trains this side's teams, so its settings are those of the first."""
    first, *others = side.teams
    for team in (team for team in side.teams if team in roles and others):
        given = roles[team].given
        differs = team != first and {"loss", "learner"} & given.keys()
        if roles[team].frozen or differs or "name" in given.get("loss", {}):
            raise UsageError(
                f"one loss trains the teams {', '.join(side.teams)} as a side, so none of them can "
                f"be frozen alone or name a loss, and only teams.{first} can set its options"
            )
