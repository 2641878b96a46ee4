"""The load-balancing loss of a mixture of experts (Fedus et al. 2021, arXiv:2101.03961)."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from rl_core import UsageError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def coefficient(config: PreTrainedConfig, given: float | None) -> float:
    """The loss's weight: as given, or else the model's own. It is 0 if there are no routers."""
    experts = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None)
    reports = hasattr(config, "output_router_logits") and hasattr(config, "num_experts_per_tok")
    if reports and experts not in (None, 0, 1):
        return getattr(config, "router_aux_loss_coef", 0.0) if given is None else given
    if given:
        raise UsageError("router_aux_loss_coef needs a mixture of experts that reports its routes")
    return 0.0


@contextlib.contextmanager
def recording_routes(body: nn.Module, config: PreTrainedConfig) -> Iterator[list[Tensor]]:
    """Each pass adds its `[tokens, 2 * experts]` routes to the list.

    A token's route is each expert's probability, and then whether each was chosen. Both are means
    over the layers.
    """
    routes = []

    def ask(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        return args, {**kwargs, "output_router_logits": True}

    def record(_: nn.Module, __: object, output: Any) -> None:
        probs = torch.stack(output.router_logits).float().softmax(-1).flatten(1, -2)
        best = probs.topk(config.num_experts_per_tok).indices
        routes.append(torch.cat([probs, torch.zeros_like(probs).scatter_(2, best, 1)], 2).mean(0))
        output.router_logits = None  # the model's own loss could not read a tree's mask

    with body.register_forward_pre_hook(ask, with_kwargs=True), body.register_forward_hook(record):
        yield routes


def balancing_loss(routes: Tensor, counts: Tensor) -> Tensor:
    """The number of experts, times the sum over them of (mean probability * share of tokens).

    Args:
        routes: As `recording_routes` gives them.
        counts: In how many sequences each token stands, `[tokens]`.
    """
    probs, shares = (routes * (counts / counts.sum()).unsqueeze(1)).sum(0).chunk(2)
    return len(probs) * (probs * shares.detach()).sum()
