"""Runs one of `score_kernels` as one autograd node, in place of dozens of small operations."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from rl_core.nn import IndependentNormal, MaskedCategorical, TanhNormal
from rl_objectives._losses.fused_loss import can_fuse

Scores = tuple[Tensor, Tensor | None]
_MOST_NUMBERS = 8192  # past this, torch's vectorised operations are faster
_TORCHRL = ("torchrl.modules.distributions.continuous", "TanhNormal")
_kernels = functools.cache(lambda: importlib.import_module("rl_objectives._losses.score_kernels"))


def fused_scores(dist: Any, action: Any, entropy: bool, plain: Callable[[], Scores]) -> Scores:
    """The log-probability and, if wanted, the entropy; by `plain` unless a kernel knows `dist`."""
    kind, found = type(dist), None
    if kind is MaskedCategorical:
        found = _categorical(dist, action)
    elif kind is IndependentNormal:
        found = _normal(dist, action, entropy)
    elif kind is TanhNormal:
        found = _normal(
            dist.normal, action, entropy, dist.low, dist.high, dist.pre_tanh, 1 - 2**-23
        )
    elif (kind.__module__, kind.__name__) == _TORCHRL and hasattr(dist, "root_dist"):
        edge = float(np.float32(1 - 1e-6))
        found = _normal(dist.root_dist, action, entropy, dist.low, dist.high, None, edge, dist)
    if found is None:
        return plain()
    parameters, out, slopes, again = found
    out = out.astype(np.float32).reshape(2, *dist.batch_shape)
    scores = _Node.apply((out, slopes, again), *parameters)
    return scores[0], scores[1] if entropy else None


def _categorical(dist: MaskedCategorical, action: Any) -> Any:
    scores = dist.scores
    if not (_small(scores, []) and type(action) is Tensor and action.dtype is torch.int64):
        return None

    def again(scores: Tensor) -> Scores:
        fresh = MaskedCategorical(scores)
        return fresh.log_prob(action), fresh.entropy()

    out, slopes = _outputs(dist, scores, 1)
    fits = action.shape == scores.shape[:-1] and action.is_cpu
    if fits and _kernels().categorical(_flat(scores), _flat(action), out, slopes):
        return [scores], out, slopes, again
    return None


def _normal(
    normal: Any,
    action: Any,
    entropy: bool,
    low: Any = None,
    high: Any = None,
    pre_tanh: Any = None,
    edge: float = 0.0,
    theirs: Any = None,
) -> Any:
    """`theirs` is TorchRL's distribution, whose event axes and estimate of the entropy hold."""
    loc, scale, shape = normal.loc, normal.scale, normal.loc.shape
    constants = [x for x in (action, pre_tanh) if x is not None]
    bounds = [x for x in (low, high) if isinstance(x, Tensor)]
    if not (
        _small(loc, [scale, *constants, *bounds])
        and all(x.shape == shape and not x.requires_grad for x in constants)
        and all(x.shape == shape[len(shape) - x.ndim :] and not x.requires_grad for x in bounds)
    ):
        return None
    noise = torch.randn(shape) if entropy and low is not None else None
    arrays = [
        x if x is None else _flat(x) for x in (loc, scale, action, noise, low, high, pre_tanh)
    ]
    out, slopes = _outputs(theirs or normal, loc, 2)
    _kernels().normal(*arrays, edge, theirs is not None, out, slopes)

    def again(loc: Tensor, scale: Tensor) -> Scores:
        drawn = (loc + torch.from_numpy(slopes[0, 0]).view(shape) * scale * scale).detach()
        spread = scale.log()
        if noise is not None:
            x = loc + scale * noise
            spread = spread + 2 * (x - softplus(2 * x))
        return -((drawn - loc) / scale).square() / 2 - scale.log(), spread

    return [loc, scale], out, slopes, again


def _small(parameter: Tensor, others: list[Any]) -> bool:
    return can_fuse([parameter, *others]) and 0 < parameter.numel() <= _MOST_NUMBERS


def _outputs(dist: Any, parameter: Tensor, count: int) -> tuple[Any, Any]:
    slopes = np.empty((2, count, parameter.numel()), np.float32)
    return np.zeros((2, dist.batch_shape.numel())), slopes


def _flat(x: Tensor | float) -> Any:
    return x.numpy(force=True).ravel() if isinstance(x, Tensor) else np.array([x], np.float32)


class _Node(torch.autograd.Function):
    """Two scores that are already computed, with their slopes by each parameter.

    For a second derivative, `again` gives each score's terms, but for constants, from torch.
    """

    @staticmethod
    def forward(ctx: Any, computed: Any, *parameters: Tensor) -> tuple[Tensor, Tensor]:
        out, ctx.slopes, ctx.again = computed
        ctx.save_for_backward(*parameters)
        ctx.set_materialize_grads(False)
        return torch.from_numpy(out[0, ...]), torch.from_numpy(out[1, ...])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs, wanted = ctx.saved_tensors, ctx.needs_input_grad[1:]
        given = {index: grad for index, grad in enumerate(grads) if grad is not None}
        if not given:
            return (None,) * (1 + len(inputs))
        if torch.is_grad_enabled():  # a second derivative
            own = [
                x.view_as(x) if on else x.detach().requires_grad_()
                for x, on in zip(inputs, wanted, strict=True)
            ]
            terms = ctx.again(*own)
            weighted = [terms[i].reshape(x.numel(), -1).sum(1) for i, x in given.items()]
            weights = [x.flatten() for x in given.values()]
            found = torch.autograd.grad(
                weighted, own, weights, create_graph=True, allow_unused=True
            )
            return None, *found
        total: Any = 0
        for index, grad in given.items():
            slopes = ctx.slopes[index].reshape(len(inputs), grad.numel(), -1)
            total = total + slopes * grad.numpy().reshape(-1, 1)
        return None, *(torch.from_numpy(x.reshape(inputs[0].shape)) for x in total)
