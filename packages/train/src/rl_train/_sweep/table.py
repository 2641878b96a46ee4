"""A sweep's results, as text."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rl_core import printable
from rl_train._report.groups import grouped, value_text
from rl_train._report.statistics import mean_and_interval


def ranked_tables(results: Sequence[Mapping[str, Any]], metric: str) -> Iterator[str]:
    """The lines of a table for each task."""
    by_task = grouped(results, lambda result: result["task"])
    for task, ranked in by_task.items():
        recipes = len({result["recipe"] for result in ranked}) > 1
        keys = list(ranked[0]["settings"])
        rows = [["rank", *["recipe"] * recipes, *keys, metric, "seeds", ""]]
        for rank, result in enumerate(ranked, 1):
            failed = f"{len(result['errors'])} failed" * bool(result["errors"])
            rows.append(
                [
                    str(rank) if result["scores"] else "-",
                    *[result["recipe"]] * recipes,
                    *(value_text(result["settings"][key]) for key in keys),
                    mean_and_interval(result["scores"]),
                    str(len(result["scores"])),
                    "pruned" if result["pruned"] else failed,
                ]
            )
        rows = [[printable(cell) for cell in row] for row in rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        if len(by_task) > 1:
            yield printable(task)
        for row in rows:
            yield "  ".join(map(str.ljust, row, widths)).rstrip()
        yield ""
