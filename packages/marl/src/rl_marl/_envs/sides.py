"""Finding out which of a simulator's agents win together."""

from collections.abc import Mapping, Sequence

Sides = Mapping[str, Sequence[str]]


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
