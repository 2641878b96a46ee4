"""The losses' arithmetic, as functions of tensors. Per-step inputs share one shape."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

_DISTANCES: dict[str, Callable[..., Tensor]] = {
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

    `advantage` and `mask` are `[..., 1]`. A lone step has no deviation and is left as it is.
    """
    ndim = advantage.ndim
    if any(not -ndim <= dim < ndim for dim in exclude_dims):
        raise ValueError(
            f"normalize_advantage_exclude_dims is {list(exclude_dims)}, but the advantage has "
            f"shape {list(advantage.shape)}"
        )
    dims = [dim for dim in range(ndim) if dim not in exclude_dims and dim - ndim not in exclude_dims]
    if math.prod([advantage.shape[dim] for dim in dims]) < 2:
        return advantage
    centred = advantage - mean_over(advantage, mask, dims)
    if mask is None:
        return centred / advantage.std(dims, keepdim=True).clamp(min=1e-6)
    centred, count = centred.where(mask, 0), mask.sum(dims, keepdim=True)
    variance = (centred * centred).sum(dims, keepdim=True) / (count - 1).clamp(min=1)
    return (centred / variance.clamp(min=1e-12).sqrt()).where(count > 1, advantage)


def clipped_surrogate(
    log_ratio: Tensor, advantage: Tensor, below: float, above: float
) -> tuple[Tensor, Tensor]:
    """PPO's loss (Schulman et al. 2017, arXiv:1707.06347), and which ratios are out of range.

    -min(ratio A, clip(ratio, 1 - below, 1 + above) A)

    The minimum is taken before the exponential, so a ratio that overflows and is clipped gives
    a zero gradient rather than NaN.
    """
    low, high = math.log1p(-below) if below < 1 else -math.inf, math.log1p(above)
    fixed = log_ratio.detach()
    clipped = fixed.clamp(low, high)
    outside = clipped != fixed
    binds = outside & ((fixed - clipped) * advantage >= 0)
    return clipped.where(binds, log_ratio).exp() * -advantage, outside


def value_loss(value: Tensor, target: Tensor, kind: str) -> Tensor:
    return _DISTANCES[kind](value, target.to(value.dtype), reduction="none")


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
    bounded = log_ratio.clamp(-30, 30)  # so that the square cannot overflow
    ratio = bounded.exp()
    columns = torch.stack([-log_ratio, kl_estimate(bounded), ratio, ratio * ratio]).reshape(4, -1)
    kl_approx, kl, first, second = mean_over(
        columns, None if mask is None else mask.reshape(1, -1), 1
    ).view(4)
    return {"kl_approx": kl_approx, "kl": kl, "ESS": first * first / second.clamp(min=1e-30)}


def explained_variance(value: Tensor, target: Tensor, mask: Tensor | None) -> Tensor:
    """1 - Var(target - value) / Var(target)."""
    columns = torch.stack([target - value.detach(), target]).reshape(2, -1)
    mask = None if mask is None else mask.reshape(1, -1)
    centred = columns - mean_over(columns, mask, 1)
    residual, total = mean_over(centred * centred, mask, 1).view(2)
    return 1 - residual / (total + torch.finfo(total.dtype).eps)
