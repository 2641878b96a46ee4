"""A chart of every row's ratio to its peer."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rl_bench._results import tables
from rl_core import UsageError, import_extra

_MOST_LINES = 30


def _lines(results: Sequence[Mapping[str, Any]]) -> dict[str, list[float]]:
    """The ratios on each line of the chart: a row's or, if they would not fit, a group's."""
    rows = [x for x in results if "ratio" in x]
    lines: dict[str, list[float]] = {}
    for row in rows:
        name, peer = row["name"], row["peer"].split(",")[0]
        if len(rows) > _MOST_LINES:
            name = name.partition("/")[0] + ", compiled" * (", compiled" in name)
        lines.setdefault(f"{name.removesuffix(f', {peer}')} vs {peer}", []).append(row["ratio"])
    return lines


def draw(results: Sequence[Mapping[str, Any]], path: Path) -> None:
    matplotlib = import_extra("matplotlib", "matplotlib")
    from matplotlib.figure import Figure

    lines = _lines(results)
    if not lines:
        raise UsageError("no row has a ratio to a peer, so there is nothing to chart")
    style = {"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "", "text.parse_math": False}
    with matplotlib.rc_context(style):
        figure = Figure((8.6, 1.1 + 0.27 * len(lines)), layout="constrained")
        axes = figure.subplots()
        points = [(x, y) for y, ratios in enumerate(lines.values()) for x in ratios]
        for label, marker, colour, places in (
            ("rl-core is faster", "o", "#0072b2", [x for x in points if x[0] >= 1]),
            ("the peer is faster", "X", "#d55e00", [x for x in points if x[0] < 1]),
        ):
            if places:
                xs, ys = zip(*places, strict=True)
                axes.scatter(xs, ys, 30, colour, marker=marker, alpha=0.7, label=label)
        if len(points) == len(lines):
            for x, y in points:
                text = f"{tables.figure(float(f'{x:.2g}'))}x"
                axes.annotate(text, (x, y), (6, 0), textcoords="offset points", va="center")
        axes.axvline(1, color="#888888", linewidth=0.8, zorder=0)
        axes.set(xscale="log", xlabel="times as fast as the peer", ylim=(len(lines) - 0.4, -0.6))
        axes.set_yticks(range(len(lines)), list(lines))
        axes.xaxis.set_major_locator(matplotlib.ticker.LogLocator(subs=(1, 2, 5), numticks=99))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#e5e5e5", linewidth=0.6)
        axes.set_axisbelow(True)
        figure.legend(loc="outside upper right", ncols=2, frameon=False)
        plain = dict.fromkeys(["Date", "Creator"]) if path.suffix == ".svg" else None
        try:
            figure.savefig(path, dpi=150, metadata=plain)
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot write {path}: {error}") from error
