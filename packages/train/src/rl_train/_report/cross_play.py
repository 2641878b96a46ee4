"""The part of the page that shows a run's cross-play. The players' names go through `escape`."""

from collections.abc import Iterator
from html import escape

import numpy as np

from rl_train._report import charts, markup
from rl_train._report.runs import Logged
from rl_train._runs.cross_play import read


def cross_play(run: Logged, look: charts.Look, *, shown: bool) -> Iterator[str]:
    if (table := read(run.path)) is None:
        return
    rows = [
        [f"{number}. {escape(x.name)}", f"{x.elo:.0f}", *map(_cell, x.win_rates, x.draw_rates)]
        for number, x in enumerate(table.players, 1)
    ]
    headings = ["Player", "Elo", *(str(number) for number in range(1, len(rows) + 1))]
    body = markup.table(headings, rows, "numbers") + markup.note(
        "A cell has the percentage of games that its row won against its column, in "
        f"{table.episodes:,} on each side. It is blue where the row did better, and orange where "
        "it did worse. The random player's rating is 0."
    )
    if len(own := [(x.frames, x.elo, 1) for x in table.players if x.frames is not None]) > 1:
        chart = charts.curves([(look, [np.array(own)])], "elo", "wide")
        body = markup.figure("Elo rating of each checkpoint", charts.svg(chart)) + body
    yield markup.section(f"Cross-play of {escape(run.path.name)}", body, shown=shown)


def _cell(wins: float | None, draws: float | None) -> str:
    if wins is None or draws is None:
        return '<span class="rate">-</span>'
    lead = 2 * wins + draws - 1
    colour = f"rgb({'0 114 178' if lead > 0 else '213 94 0'} / {abs(lead) / 2:.2f})"
    return f'<span class="rate" style="background: {colour}">{100 * wins:.0f}</span>'
