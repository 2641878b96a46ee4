"""Which of an env's teams are on a side together."""

from collections.abc import Mapping
from typing import Any

from rl_core import optional

Seats = Mapping[str, Mapping[str, list[int]]]


class Side:
    """What one team knows of the side that it is on. A loss asks for it as its parameter `side`.

    A team whose agents are on several sides, as players who share weights are, has them all here.

    Attributes:
        team: The team's name.
        teams: The size of each team that shares a side with it, its own too, in the env's order.
            If the env's sides are not known, these are all the env's teams.
        seats: For each of those sides, the places of its agents in each of those teams. It is
            empty if the sides are not known.
        module: The policy of all the teams, whose networks are dicts by team; or None.
    """

    def __init__(
        self, team: str, teams: Mapping[str, int], seats: Seats, module: Any = None
    ) -> None:
        self.team, self.teams, self.seats, self.module = team, teams, seats, module

    @property
    def others(self) -> list[str]:
        """The names of those teams, less its own. A team's view has them under `others`."""
        return [team for team in self.teams if team != self.team]

    @property
    def is_first(self) -> bool:
        """Whether its team has what the side's teams share. If sides are not known, each has."""
        return not self.seats or self.team == next(iter(self.teams))

    @property
    def is_split(self) -> bool:
        """Whether its team's agents are on several sides."""
        return sum(bool(places[self.team]) for places in self.seats.values()) > 1


def sides_by_team(env: Any, module: Any = None) -> dict[str, Side]:
    """Each team's `Side`. A module asks for this as its parameter `team_sides`."""
    declared = optional.Env(env)
    sizes = {team: env.observation_spec[team].shape[-1] for team in env.groups if team}
    seats = {
        side: {
            team: [place for place, agent in enumerate(declared.group_map[team]) if agent in agents]
            for team in sizes
        }
        for side, agents in declared.sides.items()
    }
    found = {}
    for own in sizes:
        linked, sides = {own} if seats else {*sizes}, []
        for _ in sizes:  # a side may reach further teams, which are on further sides
            sides = [side for side, places in seats.items() if any(map(places.get, linked))]
            linked |= {team for side in sides for team, places in seats[side].items() if places}
        teams = {team: size for team, size in sizes.items() if team in linked}
        own_seats = {side: {team: seats[side][team] for team in teams} for side in sides}
        found[own] = Side(own, teams, own_seats, module)
    return found
