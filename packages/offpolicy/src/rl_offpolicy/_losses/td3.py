"""Twin delayed DDPG."""

from typing import Any

import torch
from torch import Tensor, nn

from rl_core import Composite, Module, checked
from rl_offpolicy._losses import tuned
from rl_offpolicy._losses.base import NotNegative, Period, recipe_defaults
from rl_offpolicy._losses.ddpg import DeterministicLoss
from rl_offpolicy._modules.critics import as_ensemble
from rl_offpolicy._modules.networks import Range


class TD3Loss(DeterministicLoss):
    """Twin delayed DDPG (Fujimoto et al. 2018, arXiv:1802.09477).

    Args:
        actor_network: Writes `action`.
        qvalue_network: A module's ensemble, or a list of modules that write `state_action_value`.
        action_spec: Gives the action's bounds.
        policy_noise: The deviation of the noise on the next action, as a share of half its range.
        noise_clip: That noise's limit, also as a share of half the range.
        policy_delay: Give `loss_actor` in one step out of this many.
        target_update_interval: How many optimiser steps pass between updates of the targets.
    """

    recipe_defaults = recipe_defaults("deterministic-actor-critic")
    tuned_defaults = staticmethod(tuned.for_td3)

    @checked
    def __init__(
        self,
        actor_network: Module,
        qvalue_network: nn.Module | list[Module],
        *,
        action_spec: Any,
        policy_noise: NotNegative = 0.2,
        noise_clip: NotNegative = 0.5,
        policy_delay: Period = 2,
        target_update_interval: Period = 2,
        **options: Any,
    ) -> None:
        critics = as_ensemble(qvalue_network, options.get("side"))
        options["target_update_interval"] = target_update_interval
        super().__init__(actor_network, critics, True, **options)
        own = getattr(actor_network, "range", None)  # a team's spec also has the other teams
        in_team = isinstance(action_spec, Composite) and "action" not in action_spec
        self.range = own if in_team and isinstance(own, Range) else Range(action_spec)
        self.policy_noise, self.noise_clip = policy_noise, noise_clip
        self.policy_delay = policy_delay

    def _smooth(self, action: Tensor) -> Tensor:
        low, high = self.range.of(action)
        noise = torch.randn_like(action) * self.policy_noise
        noise = noise.clamp(-self.noise_clip, self.noise_clip)
        return torch.addcmul(action, noise, high - low, value=0.5).clamp(low, high)
