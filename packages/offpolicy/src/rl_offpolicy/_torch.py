"""Shortcuts on torch's internals, which no other file here uses. Each has a public fallback."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad


def lerp_all(targets: Sequence[Tensor], sources: Sequence[Tensor], share: float) -> None:
    """Move each target `share` of the way to its source."""
    if targets and hasattr(torch, "_foreach_lerp_"):
        torch._foreach_lerp_(list(targets), list(sources), share)
        return
    for target, source in zip(targets, sources, strict=True):
        target.lerp_(source, share)


def own_parameters(module: nn.Module) -> list[Tensor]:
    """`parameters(recurse=False)`, without its generators."""
    known = vars(module).get("_parameters")
    return list(known.values() if known else module.parameters(recurse=False))


def runs_eagerly() -> bool:
    """Whether no compiler, tracer or functional transform is watching; false if we cannot tell."""
    if torch.compiler.is_compiling():
        return False
    try:
        transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
        return not (transformed or torch._C._get_tracing_state())
    except AttributeError:
        return False
