"""Means, deviations and metrics over the real steps. Per-step inputs share one shape."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from rl_core import UsageError


def mean(x: Tensor, mask: Tensor | None) -> Tensor:
    """The mean over the real steps, or 0 if there are none."""
    if mask is None:
        return x.mean()
    return x.where(mask, 0).sum() / mask.sum().clamp(min=1)


def mean_over(x: Tensor, mask: Tensor | None, dims: int | list[int]) -> Tensor:
    """The mean over the real steps along `dims`, which are kept."""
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
