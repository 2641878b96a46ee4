"""A2C and REINFORCE, which weigh the log-probability itself and have no ratio."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from rl_core import Module, Policy, checked
from rl_objectives._losses.base import ActorCriticLoss


class A2CLoss(ActorCriticLoss):
    """Advantage actor-critic (Mnih et al. 2016, arXiv:1602.01783): -log pi(action) advantage.

    The gradient is right only for the policy that acted, so take one step on each batch.
    """

    recipe_defaults: ClassVar[Mapping[str, Any]] = {
        "learner": {"epochs": 1, "minibatch_size": None}
    }
    one_update = True
    _weighs_by_ratio = False

    def objective(self, log_prob: Tensor, advantage: Tensor) -> Tensor:
        """Each step's value to maximise, given the action's log-probability under the policy."""
        return log_prob * advantage


class ReinforceLoss(A2CLoss):
    """REINFORCE (Williams 1992): A2C's objective on Monte Carlo returns, the critic a baseline.

    Args:
        entropy_bonus: Measure the entropy, and reward it.
    """

    recipe_defaults: ClassVar[Mapping[str, Any]] = {
        **A2CLoss.recipe_defaults,
        "estimator": {"name": "td1"},
    }

    @checked
    def __init__(
        self,
        actor_network: Policy,
        critic_network: Module | None = None,
        *,
        entropy_bonus: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(actor_network, critic_network, entropy_bonus=entropy_bonus, **options)
