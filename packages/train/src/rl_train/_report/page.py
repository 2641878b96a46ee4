"""The report as one self-contained page. Every piece of the user's text goes through `escape`."""

import os
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from pathlib import Path

from rl_core import UsageError, import_extra
from rl_train._report import advice, charts, groups, markup, paper, runs
from rl_train._report.comparison import Comparison
from rl_train._report.groups import Task
from rl_train._report.ranking import ranking
from rl_train._report.task_page import TaskPage
from rl_train._runs import run_folder
from rl_train._runs.run_folder import RunPath

_MARK = '<meta name="generator" content="rl-core report">'
_WARNINGS_SHOWN = 8
_Looks = dict[str, charts.Look]


def report(
    paths: RunPath | Iterable[RunPath],
    out: RunPath,
    *,
    task: Sequence[str] = (),
    files: RunPath | None = None,
) -> Path:
    """Write a page that compares runs, and return where it is. It reads no weights and no code.

    Args:
        paths: Run folders, or folders of them. Runs that differ only in seed are drawn as one.
        out: The HTML file. Only an earlier report is overwritten.
        task: Keys of the recipe, such as "env.size", whose values make tasks of their own. The
            env's id, scenario or prompts always do.
        files: A new or empty folder, which gets the tables as CSV and the main figures as PDF.
    """
    file = Path(out).expanduser()
    refuse_unwritable(file)
    if files is not None:
        paper.refuse_taken(files := Path(files).expanduser())
    folders = runs.find([paths] if isinstance(paths, str | os.PathLike) else paths)
    if not folders:
        raise UsageError("a report needs at least one run")
    tasks = groups.tasks([*map(runs.read, folders)], [task] if isinstance(task, str) else task)
    comparison = Comparison(tasks)
    labels = list(dict.fromkeys(x.label for each in tasks for x in each.variants))
    ranked = list(comparison.ranking) if comparison else []
    looks = _looks(list(dict.fromkeys([*labels, *ranked])), ranked)
    drawn = [(each, _looks(labels, (x.label for x in each.variants))) for each in tasks]
    text = "\n".join(_page(drawn, ranking(comparison, looks)))
    if files is not None:
        paper.write(Path(files), drawn, comparison, looks)
    with run_folder.reporting_os_errors(f"cannot write {file}"):
        file.parent.mkdir(parents=True, exist_ok=True)
    run_folder.write_whole(file, text + "\n")
    return file


def refuse_unwritable(file: Path) -> None:
    import_extra("matplotlib", "matplotlib")
    with run_folder.reporting_os_errors(f"cannot write {file}"):
        if file.exists() and _MARK.encode() not in file.read_bytes()[:300]:
            raise UsageError(f"{file} exists and is not a report; choose another --out")


def _looks(every: list[str], own: Iterable[str]) -> _Looks:
    """An algorithm keeps its colour from chart to chart, while there are enough colours."""
    return dict(zip(every if len(every) <= len(charts.LOOKS) else own, charts.LOOKS, strict=False))


def _page(tasks: list[tuple[Task, _Looks]], comparison: Iterable[str]) -> Iterator[str]:
    yield f'<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n{_MARK}'
    yield '<meta name="viewport" content="width=device-width, initial-scale=1">'
    yield f"<title>rl-core report</title>\n<style>{markup.STYLE}</style>\n<h1>rl-core report</h1>"
    yield markup.note(
        "Bold lines are means over seeds, and thin ones are single seeds. From "
        f"{charts.SEEDS_FOR_A_BAND} seeds on, a band shows the mean's 95% confidence interval, "
        "which ± also gives. Tables have the last evaluation, and the last tenth of training."
    )
    items = [
        f"<li><b>{escape(where)}</b>: {escape(text)}</li>"
        for task, _ in tasks
        for variant in task.variants
        for where, text in advice.of_variant(variant)
    ]
    if items:
        body, few = f"<ul>{''.join(items)}</ul>", len(items) <= _WARNINGS_SHOWN
        yield markup.section(f"Warnings ({len(items)})", body, shown=few)
    yield from comparison
    for task, looks in tasks:
        yield from TaskPage(task, looks, alone=not tasks[1:])
