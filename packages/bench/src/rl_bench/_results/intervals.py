"""95% confidence intervals."""

import itertools
import math
import statistics
from collections.abc import Sequence

from scipy.special import stdtrit


def student(freedom: float) -> float:
    """Student's t at 97.5%."""
    return float(stdtrit(freedom, 0.975)) if freedom >= 1 else math.inf


def interval(values: Sequence[float]) -> tuple[float, float]:
    """The mean, and the half-width of its interval."""
    if len(values) < 2:
        return values[0], math.inf
    error = statistics.stdev(values) / math.sqrt(len(values))
    return statistics.fmean(values), student(len(values) - 1) * error


def scatter(values: Sequence[float]) -> float:
    """A standard deviation that up to half of the values cannot inflate; 0 for under ten.

    It is Qn (Rousseeuw and Croux 1993): a quarter of all pairs lie closer than 0.45 deviations.
    """
    if len(values) < 10:
        return 0.0
    gaps = sorted(abs(a - b) for a, b in itertools.combinations(values[:1000], 2))
    return 2.219 * gaps[math.comb(min(len(values), 1000) // 2, 2) - 1]
