"""Conservative Q-learning."""

from typing import Annotated, Any

import torch
from annotated_types import Interval
from torch import Tensor, nn
from torch.distributions import Distribution

from rl_core import Module, checked, optional
from rl_offpolicy._losses.base import NotNegative, Positive, recipe_defaults
from rl_offpolicy._losses.sac import Fit, SACLoss, log_density
from rl_offpolicy._modules.networks import Range
from rl_offpolicy._transitions import Transitions


class CQLLoss(SACLoss):
    """Conservative Q-learning (Kumar et al. 2020, arXiv:2006.04779).

    It is SAC with `loss_cql`, which lowers a soft maximum of Q over all actions and raises Q at
    the dataset's. The maximum is estimated from uniform actions and the policy's at `s` and `s'`.

    Args:
        actor_network: A policy whose distribution has `rsample`.
        qvalue_network: A module's ensemble, or a list of modules that write `state_action_value`.
        action_spec: Gives the action's bounds.
        min_q_weight: The weight of `loss_cql`. Raise it for a narrow dataset, or if Q diverges.
        temperature: The soft maximum's temperature; near 0 it is a hard maximum.
        num_random: How many actions to draw of each of the three kinds.
        deterministic_backup: Leave the entropy out of the critics' target.
    """

    recipe_defaults = recipe_defaults("stochastic-actor-critic", "offline")
    tuned_defaults = staticmethod(optional.Loss.tuned_defaults)  # none, in place of SAC's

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

    def _fit_critics(self, steps: Transitions, next_action: Tensor, penalty: Tensor) -> Fit:
        penalty = torch.zeros_like(penalty) if self.deterministic_backup else penalty
        return super()._fit_critics(steps, next_action, penalty)

    def _further_terms(
        self, steps: Transitions, fit: Fit, policy: Distribution | None, next_policy: Distribution
    ) -> dict[str, Tensor]:
        draws = (self.num_random, *steps.reward.shape)
        with torch.no_grad():
            low, high = self.range.of(steps.action)
            unit = low.new_empty((self.num_random, *steps.action.shape)).uniform_()
            actions = [torch.lerp(low, high, unit)]
            densities = [-(high - low).expand(steps.action.shape[1:]).log().sum().expand(draws)]
            policy = self.actor_network.get_dist(steps.now) if policy is None else policy
            for dist in (policy, next_policy):
                actions.append(dist.rsample((self.num_random,)))
                densities.append(log_density(dist, actions[-1], draws))
        states = fit.state.expand(3 * self.num_random, *fit.state.shape)
        scores = self.qvalue_network.score(states, torch.cat(actions))
        soft = ((scores - torch.cat(densities)) / self.temperature).logsumexp(1) * self.temperature
        return {"loss_cql": self.min_q_weight * steps.mean(soft - fit.values)}
