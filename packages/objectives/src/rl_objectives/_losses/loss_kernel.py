"""A policy loss's values, metrics and gradients in one compiled loop. Imported on first use.

This is `terms` over again for CPUs, where starting its sixty small operations takes longer than
the networks do. The tests hold the two equal.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rl_objectives._numba import compiled


@compiled
def _moments(
    x: NDArray[np.float32],
    y: NDArray[np.float32] | None,
    mask: NDArray[np.bool_] | None,
    count: int,
) -> tuple[float, float]:
    """The mean and the summed squared deviation of x - y (or x) over the real steps."""
    mean = squares = 0.0
    for second_pass in range(2):
        for i in range(x.size):
            if mask is None or mask[i]:
                value = np.float64(x[i]) if y is None else np.float64(x[i]) - y[i]
                if second_pass:
                    squares += (value - mean) ** 2
                else:
                    mean += value / count
    return mean, squares


@compiled
def _distance(error: float, kind: int) -> tuple[float, float]:
    """The l1 (0), l2 (1) or smooth l1 (2) loss, and its slope."""
    if kind == 1:
        return error * error, 2 * error
    if kind == 2 and abs(error) < 1:
        return error * error / 2, error
    return abs(error) - (0.5 if kind == 2 else 0.0), np.sign(error)


@compiled
def policy_loss(
    log_prob: NDArray[np.float32],
    old_log_prob: NDArray[np.float32] | None,
    advantage: NDArray[np.float32],
    value: Any,
    old_value: Any,
    target: Any,
    entropy: NDArray[np.float32] | None,
    mask: NDArray[np.bool_] | None,
    normalize: bool,
    low: float,
    high: float,
    kind: int,
    clip_value: float,
    critic_coeff: float,
    entropy_coeff: float,
    out: NDArray[np.float32],
    slopes: NDArray[np.float32],
) -> int:
    """Fill `out` in the order of `fused_loss.ENTRIES`, and return the count of real steps.

    Inputs are flat, and None where they do not apply. The three rows of `slopes`, which start as
    zeros, get the derivatives of the three losses by `log_prob`, `value` and `entropy`.
    """
    count = log_prob.size if mask is None else mask.sum()
    share = 1 / max(count, 1)
    shift, scale = 0.0, 1.0
    if normalize and count > 1:
        shift, squares = _moments(advantage, None, mask, count)
        scale = 1 / max(math.sqrt(squares / (count - 1)), 1e-6)
    objective = critic = bonus = clipped = value_clipped = drift = excess = excess_squares = 0.0
    for i in range(log_prob.size):
        if mask is not None and not mask[i]:
            continue
        gain = (advantage[i] - shift) * scale
        if old_log_prob is None:
            objective -= gain * log_prob[i]
            slopes[0, i] = -gain * share
        else:
            log_ratio = np.float64(log_prob[i] - old_log_prob[i])
            ratio = math.exp(log_ratio)
            bound = high if log_ratio > high else low if log_ratio < low else log_ratio
            outside = bound != log_ratio
            if outside and (log_ratio - bound) * gain >= 0:
                objective -= gain * math.exp(bound)
            else:
                objective -= gain * ratio
                slopes[0, i] = -gain * ratio * share
            clipped += outside
            drift += log_ratio
            excess += min(ratio, math.exp(30.0)) - 1
            excess_squares += (min(ratio, math.exp(30.0)) - 1) ** 2
        if value is not None:
            loss, slope = _distance(np.float64(value[i] - target[i]), kind)
            if old_value is not None:
                change = np.float64(value[i] - old_value[i])
                if not abs(change) <= clip_value:  # true of a NaN too
                    value_clipped += 1
                    limited = old_value[i] + math.copysign(clip_value, change)
                    other, _ = _distance(limited - target[i], kind)
                    if not other <= loss:
                        loss, slope = other, 0.0
            critic += loss
            slopes[1, i] = slope * critic_coeff * share
        if entropy is not None:
            bonus += entropy[i]
            slopes[2, i] = -entropy_coeff * share
    explained = 1.0
    if value is not None:
        residual, total = _moments(target, value, mask, count), _moments(target, None, mask, count)
        explained -= residual[1] * share / (total[1] * share + 1.2e-7)
    first, second = (count + excess) * share, (count + 2 * excess + excess_squares) * share
    means = (
        objective,
        critic * critic_coeff,
        bonus * -entropy_coeff,
        bonus,
        clipped,
        value_clipped,
        -drift,
        excess - drift,
    )
    for index, total_of_steps in enumerate(means):
        out[index] = total_of_steps * share
    out[8], out[9] = first * first / max(second, 1e-30), explained
    return count
