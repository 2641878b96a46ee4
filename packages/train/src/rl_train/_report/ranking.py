"""The part of the page that compares algorithms over seeds and tasks."""

from collections.abc import Iterator
from html import escape

import numpy as np
from numpy.typing import NDArray

from rl_train._report import markup
from rl_train._report.groups import Task
from rl_train._report.statistics import RESAMPLES, bootstrap_interval, interquartile_mean, number

_Scores = dict[str, NDArray[np.float64]]
"""One task's final return for each seed, by label."""
_ENOUGH_SEEDS = 5


def ranking(tasks: list[Task]) -> Iterator[str]:
    """An algorithm is a label, so its other settings may differ from task to task."""
    by_task = {task.name: scores for task in tasks if len(scores := _scores(task)) > 1}
    every = dict.fromkeys(label for scores in by_task.values() for label in scores)
    labels = [x for x in every if all(x in scores for scores in by_task.values())]
    compared = [{label: scores[label] for label in labels} for scores in by_task.values()]
    seeds = [len(x) for scores in compared for x in scores.values()]
    several = len(compared) > 1
    if len(labels) < 2 or (max(seeds) == 1 and not several):
        return
    yield f"<h2>Over seeds{' and tasks' * several}</h2>"
    yield _table([*map(_normalised, compared)] if several else compared)
    text = f"These are of the final returns on {escape('; '.join(by_task))}. "
    if several:
        text += "Each task's are scaled from 0 for its worst run here to 1 for its best. "
    text += f"The intervals come from resampling each task's seeds {RESAMPLES:,} times"
    if min(seeds) < _ENOUGH_SEEDS:
        text += f", and with fewer than {_ENOUGH_SEEDS} seeds they are too narrow"
    if left_out := [label for label in every if label not in labels]:
        text += f". Not run on every task, and so left out: {escape('; '.join(left_out))}"
    yield markup.note(f"{text}.")


def _scores(task: Task) -> _Scores:
    finals = {variant.label: variant.finals(task.score) for variant in task.variants}
    return {label: np.array(values) for label, values in finals.items() if values}


def _normalised(scores: _Scores) -> _Scores:
    pooled = np.concatenate([*scores.values()])
    low, span = pooled.min(), np.ptp(pooled)
    return {k: (x - low) / span if span else np.full_like(x, 0.5) for k, x in scores.items()}


def _table(tasks: list[_Scores]) -> str:
    by_label = {label: [scores[label] for scores in tasks] for label in tasks[0]}
    means = {label: float(interquartile_mean(x)) for label, x in by_label.items()}
    intervals = {label: bootstrap_interval(x) for label, x in by_label.items()}
    least, most = np.min([*intervals.values()]), np.max([*intervals.values()])

    def percent(length: float) -> str:
        return f"{100 * length / (most - least or 1):.1f}%"

    rows = []
    for label in sorted(means, key=lambda label: -means[label]):
        mean, (low, high) = means[label], intervals[label]
        resampled = any(len(seeds) > 1 for seeds in by_label[label])
        interval = f"{number(low)} to {number(high)}" if resampled else "-"
        bar = f'<i style="left: {percent(low - least)}; width: {percent(high - low)}"></i>'
        bar += f'<b style="left: {percent(mean - least)}"></b>'
        rows.append([escape(label), number(mean), interval, f'<div class="scale">{bar}</div>'])
    return markup.table(["Algorithm", "Interquartile mean", "95% interval", ""], rows, "numbers")
