"""The part of the page that compares algorithms over seeds and tasks."""

from collections.abc import Iterator, Mapping
from html import escape

from rl_train._report import charts, markup
from rl_train._report.comparison import MOST_DRAWN, Comparison
from rl_train._report.statistics import RESAMPLES, Estimate, number

_ENOUGH_SEEDS = 5


def ranking(comparison: Comparison, looks: Mapping[str, charts.Look]) -> Iterator[str]:
    if not comparison:
        if comparison.several:
            yield markup.note(
                "There is no comparison over the tasks, since no two settings were run on all of "
                "them. Runs whose recipes have the same <code>algorithm</code> count as one."
            )
        return
    yield f"<h2>Over seeds{' and tasks' * comparison.several}</h2>"
    means = comparison.ranking
    span = min(x.low for x in means.values()), max(x.high for x in means.values())
    rows = [[escape(label), *_cells(x, *span)] for label, x in means.items()]
    yield markup.table(["Algorithm", "Interquartile mean", "95% interval", ""], rows, "numbers")
    yield markup.note(_method(comparison))
    if comparison.charts:
        drawn = list(means)[:MOST_DRAWN]
        keys = " ".join(f"<span>{markup.key(label, looks[label])}</span>" for label in drawn)
        figures = (
            markup.figure(x.title, charts.svg(charts.bands(x, looks)))
            for x in comparison.charts.values()
        )
        yield f'<p class="legend">{keys}</p><div class="pair">{"".join(figures)}</div>'
    rows = [
        [escape(better), escape(worse), *_cells(chance, 0, 1)]
        for (better, worse), chance in comparison.improvements.items()
    ]
    table = markup.table(["Algorithm", "Against", "Probability", "95% interval", ""], rows)
    verdict = "It is better beyond noise if the whole interval is above 0.5."
    if min(comparison.seeds) < _ENOUGH_SEEDS:
        verdict = f"With fewer than {_ENOUGH_SEEDS} seeds, even an interval above 0.5 may be luck."
    table += markup.note(
        "This is the chance that a run of one ends above a run of the other, on a task picked at "
        f"random. {verdict}"
    )
    yield markup.section("Probability of improvement", table, shown=len(rows) <= 6)


def _method(comparison: Comparison) -> str:
    names = "; ".join(task.name for task in comparison.tasks)
    text = f"These are of the final returns on {escape(names)}. "
    if comparison.several:
        text += "Each task's are scaled from 0 for its worst run here to 1 for its best. "
    if comparison.tuned:
        text += "An algorithm's numbers may differ between tasks, and its best on each counts. "
    text += f"The intervals come from resampling each task's seeds {RESAMPLES:,} times"
    if min(comparison.seeds) < _ENOUGH_SEEDS:
        text += f", and with fewer than {_ENOUGH_SEEDS} seeds they are too narrow"
    if comparison.left_out:
        text += (
            f". Not run on every task, and so left out: {escape('; '.join(comparison.left_out))}"
        )
    return f"{text}."


def _cells(found: Estimate, least: float, most: float) -> list[str]:
    """The value, its interval, and a bar of those on a scale from `least` to `most`."""

    def percent(length: float) -> str:
        return f"{100 * length / (most - least or 1):.1f}%"

    value, low, high, resampled = found
    bar = f'<i style="left: {percent(low - least)}; width: {percent(high - low)}"></i>'
    bar += f'<b style="left: {percent(value - least)}"></b>'
    interval = f"{number(low)} to {number(high)}" if resampled else "-"
    return [number(value), interval, f'<div class="scale">{bar}</div>']
