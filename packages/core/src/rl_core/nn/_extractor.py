"""A user's own feature extractor: making it, and finding the size of its output."""

from collections.abc import Callable

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rl_core._errors import UsageError
from rl_core._modes import eval_mode
from rl_core._plugins.options import Options
from rl_core._plugins.registry import load
from rl_core._specs import Spec

Encoder = nn.Module | Callable[..., nn.Module] | str
"""The type of a module's `encoder`: a network, a function that makes one, or its name."""


def make_extractor(encoder: Encoder, spec: Spec) -> nn.Module:
    """The module itself, or what the class, the function or the name makes."""
    made = load("encoder", encoder) if isinstance(encoder, str) else encoder
    if callable(made) and not isinstance(made, nn.Module):
        options = Options(made)
        if missing := [name for name, x in options.items() if x.required and name != "spec"]:
            raise UsageError(
                f"the encoder needs {', '.join(missing)}. Give options beside its name, as in "
                'encoder = { name = "nets.py:Net", width = 32 }; a parameter `spec` is filled '
                "with the spec of one observation."
            )
        made = made(spec=spec) if "spec" in options else made()
    if not isinstance(made, nn.Module):
        raise UsageError(f"the encoder must be an nn.Module or make one, not {made!r}")
    return made


@torch.no_grad()
def output_size(extractor: nn.Module, example: Tensor | TensorDict) -> int:
    """The features in each row. The trial call sizes lazy layers, and moves no batch norm."""
    weight = next(extractor.parameters(), None)
    try:
        with eval_mode(extractor):
            out = extractor(example if weight is None else example.to(weight.device))
    except Exception as error:  # a network refuses a wrong input in every way
        given = (
            list(example.shape) if isinstance(example, Tensor) else f"entries {[*example.keys()]}"
        )
        raise UsageError(
            f"the encoder fails on a batch of observations, {given}: "
            f"{type(error).__name__}: {error}"
        ) from error
    if not isinstance(out, Tensor) or out.ndim < 2 or len(out) != len(example):
        found = list(out.shape) if isinstance(out, Tensor) else f"a {type(out).__name__}"
        raise UsageError(f"the encoder must return [batch, features]; for 2 rows it gave {found}")
    return out[0].numel()
