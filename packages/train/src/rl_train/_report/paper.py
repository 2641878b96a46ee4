"""A report's tables as CSV and its main figures as PDF, for a paper."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from rl_core import UsageError, atomic_write
from rl_train._report import charts
from rl_train._report.comparison import RETURNS, Comparison
from rl_train._report.groups import Task
from rl_train._report.statistics import Estimate, interval
from rl_train._runs.run_folder import reporting_os_errors

_Row = Sequence[object]
_BOUNDS = ["low", "high"]


def refuse_taken(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise UsageError(f"{folder} exists and is not an empty folder; choose another --files")


def write(
    folder: Path,
    tasks: Sequence[tuple[Task, Mapping[str, charts.Look]]],
    comparison: Comparison,
    looks: Mapping[str, charts.Look],
) -> None:
    """Write the files. Each task has its variants' looks, and `looks` are the comparison's."""
    with reporting_os_errors(f"cannot write {folder}"):
        folder.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(folder) as draft:
        draft.mkdir()
        for name, rows in _tables([task for task, _ in tasks], comparison).items():
            with (draft / f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows([*map(_as_text, row)] for row in rows)
        for name, lines in comparison.charts.items() if comparison else ():
            legend = {label: looks[label] for label in lines.by_label}
            charts.write_pdf(charts.bands(lines, looks), legend, draft / f"{name}.pdf")
        for number, (task, own) in enumerate(tasks, 1):
            for metric, kind in RETURNS.items():
                drawn = {
                    x.label: y for x in task.variants if x.label in own if (y := x.curves(metric))
                }
                if drawn:
                    figure = charts.curves([(own[k], x) for k, x in drawn.items()], metric, "paper")
                    figure.axes[0].set_ylabel(f"return in {kind}")
                    name = re.sub(r"[^A-Za-z0-9]+", "-", task.name)[:60].strip("-")
                    file_name = f"{number}-{name}-{kind}.pdf"
                    charts.write_pdf(figure, {k: own[k] for k in drawn}, draft / file_name)


def _tables(tasks: Sequence[Task], comparison: Comparison) -> dict[str, Iterable[_Row]]:
    tables: dict[str, Iterable[_Row]] = {"runs": _runs(tasks), "settings": _settings(tasks)}
    if not comparison:
        return tables
    tables["ranking"] = [
        ["algorithm", "interquartile_mean", *_BOUNDS],
        *([label, *_numbers(x)] for label, x in comparison.ranking.items()),
    ]
    tables["improvement"] = [
        ["algorithm", "against", "probability", *_BOUNDS],
        *([*pair, *_numbers(x)] for pair, x in comparison.improvements.items()),
    ]
    for name, lines in comparison.charts.items():
        tables[name] = [
            ["algorithm", lines.x_label, lines.y_label, *_BOUNDS],
            *(
                [label, x, *_numbers(Estimate(value, low, high, found.resampled))]
                for label, found in lines.by_label.items()
                for x, value, low, high in zip(lines.x, *found[:3], strict=True)
            ),
        ]
    return tables


def _runs(tasks: Sequence[Task]) -> Iterator[_Row]:
    yield ["task", "setting", "seed", "folder", "frames", "metric", "value"]
    for task in tasks:
        for variant in task.variants:
            for run in variant.runs:
                where = [task.name, variant.label, run.recipe.get("seed"), str(run.path)]
                yield [*where, run.frames, task.score, run.final(task.score)]


def _settings(tasks: Sequence[Task]) -> Iterator[_Row]:
    yield ["task", "setting", "seeds", "metric", "mean", *_BOUNDS]
    for task in tasks:
        for variant in task.variants:
            if finals := variant.finals(task.score):
                mean, half = interval(finals)
                found = Estimate(mean, mean - half, mean + half, len(finals) > 1)
                yield [task.name, variant.label, len(finals), task.score, *_numbers(found)]


def _numbers(found: Estimate) -> list[float | None]:
    """Return a value and its interval's ends, which are None if there was only one seed."""
    bounds = [float(x) if found.resampled else None for x in (found.low, found.high)]
    return [float(found.value), *bounds]


def _as_text(cell: object) -> object:
    """A spreadsheet would take some text for a formula."""
    return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+@-]", cell) else cell
