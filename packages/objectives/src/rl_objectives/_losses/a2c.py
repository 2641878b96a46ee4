"""A2C and REINFORCE, which weigh the log-probability itself."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from rl_core import Module, Policy, checked
from rl_objectives import _scoring
from rl_objectives._losses import tuned
from rl_objectives._losses.base import ActorCriticLoss, Steps


class A2CLoss(ActorCriticLoss):
    """Advantage actor-critic (Mnih et al. 2016, arXiv:1602.01783): -log pi(action) advantage.

    By default it takes one step on each batch. In any further step the policy is no longer the one
    that acted, so each advantage is then weighted by the ratio of the two.
    """

    recipe_defaults: ClassVar[Mapping[str, Any]] = {
        "learner": {"epochs": 1, "minibatch_size": None}
    }
    tuned_defaults = staticmethod(tuned.for_a2c)
    _weighs_by_ratio = False
    _has_moved = False  # whether the policy has been updated on the present batch

    def objective(self, log_prob: Tensor, advantage: Tensor) -> Tensor:
        """Each step's value to maximise, given the action's log-probability under the policy."""
        return log_prob * advantage

    def _gain(self, log_ratio: Tensor, steps: Steps) -> Tensor:
        if self._has_moved:
            acted = _scoring.ratio_base(steps.td, self.tensor_keys, steps.log_prob.shape)
            ratio = steps.real(steps.log_prob.detach() - acted).exp()
            steps = steps._replace(advantage=steps.advantage * ratio)
        return super()._gain(log_ratio, steps)

    def after_step(self) -> None:
        """Note that the policy has moved from the one that acted."""
        self._has_moved = True

    def after_batch(self, metrics: Mapping[str, float]) -> None:
        """Note that the next batch will be the present policy's own."""
        self._has_moved = False


class ReinforceLoss(A2CLoss):
    """REINFORCE (Williams 1992): A2C's objective on Monte Carlo returns, the critic a baseline.

    Args:
        entropy_bonus: Measure the entropy, and reward it.
    """

    recipe_defaults: ClassVar[Mapping[str, Any]] = {
        **A2CLoss.recipe_defaults,
        "estimator": {"name": "td1"},
    }
    tuned_defaults = staticmethod(ActorCriticLoss.tuned_defaults)  # short batches would cut returns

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
