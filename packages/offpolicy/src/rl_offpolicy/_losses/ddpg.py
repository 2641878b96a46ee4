"""Losses of deterministic policies: DDPG and TD3."""

from typing import Any

import torch
from torch import Tensor, nn

from rl_core import Module, UsageError, checked
from rl_offpolicy._losses.base import Distance, NotNegative, OffPolicyLoss, Period, recipe_defaults
from rl_offpolicy._losses.transitions import Transitions
from rl_offpolicy._modules.critics import as_ensemble
from rl_offpolicy._modules.networks import Range


class _DeterministicLoss(OffPolicyLoss):
    """The critics regress on `r + gamma * min Q'(s', a')`, and the actor climbs the first."""

    def __init__(self, actor: Any, critics: Any, delay_actor: bool, /, **options: Any) -> None:
        super().__init__(**options)
        if hasattr(actor, "build_dist_from_params"):
            raise UsageError(
                f"{type(self).__name__} needs a deterministic actor, as the module "
                '"deterministic-actor-critic" has'
            )
        self.actor_network, self.qvalue_network = actor, critics
        self.target_actor_network = self._target_of(actor) if delay_actor else None
        self.target_qvalue_network = self._target_of(critics)
        self._reads(actor, critics)

    def _smooth(self, action: Tensor) -> Tensor:
        return action

    def _terms(self, steps: Transitions) -> dict[str, Tensor]:
        critics, slow, actor = self.qvalue_network, self.target_qvalue_network, self.actor_network
        with torch.no_grad():
            chooser = actor if self.target_actor_network is None else self.target_actor_network
            action = self._smooth(chooser(steps.next)["action"])
            target = steps.target(slow.score(slow.encode(steps.next), action).amin(0))
        state = critics.encode(steps.now)
        terms = self._regress(steps, critics.score(state, steps.action).squeeze(0), target)
        if self._actor_due:
            value = critics.score(state, actor(steps.now)["action"], members=slice(1), frozen=True)
            terms["loss_actor"] = -steps.mean(value.squeeze(0))
        return terms


class DDPGLoss(_DeterministicLoss):
    """The deep deterministic policy gradient (Lillicrap et al. 2016, arXiv:1509.02971).

    Args:
        actor_network: Writes `action`.
        value_network: Reads that, and writes `state_action_value`.
        delay_actor: Take the next action from a target copy of the actor.
        loss_function: The distance from a Q-value to its target.
    """

    recipe_defaults = recipe_defaults("deterministic-actor-critic", num_qvalue_nets=1)

    @checked
    def __init__(
        self,
        actor_network: Module,
        value_network: Module,
        *,
        delay_actor: bool = False,
        loss_function: Distance = "l2",
        **options: Any,
    ) -> None:
        critics = as_ensemble(value_network, several=False)
        super().__init__(
            actor_network, critics, delay_actor, loss_function=loss_function, **options
        )

    def _terms(self, steps: Transitions) -> dict[str, Tensor]:
        terms = super()._terms(steps)
        terms["loss_value"] = terms.pop("loss_qvalue")  # TorchRL's name
        return terms


class TD3Loss(_DeterministicLoss):
    """Twin delayed DDPG (Fujimoto et al. 2018, arXiv:1802.09477).

    Args:
        actor_network: Writes `action`.
        qvalue_network: A module's ensemble, or a list of modules that write `state_action_value`.
        action_spec: Gives the action's bounds.
        policy_noise: The deviation of the noise on the next action, as a share of half its range.
        noise_clip: That noise's limit, likewise.
        policy_delay: Give `loss_actor` in one step out of this many.
        target_update_interval: How many optimiser steps pass between updates of the targets.
    """

    recipe_defaults = recipe_defaults("deterministic-actor-critic")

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
        options["target_update_interval"] = target_update_interval
        super().__init__(actor_network, as_ensemble(qvalue_network), True, **options)
        self.range = Range(action_spec)
        self.policy_noise, self.noise_clip = policy_noise, noise_clip
        self.policy_delay = policy_delay

    def _smooth(self, action: Tensor) -> Tensor:
        low, high = self.range.of(action)
        noise = (torch.randn_like(action) * self.policy_noise).clamp(
            -self.noise_clip, self.noise_clip
        )
        return torch.addcmul(action, noise, high - low, value=0.5).clamp(low, high)
