"""Finding out which of a simulator's agents win together, and waiting for one's side."""

from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rl_core import convert

Sides = Mapping[str, Sequence[str]]


class HeldInfos:
    """An agent that has left waits for its side, so its last info is held until that wait ends."""

    def __init__(self) -> None:
        self._held: dict[tuple[Any, str], float] = {}

    def column(
        self, infos: Mapping[Any, Any], key: str, agents: Sequence[Any], waiting: Set[Any]
    ) -> NDArray[np.float32]:
        """These agents' numbers for one step, with NaN for those that have none or wait."""
        column = convert.info_column([infos.get(agent) for agent in agents], key)
        for row, agent in zip(column, agents, strict=True):
            if agent in waiting:
                self._held.setdefault((agent, key), row[0])
                row[0] = np.nan
            elif not np.isnan(held := self._held.pop((agent, key), np.nan)):
                row[0] = held
        return column


def own_sides(game: object) -> Sides | None:
    """The sides that a simulator gives as its attribute `sides`, if it has any."""
    own = getattr(game, "sides", None)
    if not isinstance(own, Mapping):
        return None
    return {str(side): [*map(str, members)] for side, members in own.items()}


def known_sides(game: object, agents: Sequence[str]) -> Sides:
    """The sides of PettingZoo's own games, in which no agent leaves before its side does."""
    library, _, name = type(game).__module__.rpartition(".")
    if library.startswith("pettingzoo.classic"):
        return {"team": agents} if name == "hanabi" else {agent: [agent] for agent in agents}
    if library.startswith("mpe2.") and name == "simple_speaker_listener":
        return {"team": agents}
    rivals = [agent for agent in agents if "adversary" in agent or agent == "eve_0"]
    if library.startswith("mpe2.") and rivals:
        return {"adversary": rivals, "agent": [agent for agent in agents if agent not in rivals]}
    return {}
