"""A distribution's log-probability, entropy and their slopes, in one compiled loop.

Inputs are flat. Each action's log-probability and entropy are added to the two rows of `out`, and
`slopes[a, b]` gets the derivative of row `a` by parameter `b`.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rl_objectives._numba import compiled

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


@compiled
def _log_slope(x: float) -> tuple[float, float]:
    """log(1 - tanh(x)²), and tanh(x)."""
    small = math.exp(-2 * abs(x))
    return 2 * (math.log(2 / (1 + small)) - abs(x)), math.copysign((1 - small) / (1 + small), x)


@compiled
def normal(
    loc: NDArray[np.float32],
    scale: NDArray[np.float32],
    action: Any,
    noise: NDArray[np.float32] | None,
    low: Any,
    high: Any,
    pre_tanh: NDArray[np.float32] | None,
    edge: float,
    sampled: bool,
    out: NDArray[np.float64],
    slopes: NDArray[np.float32],
) -> None:
    """`low` and `high` repeat, and are None without a tanh. With one, the entropy needs `noise`.

    An action is clamped to `edge` before the tanh is inverted. When `sampled`, the noise gives all
    of the entropy, and not only the tanh's part.
    """
    width = loc.size // out.shape[1]
    for i in range(loc.size):
        x: Any = np.float64(action[i])
        log_scale = math.log(scale[i])
        log_prob, entropy = -_HALF_LOG_2PI - log_scale, 0.5 + _HALF_LOG_2PI + log_scale
        by_loc, by_scale = 0.0, 1 / scale[i]
        if low is not None:
            radius = (high[i % high.size] - low[i % low.size]) / np.float32(2)
            unit = (action[i] - (low[i % low.size] + radius)) / radius
            log_slope, squashed = _log_slope(0.0 if pre_tanh is None else pre_tanh[i])
            if pre_tanh is not None and abs(squashed - unit) < 1e-4:
                x = pre_tanh[i]
            else:
                x = np.float32(math.atanh(edge if unit > edge else -edge if unit < -edge else unit))
                log_slope = _log_slope(x)[0]
            log_radius = 0.0 if radius == 1 else math.log(radius)
            log_prob -= log_slope + log_radius
            if noise is not None:
                log_slope, squashed = _log_slope(loc[i] + scale[i] * noise[i])
                entropy += log_slope + log_radius + sampled * (noise[i] ** 2 - 1) / 2
                by_loc = -2 * squashed
                by_scale += by_loc * noise[i]
        z = (x - loc[i]) / scale[i]
        out[0, i // width] += log_prob - z * z / 2
        out[1, i // width] += entropy
        slopes[0, 0, i], slopes[0, 1, i] = z / scale[i], (z * z - 1) / scale[i]
        slopes[1, 0, i], slopes[1, 1, i] = by_loc, by_scale


@compiled
def categorical(
    scores: Any, action: Any, out: NDArray[np.float64], slopes: NDArray[np.float32]
) -> bool:
    """Return whether every action is among the choices."""
    scores = np.maximum(scores, np.float32(-1e9))  # as the distribution does
    choices, width = scores.size // action.size, action.size // out.shape[1]
    for i in range(action.size):
        if not 0 <= action[i] < choices:
            return False
        first, last = i * choices, (i + 1) * choices
        top, total, entropy = np.float64(scores[first]), 0.0, 0.0
        for j in range(first + 1, last):
            top = max(top, scores[j])
        for j in range(first, last):
            weight = math.exp(scores[j] - top)
            slopes[0, 0, j], total = weight, total + weight
            entropy -= weight * (scores[j] - top)
        log_total = math.log(total)
        entropy = entropy / total + log_total
        for j in range(first, last):
            share = slopes[0, 0, j] / total
            slopes[0, 0, j] = (j == first + action[i]) - share
            slopes[1, 0, j] = -share * (scores[j] - top - log_total + entropy)
        out[0, i // width] += scores[first + action[i]] - top - log_total
        out[1, i // width] += entropy
    return True
