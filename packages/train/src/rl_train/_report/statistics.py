"""Means and intervals over seeds, and over tasks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

RESAMPLES = 5000


def interval(values: Any) -> tuple[Any, Any]:
    """The mean over the first axis, and the half-width of its 95% confidence interval."""
    values, freedom = np.asarray(values), len(values) - 1
    if not freedom:
        return values[0], np.zeros_like(values[0])
    return values.mean(0), stdtrit(freedom, 0.975) * values.std(0, ddof=1) / np.sqrt(len(values))


def mean_and_interval(values: Sequence[float]) -> str:
    if not values:
        return "-"
    mean, half = interval(values)
    return number(mean) + f" ± {number(float(f'{half:.2g}'))}" * (len(values) > 1)


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def interquartile_mean(by_task: Sequence[NDArray[np.float64]]) -> NDArray[np.float64]:
    """The mean of the middle half of all scores. Each task counts equally, whatever its seeds.

    Args:
        by_task: For each task, its scores as `[..., seeds]`.
    """
    scores = np.concatenate(by_task, -1)
    counts = [x.shape[-1] for x in by_task]
    weights = np.repeat([1 / (count * len(counts)) for count in counts], counts)
    order = scores.argsort(-1)
    cut = (len(weights) // 4) / len(weights)  # whole runs, as `scipy.stats.trim_mean` cuts them
    kept = np.diff(weights[order].cumsum(-1).clip(cut, 1 - cut), prepend=cut)
    return (np.take_along_axis(scores, order, -1) * kept).sum(-1) / (1 - 2 * cut)


def bootstrap_interval(by_task: Sequence[NDArray[np.float64]]) -> tuple[float, float]:
    """The 95% percentile interval of that mean, from resampling the seeds within each task.

    This is the stratified bootstrap of Agarwal et al. 2021, "Deep Reinforcement Learning at the
    Edge of the Statistical Precipice".
    """
    random = np.random.default_rng(0)
    means = interquartile_mean([random.choice(x, (RESAMPLES, len(x))) for x in by_task])
    low, high = np.quantile(means, [0.025, 0.975])
    return float(low), float(high)
