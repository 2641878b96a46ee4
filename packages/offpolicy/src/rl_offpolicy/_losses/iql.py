"""Implicit Q-learning."""

from typing import Annotated, Any

import torch
from annotated_types import Interval
from tensordict import TensorDictBase
from torch import Tensor, nn

from rl_core import Module, checked
from rl_offpolicy._losses.base import NotNegative, OffPolicyLoss, recipe_defaults
from rl_offpolicy._losses.sac import log_density, stochastic
from rl_offpolicy._modules.critics import ChoiceCritics, as_ensemble
from rl_offpolicy._transitions import Transitions, check_choices, read


class IQLLoss(OffPolicyLoss):
    """Implicit Q-learning (Kostrikov et al. 2022, arXiv:2110.06169).

    `V(s)` fits an upper expectile of `min Q'(s, a)`, and the critics regress on `r + gamma V(s')`.
    The actor imitates the dataset's actions, weighted by `exp(temperature * (Q' - V))` up to 100.

    Args:
        actor_network: A policy.
        qvalue_network: A module's ensemble, or a list of modules that write `state_action_value`;
            for choices, `action_value`.
        value_network: Writes `state_value`.
        expectile: 0.5 values the dataset's own policy, and nearer 1 its best actions.
        temperature: 0 imitates every action alike, and more prefers the better ones.
    """

    recipe_defaults = recipe_defaults("stochastic-actor-critic", "offline", state_value=True)

    @checked
    def __init__(
        self,
        actor_network: Module,
        qvalue_network: nn.Module | list[Module],
        value_network: Module,
        *,
        expectile: Annotated[float, Interval(gt=0, lt=1)] = 0.7,
        temperature: NotNegative = 3.0,
        **options: Any,
    ) -> None:
        critics = as_ensemble(qvalue_network)
        super().__init__(actor_network, critics, value_network, **options)
        self.actor_network = stochastic(actor_network, self)
        self.qvalue_network, self.value_network = critics, value_network
        self.target_qvalue_network = self.make_target(self.qvalue_network)
        self.expectile, self.temperature = expectile, temperature

    def terms(self, steps: Transitions) -> dict[str, Tensor]:
        critics, slow, rows = self.qvalue_network, self.target_qvalue_network, steps.reward.shape
        if isinstance(critics, ChoiceCritics):
            check_choices(steps)
        with torch.no_grad():
            target = steps.target(self._value(steps.next))
            worth = slow.score(slow.encode(steps.now), steps.action).amin(0)
        terms = self.td_loss(steps, critics.score(critics.encode(steps.now), steps.action), target)
        advantage = worth - self._value(steps.now)
        asymmetry = torch.where(advantage > 0, self.expectile, 1 - self.expectile)
        weight = (advantage.detach() * self.temperature).exp().clamp(max=100)
        log_prob = log_density(self.actor_network.get_dist(steps.now), steps.action, rows)
        return terms | {
            "loss_value": steps.mean(asymmetry * advantage.square()),
            "loss_actor": -steps.policy_mean(weight * log_prob),
        }

    def _value(self, td: TensorDictBase) -> Tensor:
        return read(self.value_network(td), "state_value", (*td.shape, 1)).squeeze(-1)
