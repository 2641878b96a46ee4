"""Losses that keep to what a dataset shows: CQL and IQL."""

from typing import Annotated, Any

import torch
from annotated_types import Interval
from torch import Tensor, nn

from rl_core import Module, checked
from rl_offpolicy._losses.base import NotNegative, OffPolicyLoss, Positive, recipe_defaults
from rl_offpolicy._losses.sac import Pass, SACLoss, log_density, stochastic
from rl_offpolicy._losses.transitions import Transitions, read
from rl_offpolicy._modules.critics import as_ensemble
from rl_offpolicy._modules.networks import Range


class CQLLoss(SACLoss):
    """Conservative Q-learning (Kumar et al. 2020, arXiv:2006.04779).

    It is SAC with `loss_cql`, which lowers a soft maximum of Q over all actions and raises Q at
    the dataset's. The maximum is estimated from uniform actions and the policy's at `s` and `s'`.

    Args:
        actor_network: A policy whose distribution has `rsample`.
        qvalue_network: A module's ensemble, or a list of modules that write `state_action_value`.
        action_spec: Gives the action's bounds.
        min_q_weight: The weight of `loss_cql`.
        temperature: That of the soft maximum.
        num_random: How many actions to draw of each of the three kinds.
        deterministic_backup: Leave the entropy out of the critics' target.
    """

    recipe_defaults = recipe_defaults("stochastic-actor-critic", "offline")

    @checked
    def __init__(
        self,
        actor_network: Module,
        qvalue_network: nn.Module | list[Module],
        *,
        action_spec: Any,
        min_q_weight: NotNegative = 1.0,
        temperature: Positive = 1.0,
        num_random: Annotated[int, Interval(ge=1, le=10_000)] = 10,
        deterministic_backup: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(actor_network, qvalue_network, **options)
        self.range = Range(action_spec)
        self.min_q_weight, self.temperature = min_q_weight, temperature
        self.num_random, self.deterministic_backup = num_random, deterministic_backup

    def _next_value(self, steps: Transitions, action: Tensor, penalty: Tensor | float) -> Tensor:
        return super()._next_value(steps, action, 0.0 if self.deterministic_backup else penalty)

    def _amend(self, steps: Transitions, found: Pass) -> dict[str, Tensor]:
        critics, draws = self.qvalue_network, (self.num_random, *steps.reward.shape)
        with torch.no_grad():
            low, high = self.range.of(steps.action)
            unit = low.new_empty((self.num_random, *steps.action.shape)).uniform_()
            actions = [torch.lerp(low, high, unit)]
            densities = [-(high - low).expand(steps.action.shape[1:]).log().sum().expand(draws)]
            here = self.actor_network.get_dist(steps.now) if found.policy is None else found.policy
            for policy in (here, found.next_policy):
                actions.append(policy.rsample((self.num_random,)))
                densities.append(log_density(policy, actions[-1], draws))
        scores = critics.score(critics.repeat(found.state, 3 * self.num_random), torch.cat(actions))
        soft = ((scores - torch.cat(densities)) / self.temperature).logsumexp(1) * self.temperature
        return {"loss_cql": self.min_q_weight * steps.mean(soft - found.values)}


class IQLLoss(OffPolicyLoss):
    """Implicit Q-learning (Kostrikov et al. 2022, arXiv:2110.06169).

    `V(s)` fits an upper expectile of `min Q'(s, a)`, and the critics regress on `r + gamma V(s')`.
    The actor imitates the dataset's actions, weighted by `exp(temperature * (Q' - V))` up to 100.

    Args:
        actor_network: A policy.
        qvalue_network: A module's ensemble, or a list of modules that write `state_action_value`.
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
        expectile: Annotated[float, Interval(gt=0, lt=1)] = 0.5,
        temperature: NotNegative = 1.0,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.actor_network = stochastic(actor_network, self)
        self.qvalue_network, self.value_network = as_ensemble(qvalue_network), value_network
        self.target_qvalue_network = self._target_of(self.qvalue_network)
        self._reads(actor_network, self.qvalue_network, value_network)
        self.expectile, self.temperature = expectile, temperature

    def _terms(self, steps: Transitions) -> dict[str, Tensor]:
        critics, slow, rows = self.qvalue_network, self.target_qvalue_network, steps.reward.shape
        with torch.no_grad():
            target = steps.target(self._value(steps.next))
            worth = slow.score(slow.encode(steps.now), steps.action).amin(0)
        terms = self._regress(steps, critics.score(critics.encode(steps.now), steps.action), target)
        advantage = worth - self._value(steps.now)
        side = torch.where(advantage > 0, self.expectile, 1 - self.expectile)
        weight = (advantage.detach() * self.temperature).exp().clamp(max=100)
        log_prob = log_density(self.actor_network.get_dist(steps.now), steps.action, rows)
        return terms | {
            "loss_value": steps.mean(side * advantage.square()),
            "loss_actor": -steps.mean(weight * log_prob),
        }

    def _value(self, td: Any) -> Tensor:
        return read(self.value_network(td), "state_value", (*td.shape, 1)).squeeze(-1)
