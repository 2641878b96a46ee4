"""Curves over seeds, drawn as SVG. No text of the user's goes into a chart."""

import io
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from rl_core import import_extra
from rl_train._report.runs import Curve, thinned
from rl_train._report.statistics import interval

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
Look = tuple[str, str]
LOOKS = [(colour, line) for line in ("solid", "dashed") for colour in _COLOURS]
SEEDS_FOR_A_BAND = 5  # with fewer, the interval is far wider than anything that was seen
_POINTS = 150


def band(curves: Sequence[Curve]) -> tuple[Any, Any, Any]:
    """Frames, mean and half-width. At each point, the runs that have got that far count."""
    frames = max(curves, key=lambda curve: curve[-1, 0])[:, 0]
    slack = np.diff(frames).max() if len(frames) > 1 else np.inf
    values = np.array([np.interp(frames, *curve.T[:2]) for curve in curves])
    reached = np.array([frames <= curve[-1, 0] + slack for curve in curves])
    mean, half = np.array([interval(x[y]) for x, y in zip(values.T, reached.T, strict=True)]).T
    return frames, mean, np.where(reached.sum(0) >= SEEDS_FOR_A_BAND, half, np.nan)


def chart(lines: Sequence[tuple[Look, Sequence[Curve]]], metric: str, *, wide: bool) -> str:
    """`lines` has each variant's look, and its curve for each seed."""
    matplotlib = import_extra("matplotlib", "matplotlib")
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, MaxNLocator

    style = {"svg.fonttype": "none", "font.size": 9, "font.family": "sans-serif"}
    with matplotlib.rc_context(style | {"svg.hashsalt": metric}):
        figure = Figure((9.6, 3.4) if wide else (3.4, 2.1), layout="constrained")
        axes = figure.subplots()
        seen = []
        for look, curves in reversed(lines):  # the best on top
            curves = [thinned(curve, _POINTS if wide else _POINTS // 2) for curve in curves]
            _draw(axes, look, curves)
            seen += [curve[:, 1] for curve in curves]
        low, high = np.concatenate(seen).min(), np.concatenate(seen).max()
        if metric.endswith("explained_variance") and high > 0:
            low = max(low, -1)
        if high - low > 1e-9 * abs(high):
            axes.set_ylim(low - (high - low) / 20, high + (high - low) / 20)
        axes.set_xlim(left=0)
        axes.set_xlabel("frames" if wide else "")
        axes.xaxis.set_major_locator(MaxNLocator(8 if wide else 4, steps=[1, 2, 5], integer=True))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#e5e5e5", linewidth=0.6)
        out = io.StringIO()
        figure.savefig(
            out, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"])
        )
    return re.sub(r"(?s)^.*?<svg", "<svg", out.getvalue(), count=1)


def _draw(axes: Any, look: Look, curves: Sequence[Curve]) -> None:
    (colour, line), (frames, mean, half) = look, band(curves)
    marker = "o" if len(frames) < 15 else ""
    if len(curves) >= SEEDS_FOR_A_BAND:
        axes.fill_between(frames, mean - half, mean + half, color=colour, alpha=0.15, lw=0)
    elif len(curves) > 1:
        for curve in curves:
            axes.plot(*curve.T[:2], color=colour, ls=line, lw=0.7, alpha=0.4, marker=marker, ms=2)
    axes.plot(frames, mean, color=colour, ls=line, lw=1.5, marker=marker, ms=3)
