"""Shortcuts on torch's internals, which no other file here uses. Each has a public fallback."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if hasattr(torch, "_foreach_copy_"):
        torch._foreach_copy_(tuple(targets), tuple(sources))
        return
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def norms(tensors: list[Tensor]) -> Sequence[Tensor]:
    if hasattr(torch, "_foreach_norm"):
        return torch._foreach_norm(tensors)
    return [torch.linalg.vector_norm(tensor) for tensor in tensors]


def adamw(
    parameters: list[Tensor],
    grads: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    steps: list[Tensor],
    divisor: float,
    **options: Any,
) -> None:
    """An AdamW step on `grads / divisor`. `steps` count this one already.

    It is the kernel of `torch.optim.AdamW(fused=True)`, whose wrapping costs more than it does.
    """
    options |= {"amsgrad": False, "maximize": False}
    if hasattr(torch, "_fused_adamw_"):
        scale = steps[0].new_full((), divisor)
        torch._fused_adamw_(
            parameters, grads, means, squares, [], steps, grad_scale=scale, **options
        )
        return
    from torch.optim.adamw import adamw as plain

    grads, before = [grad / divisor for grad in grads], [step - 1 for step in steps]
    plain(parameters, grads, means, squares, [], before, foreach=False, **options)
