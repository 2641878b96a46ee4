"""Randomised ensembled double Q-learning."""

from typing import Any

import torch
from torch import Tensor, nn

from rl_core import Module, UsageError, checked, optional
from rl_offpolicy._losses.base import Period, Positive, recipe_defaults
from rl_offpolicy._losses.sac import Fit, SACLoss
from rl_offpolicy._transitions import Transitions


class REDQLoss(SACLoss):
    """Randomised ensembled double Q-learning (Chen et al. 2021, arXiv:2101.05982).

    It is SAC in which the target takes the least of a random few critics, and the actor climbs the
    mean of all. `loss_qvalue` is their mean too.

    Args:
        actor_network: A policy whose distribution has `rsample`.
        qvalue_network: A module's ensemble, or a list of modules that write `state_action_value`.
        sub_sample_len: How many critics make a target.
        min_alpha: The temperature's lower limit.
        max_alpha: Its upper limit.
    """

    recipe_defaults = recipe_defaults("stochastic-actor-critic", num_qvalue_nets=10)
    tuned_defaults = staticmethod(optional.Loss.tuned_defaults)  # none, in place of SAC's

    @checked
    def __init__(
        self,
        actor_network: Module,
        qvalue_network: nn.Module | list[Module],
        *,
        sub_sample_len: Period = 2,
        min_alpha: Positive | None = 0.1,
        max_alpha: Positive | None = 10.0,
        **options: Any,
    ) -> None:
        super().__init__(
            actor_network, qvalue_network, min_alpha=min_alpha, max_alpha=max_alpha, **options
        )
        if sub_sample_len > (size := self.qvalue_network.size):
            raise UsageError(f"sub_sample_len = {sub_sample_len}, but there are {size} critics")
        self.sub_sample_len = sub_sample_len

    def _subset(self) -> Tensor:
        order = torch.randperm(self.qvalue_network.size, device=self.log_alpha.device)
        return order[: self.sub_sample_len]

    def _pool(self, values: Tensor) -> Tensor:
        return values.mean(0)

    def _temperature_parts(self, log_prob: Tensor, next_log_prob: Tensor) -> tuple[Tensor, Tensor]:
        return self.log_alpha.exp(), (log_prob + next_log_prob) / 2  # as TorchRL has it

    def _fit_critics(self, steps: Transitions, next_action: Tensor, penalty: Tensor) -> Fit:
        fit = super()._fit_critics(steps, next_action, penalty)
        fit.terms["loss_qvalue"] = fit.terms["loss_qvalue"] / self.qvalue_network.size
        return fit
