"""Where a side's agents sit among those of its teams."""

from rl_core import Side


def seat_table(side: Side) -> list[list[int]]:
    """For each side, its agents' places among those of all the teams, joined in order.

    Sides that share a mixer must line up, so each has as many seats for a team as any has. An empty
    seat holds the place after the last. If the sides are not known, the team counts as one side.
    """
    if not side.seats:
        return [list(range(side.teams[side.team]))]
    table: list[list[int]] = [[] for _ in side.seats]
    first, empty = 0, sum(side.teams.values())
    for team, size in side.teams.items():
        most = max(len(places[team]) for places in side.seats.values())
        for row, places in zip(table, side.seats.values(), strict=True):
            row += [first + place for place in places[team]] + [empty] * (most - len(places[team]))
        first += size
    return table
