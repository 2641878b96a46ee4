"""A chart of every row's ratio to its peer."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rl_bench._harness.run_rows import missed
from rl_core import UsageError, import_extra


def draw(results: Sequence[Mapping[str, Any]], path: Path) -> None:
    matplotlib = import_extra("matplotlib", "matplotlib")
    from matplotlib.figure import Figure

    groups: dict[str, list[Mapping[str, Any]]] = {}
    for result in (x for x in results if "ratio" in x):
        group = result["name"].partition("/")[0] + ", compiled" * (", compiled" in result["name"])
        groups.setdefault(f"{group} vs {result['peer'].split(',')[0]}", []).append(result)
    if not groups:
        raise UsageError("no row has a ratio to a peer, so there is nothing to chart")
    style = {"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "", "text.parse_math": False}
    with matplotlib.rc_context(style):
        figure = Figure((8.6, 1.1 + 0.27 * len(groups)), layout="constrained")
        axes = figure.subplots()
        points = [(y, row) for y, rows in enumerate(groups.values()) for row in rows]
        aims = {(row["target"], y) for y, row in points if row.get("target")}
        marks = [
            ("a row", "o", "#0072b2", [(x["ratio"], y) for y, x in points if not missed(x)]),
            ("under its target", "X", "#d55e00", [(x["ratio"], y) for y, x in points if missed(x)]),
            ("a target", "|", "black", sorted(aims)),
        ]
        for label, marker, colour, places in (mark for mark in marks if mark[3]):
            size, alpha = (130, 1) if marker == "|" else (30, 0.7)
            xs, ys = zip(*places, strict=True)
            axes.scatter(xs, ys, size, colour, marker=marker, alpha=alpha, label=label)
        axes.axvline(1, color="#888888", linewidth=0.8, zorder=0)
        axes.set(xscale="log", xlabel="times as fast as the peer", ylim=(len(groups) - 0.4, -0.6))
        axes.set_yticks(range(len(groups)), list(groups))
        axes.xaxis.set_major_locator(matplotlib.ticker.LogLocator(subs=(1, 2, 5), numticks=99))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#e5e5e5", linewidth=0.6)
        axes.set_axisbelow(True)
        figure.legend(loc="outside upper right", ncols=3, frameon=False)
        plain = dict.fromkeys(["Date", "Creator"]) if path.suffix == ".svg" else None
        try:
            figure.savefig(path, dpi=150, metadata=plain)
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot write {path}: {error}") from error
