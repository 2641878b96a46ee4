"""Curves over seeds. No text of the user's goes into a chart, but for the legend of a PDF."""

from __future__ import annotations

import io
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from rl_core import import_extra, printable
from rl_train._report.comparison import Lines
from rl_train._report.runs import Curve, thinned
from rl_train._report.statistics import Array, interval

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
Look = tuple[str, str]
LOOKS = [(colour, line) for line in ("solid", "dashed") for colour in _COLOURS]
SEEDS_FOR_A_BAND = 5  # with fewer, the interval is far wider than anything that was seen
_POINTS = 150
_INCHES = {"wide": (9.6, 3.4), "small": (3.4, 2.1), "paper": (4.8, 3.2)}
_STYLE = {
    "font.size": 9,
    "font.family": "sans-serif",
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "rl-core",
    "pdf.fonttype": 42,  # TrueType, which publishers ask for
}


def band(curves: Sequence[Curve]) -> tuple[Array, Array, Array]:
    """Frames, mean and half-width. At each point, the runs that have got that far count."""
    frames = max(curves, key=lambda curve: curve[-1, 0])[:, 0]
    slack = np.diff(frames).max() if len(frames) > 1 else np.inf
    values = np.array([np.interp(frames, *curve.T[:2]) for curve in curves])
    reached = np.array([frames <= curve[-1, 0] + slack for curve in curves])
    mean, half = np.array([interval(x[y]) for x, y in zip(values.T, reached.T, strict=True)]).T
    return frames, mean, np.where(reached.sum(0) >= SEEDS_FOR_A_BAND, half, np.nan)


def curves(lines: Sequence[tuple[Look, Sequence[Curve]]], metric: str, size: str) -> Figure:
    """Draw a metric over frames. `lines` has each variant's look, and its curve for each seed."""
    from matplotlib.ticker import EngFormatter, MaxNLocator

    (figure, axes), seen, small = _canvas(size), [], size == "small"
    for look, seeds in reversed(lines):  # the best on top
        seeds = [thinned(curve, _POINTS // 2 if small else _POINTS) for curve in seeds]
        _draw(axes, look, seeds)
        seen += [curve[:, 1] for curve in seeds]
    low, high = np.concatenate(seen).min(), np.concatenate(seen).max()
    if metric.endswith("explained_variance") and high > 0:
        low = max(low, -1)
    if high - low > 1e-9 * abs(high):
        axes.set_ylim(low - (high - low) / 20, high + (high - low) / 20)
    axes.set_xlim(left=0)
    axes.set_xlabel("" if small else "frames")
    axes.xaxis.set_major_locator(MaxNLocator(4 if small else 8, steps=[1, 2, 5], integer=True))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return figure


def bands(lines: Lines, looks: Mapping[str, Look]) -> Figure:
    """Draw each algorithm's line within its interval, on axes from 0 to 1."""
    figure, axes = _canvas("paper")
    for label, found in reversed(lines.by_label.items()):
        colour, line = looks[label]
        axes.fill_between(lines.x, found.low, found.high, color=colour, alpha=0.15, lw=0)
        axes.plot(lines.x, found.value, color=colour, ls=line, lw=1.5)
    axes.set(xlabel=lines.x_label, ylabel=lines.y_label, xlim=(0, 1), ylim=(-0.03, 1.03))
    return figure


def svg(figure: Figure) -> str:
    """Render a figure as an element of the page."""
    out = io.StringIO()
    with _style():
        unset = dict.fromkeys(["Date", "Creator", "Format", "Type"])
        figure.savefig(out, format="svg", metadata=unset)
    return re.sub(r"(?s)^.*?<svg", "<svg", out.getvalue(), count=1)


def write_pdf(figure: Figure, legend: Mapping[str, Look], file: Path) -> None:
    from matplotlib.lines import Line2D

    with _style(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the CSV files have the full labels
        samples = [Line2D([], [], color=colour, ls=line) for colour, line in legend.values()]
        labels = [printable(label) for label in legend]
        figure.legend(samples, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        figure.savefig(file, bbox_inches="tight", metadata={"CreationDate": None})


def _style() -> AbstractContextManager[None]:
    return import_extra("matplotlib", "matplotlib").rc_context(_STYLE)


def _canvas(size: str) -> tuple[Figure, Axes]:
    with _style():
        from matplotlib.figure import Figure

        figure = Figure(_INCHES[size], layout="constrained")
        axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e5e5e5", linewidth=0.6)
    return figure, axes


def _draw(axes: Axes, look: Look, curves: Sequence[Curve]) -> None:
    (colour, line), (frames, mean, half) = look, band(curves)
    marker = "o" if len(frames) < 15 else ""
    if len(curves) >= SEEDS_FOR_A_BAND:
        axes.fill_between(frames, mean - half, mean + half, color=colour, alpha=0.15, lw=0)
    elif len(curves) > 1:
        for curve in curves:
            axes.plot(*curve.T[:2], color=colour, ls=line, lw=0.7, alpha=0.4, marker=marker, ms=2)
    axes.plot(frames, mean, color=colour, ls=line, lw=1.5, marker=marker, ms=3)
