"""The table `[teams]`: what differs for each team, and a module that is built team by team."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from tensordict import TensorDictBase
from torch import nn

from rl_core import optional
from rl_core.nn import TeamNetworks
from rl_train._recipe.part import Part

TABLES = ("module", "loss", "estimator")


@dataclass(frozen=True, kw_only=True)
class RoleSettings:
    """The keys of a team's table that belong to no component."""

    frozen: bool = False
    init_from: str | None = None
    init_checkpoint: str | int | None = None


@dataclass(frozen=True, kw_only=True)
class Role(RoleSettings):
    """One team's checked table."""

    given: Mapping[str, Any]
    parts: dict[str, Part] = field(default_factory=dict)
    """By table, those that differ from the recipe's own. One with a name inherits nothing."""

    def record(self, *, for_reopening: bool) -> dict[str, Any]:
        """Only what differs, so that a change to a shared table reaches the team."""
        recorded = {key: getattr(self, key) for key in self.given if key not in TABLES}
        for table, part in self.parts.items():
            resolved = part.resolved(for_reopening=for_reopening)
            keys = resolved if "name" in self.given[table] else self.given[table]
            recorded[table] = {key: resolved[key] for key in keys}
        return recorded


class TeamModules(nn.Module):
    """A module for each team, which was built with that team alone as its `groups`."""

    def __init__(self, modules: Mapping[str, Any], frozen: Collection[str]) -> None:
        super().__init__()
        self.teams: Any = nn.ModuleDict(modules)
        self.frozen = tuple(frozen)
        self.in_keys = list(dict.fromkeys(key for x in modules.values() for key in x.in_keys))
        self.out_keys = [key for x in modules.values() for key in x.out_keys]
        for team in frozen:
            modules[team].requires_grad_(False)

    def __getattr__(self, name: str) -> Any:
        """Networks such as `actor_network`, of the teams that have them."""
        if name.endswith("_network"):
            each = (getattr(module, name, {}) for module in self.teams.values())
            if networks := {team: x for own in each for team, x in own.items()}:
                return TeamNetworks(networks)
        return super().__getattr__(name)

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        for module in self.teams.values():
            td = module(td)
        return td

    def update_statistics(self, batch: TensorDictBase) -> None:
        for team, module in self.teams.items():
            if team not in self.frozen and (update := optional.Module(module).update_statistics):
                update(batch)
