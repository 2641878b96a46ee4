"""95% confidence intervals."""

import itertools
import math
import statistics
from collections.abc import Sequence

_T = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)  # Student's, at 97.5%


def student(freedom: float) -> float:
    if freedom < 1:
        return math.inf
    return _T[int(freedom) - 1] if freedom < 11 else 1.96 + 2.37 / freedom + 3.1 / freedom**2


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
