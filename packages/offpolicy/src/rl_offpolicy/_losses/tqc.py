"""SAC on quantiles of the return."""

from typing import Annotated, Any, ClassVar

import torch
from annotated_types import Interval
from torch import Tensor, nn
from torch.nn import functional

from rl_core import Module, UsageError, checked
from rl_offpolicy._losses.base import recipe_defaults
from rl_offpolicy._losses.sac import Fit, SACLoss
from rl_offpolicy._modules.critics import QuantileQEnsemble
from rl_offpolicy._transitions import Transitions


class TQCLoss(SACLoss):
    """Truncated quantile critics (Kuznetsov et al. 2020, arXiv:2005.04269).

    The target pools the quantiles of all target critics and drops the highest, which curbs
    overestimation more finely than a minimum does. The critics minimise the quantile Huber loss,
    and the actor climbs the mean of all quantiles.

    Args:
        actor_network: A policy whose distribution has `rsample`.
        qvalue_network: The ensemble of a module that has `num_quantiles`.
        top_quantiles_to_drop_per_net: More is more cautious, and also overlooks more of the
            rewards that are rare and large.
    """

    recipe_defaults = recipe_defaults("stochastic-actor-critic", num_quantiles=25)
    _critics_kind = QuantileQEnsemble
    _unused_options: ClassVar = {"loss_function": "minimises a quantile Huber loss"}

    @checked
    def __init__(
        self,
        actor_network: Module,
        qvalue_network: nn.Module,
        *,
        top_quantiles_to_drop_per_net: Annotated[int, Interval(ge=0, le=1000)] = 2,
        **options: Any,
    ) -> None:
        super().__init__(actor_network, qvalue_network, **options)
        if top_quantiles_to_drop_per_net >= (count := self.qvalue_network.quantiles):
            raise UsageError(
                f"top_quantiles_to_drop_per_net = {top_quantiles_to_drop_per_net} would leave none "
                f"of num_quantiles = {count}"
            )
        self.top_quantiles_to_drop_per_net = top_quantiles_to_drop_per_net

    def _fit_critics(self, steps: Transitions, next_action: Tensor, penalty: Tensor) -> Fit:
        critics, slow = self.qvalue_network, self.target_qvalue_network
        with torch.no_grad():
            pooled = slow.outputs(slow.encode(steps.next), next_action).transpose(0, 1).flatten(1)
            kept = pooled.shape[1] - self.top_quantiles_to_drop_per_net * slow.size
            target = steps.target(pooled.sort().values[:, :kept].T - penalty).T  # [steps, kept]
        state = critics.encode(steps.now)
        quantiles = critics.outputs(state, steps.action)  # [critics, steps, quantiles]
        count, values = quantiles.shape[-1], critics.mean(quantiles)
        levels = (torch.arange(count, device=values.device) + 0.5) / count
        errors = target[:, :, None] - quantiles[:, :, None]
        huber = functional.huber_loss(errors, torch.zeros_like(errors), reduction="none")
        losses = (huber * levels.where(errors >= 0, 1 - levels)).mean((0, 2, 3))
        terms = self.td_loss(steps, values.detach(), target.mean(1))
        return Fit(terms | {"loss_qvalue": steps.mean(losses)}, state, values)

    def _pool(self, values: Tensor) -> Tensor:
        return values.mean(0)
