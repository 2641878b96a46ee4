"""The losses' arithmetic, as functions of tensors. Per-step inputs share one shape."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from rl_core import UsageError

DISTANCES: dict[str, Callable[..., Tensor]] = {
    "l1": functional.l1_loss,
    "l2": functional.mse_loss,
    "smooth_l1": functional.smooth_l1_loss,
}


def mean(x: Tensor, mask: Tensor | None) -> Tensor:
    """The mean over the real steps, or 0 if there are none."""
    if mask is None:
        return x.mean()
    return x.where(mask, 0).sum() / mask.sum().clamp(min=1)


def mean_over(x: Tensor, mask: Tensor | None, dims: int | list[int]) -> Tensor:
    """The same along `dims`, which are kept."""
    if mask is None:
        return x.mean(dims, keepdim=True)
    return x.where(mask, 0).sum(dims, keepdim=True) / mask.sum(dims, keepdim=True).clamp(min=1)


def standardize(advantage: Tensor, mask: Tensor | None, exclude_dims: Sequence[int]) -> Tensor:
    """Zero mean and unit deviation over the real steps, apart for each index of `exclude_dims`.

    `exclude_dims` count the stored advantage's trailing axis of size 1, which is gone here. A
    lone step has no deviation and is left as it is.
    """
    ndim = advantage.ndim + 1
    dims = [d for d in range(ndim - 1) if d not in exclude_dims and d - ndim not in exclude_dims]
    if exclude_dims and (not dims or any(not -ndim <= dim < ndim for dim in exclude_dims)):
        raise UsageError(
            f"normalize_advantage_exclude_dims is {list(exclude_dims)}, but must name some, and "
            f"not all, of the axes of an advantage of shape {[*advantage.shape, 1]}"
        )
    if math.prod([advantage.shape[dim] for dim in dims]) < 2:
        return advantage
    if mask is None:
        deviation, centre = torch.std_mean(advantage, dims, keepdim=True)
        return (advantage - centre) / deviation.clamp(min=1e-6)
    centred = (advantage - mean_over(advantage, mask, dims)).where(mask, 0)
    count = mask.sum(dims, keepdim=True)
    variance = (centred * centred).sum(dims, keepdim=True) / (count - 1).clamp(min=1)
    return (centred / variance.clamp(min=1e-12).sqrt()).where(count > 1, advantage)


def clipped_surrogate(
    log_ratio: Tensor, advantage: Tensor, low: float, high: float
) -> tuple[Tensor, Tensor]:
    """PPO's loss (Schulman et al. 2017, arXiv:1707.06347), and which ratios are out of range.

    -min(ratio A, clip(ratio, exp(low), exp(high)) A)

    The minimum is taken before the exponential, so a ratio that overflows and is clipped gives
    a zero gradient rather than NaN.
    """
    clipped = log_ratio.detach().clamp(low, high)
    outside = clipped != log_ratio
    binds = outside & ((log_ratio.detach() - clipped) * advantage >= 0)
    return clipped.where(binds, log_ratio).exp() * -advantage, outside


def value_loss(value: Tensor, target: Tensor, kind: str) -> Tensor:
    return DISTANCES[kind](value, target.to(value.dtype), reduction="none")


def clipped_value_loss(
    value: Tensor, old_value: Tensor, target: Tensor, kind: str, limit: float
) -> tuple[Tensor, Tensor]:
    """The larger of the losses with and without a limit on the change, and which exceed it."""
    change = value - old_value
    limited = old_value + change.clamp(-limit, limit)
    loss = torch.maximum(value_loss(value, target, kind), value_loss(limited, target, kind))
    return loss, change.detach().abs() > limit


def kl_estimate(log_ratio: Tensor) -> Tensor:
    """r - 1 - log r for r = q / p: for samples of p, unbiased for KL(p || q) and never negative."""
    return log_ratio.expm1() - log_ratio


def ratio_metrics(log_ratio: Tensor, mask: Tensor | None) -> dict[str, Tensor]:
    """How far the policy has moved from the one that acted."""
    log_ratio = log_ratio.detach()
    excess = log_ratio.clamp(max=30.0).expm1()  # so that its square cannot overflow
    ratio = excess + 1
    return {
        "kl_approx": -mean(log_ratio, mask),
        "kl": mean(excess - log_ratio, mask),
        "ESS": mean(ratio, mask).square() / mean(ratio * ratio, mask).clamp(min=1e-30),
    }


def explained_variance(value: Tensor, target: Tensor, mask: Tensor | None) -> Tensor:
    """1 - Var(target - value) / Var(target)."""

    def variance(x: Tensor) -> Tensor:
        return mean((x - mean(x, mask)).square(), mask)

    return 1 - variance(target - value.detach()) / (variance(target) + 1.2e-7)
