"""Runs `loss_kernel` as one autograd node."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_objectives._torch import runs_eagerly

ENTRIES = (
    *("loss_objective", "loss_critic", "loss_entropy", "entropy", "clip_fraction"),
    *("value_clip_fraction", "kl_approx", "kl", "ESS", "explained_variance"),
)
_Plain = Callable[[], dict[str, Tensor]]


def can_fuse(numbers: list[Tensor | None]) -> bool:
    """Whether these are ordinary float32 CPU tensors, outside any tracing or transform."""
    return runs_eagerly() and all(
        x is None or (type(x) is Tensor and x.dtype is torch.float32 and x.is_cpu) for x in numbers
    )


def fused_loss(
    numbers: list[Tensor | None], mask: Tensor | None, settings: tuple[Any, ...], plain: _Plain
) -> dict[str, Tensor]:
    """All of `ENTRIES`, and `count`. `plain` computes the same, for a second derivative."""
    arrays = [x if x is None else x.numpy(force=True).ravel() for x in (*numbers, mask)]
    out = np.empty(len(ENTRIES), np.float32)
    slopes = np.zeros((3, len(arrays[0])), np.float32)  # type: ignore[arg-type]
    count = _kernel()(*arrays, *settings, out, slopes)
    log_prob, value, entropy = numbers[0], numbers[3], numbers[6] if settings[-1] else None
    values = [torch.from_numpy(out[index, ...]) for index in range(len(out))]
    values[:3] = _Node.apply((values[:3], slopes, plain), log_prob, value, entropy)
    return dict(zip(ENTRIES, values, strict=True), count=torch.from_numpy(np.array(count)))


@functools.cache
def _kernel() -> Callable[..., int]:
    from rl_objectives._losses.loss_kernel import policy_loss

    return policy_loss


class _Node(torch.autograd.Function):
    """Three losses that are already computed, each of which depends on one of three inputs."""

    @staticmethod
    def forward(ctx: Any, computed: Any, *inputs: Tensor | None) -> tuple[Tensor, ...]:
        losses, ctx.slopes, ctx.plain = computed
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        return tuple(losses)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        plain = ctx.plain() if torch.is_grad_enabled() else None
        out: list[Tensor | None] = [None] * 4
        for index, (x, grad) in enumerate(zip(ctx.saved_tensors, grads, strict=True)):
            if grad is None or not ctx.needs_input_grad[index + 1]:
                continue
            if plain:
                loss = plain[ENTRIES[index]]
                (out[index + 1],) = torch.autograd.grad(loss, x, grad, create_graph=True)
            else:
                out[index + 1] = torch.from_numpy(
                    np.asarray(ctx.slopes[index].reshape(x.shape) * grad.item())
                )
        return tuple(out)
