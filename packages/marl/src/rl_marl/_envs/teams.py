"""Sorting a simulator's agents into teams."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from rl_core import UsageError, did_you_mean
from rl_core.nn import TeamNetworks

GroupMap = Mapping[str, Sequence[str]]
_TAKEN = {
    *("state", "next", "mask", "is_init", "collector", "group_id", "observation", "action"),
    *("reward", "done", "terminated", "truncated", *vars(TeamNetworks()), *dir(TeamNetworks)),
}


def teams(spaces: Mapping[str, object], group_map: GroupMap | None) -> dict[str, list[str]]:
    """Each team's agents, given each agent's spaces. A team's agents have equal spaces.

    By default `red_0` and `red_1` form the team `red`. Where such agents' spaces differ, those
    that are alike form a team that is named after the first of them.
    """
    if group_map is not None:
        return _checked(spaces, group_map)
    families: dict[str, list[list[str]]] = {}
    for agent, own in spaces.items():
        family = families.setdefault(re.sub(r"[ _-]?\d+$", "", agent) or "agent", [])
        alike = next((team for team in family if spaces[team[0]] == own), None)
        if alike is None:
            family.append([agent])
        else:
            alike.append(agent)
    found: dict[str, list[str]] = {}
    for prefix, family in families.items():
        for team in family:
            name = re.sub(r"\W", "_", prefix if len(family) == 1 else team[0])
            while name in _TAKEN or name in found:
                name += "_team"
            found[name] = team
    return found


def _checked(spaces: Mapping[str, object], group_map: GroupMap) -> dict[str, list[str]]:
    for team, agents in group_map.items():
        if team in _TAKEN or not re.fullmatch(r"[\w-]+", team) or not agents:
            raise UsageError(f"group_map cannot have a team {team!r} of {list(agents)}")
        for agent in agents:
            if agent not in spaces:
                raise UsageError(
                    f"group_map names no agent {agent!r}. {did_you_mean(agent, spaces)}"
                )
            if spaces[agent] != spaces[agents[0]]:
                raise UsageError(
                    f"{agents[0]!r} and {agent!r} cannot share the team {team!r}: their spaces are "
                    f"{spaces[agents[0]]} and {spaces[agent]}"
                )
    counts = Counter(agent for agents in group_map.values() for agent in agents)
    for agent in spaces:
        if counts[agent] != 1:
            raise UsageError(f"group_map must name {agent!r} once, not {counts[agent]} times")
    return {team: list(agents) for team, agents in group_map.items()}
