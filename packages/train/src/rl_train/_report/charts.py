"""Curves over seeds, drawn as SVG. No text of the user's goes into a chart."""

import io
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from rl_core import import_extra
from rl_train._report.runs import Variant

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
STYLES = ("solid", "dashed", "dotted")
_POINTS = 200


def look(index: int) -> tuple[str, str]:
    return COLOURS[index % len(COLOURS)], STYLES[index // len(COLOURS) % len(STYLES)]


def interval(values: Any) -> tuple[Any, Any]:
    """The mean over the first axis, and the half-width of its 95% confidence interval."""
    values, freedom = np.asarray(values), len(values) - 1
    if not freedom:
        return values[0], np.zeros_like(values[0])
    return values.mean(0), stdtrit(freedom, 0.975) * values.std(0, ddof=1) / np.sqrt(len(values))


def _thinned(curve: NDArray[np.float64]) -> NDArray[np.float64]:
    parts = np.array_split(curve, min(len(curve), _POINTS))
    return np.array([part.mean(0) for part in parts])


def band(curves: list[Any]) -> tuple[Any, Any, Any]:
    """Frames, mean and half-width. At each point, the runs that reach it count."""
    curves = [_thinned(curve) for curve in curves]
    frames = max(curves, key=lambda curve: curve[-1, 0])[:, 0]
    slack = np.diff(frames).max() if len(frames) > 1 else np.inf
    rows = [
        interval([np.interp(x, *curve.T) for curve in curves if x <= curve[-1, 0] + slack])
        for x in frames
    ]
    mean, half = np.array(rows).T
    return frames, mean, half


def chart(variants: list[Variant], metric: str, *, wide: bool) -> str:
    matplotlib = import_extra("matplotlib", "matplotlib")
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    style = {
        "svg.fonttype": "none",
        "font.size": 9,
        "font.family": "sans-serif",
        "svg.hashsalt": metric,
    }
    with matplotlib.rc_context(style):
        figure = Figure((9.6, 3.4) if wide else (4.7, 2.5), layout="constrained")
        axes = figure.subplots()
        seen = []
        for index, variant in enumerate(variants):
            if curves := [run.curves[metric] for run in variant.runs if metric in run.curves]:
                (colour, line), (frames, mean, half) = look(index), band(curves)
                marker = "o" if len(frames) < 15 else ""
                axes.plot(frames, mean, color=colour, ls=line, lw=1.4, marker=marker, ms=3)
                axes.fill_between(frames, mean - half, mean + half, color=colour, alpha=0.15, lw=0)
                seen += [_thinned(curve)[:, 1] for curve in curves]
        # A few seeds give an interval far wider than anything that was seen.
        low, high = np.concatenate(seen).min(), np.concatenate(seen).max()
        if metric.endswith("explained_variance") and high > 0:
            low = max(low, -1)
        if high > low:
            axes.set_ylim(low - (high - low) / 20, high + (high - low) / 20)
        axes.set_xlabel("frames")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#e5e5e5", linewidth=0.6)
        out = io.StringIO()
        figure.savefig(
            out, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"])
        )
    return re.sub(r"(?s)^.*?<svg", "<svg", out.getvalue(), count=1)
