"""The PPO family. Each loss is its objective; `_policy_loss` does the rest."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import torch
from annotated_types import Interval
from tensordict import TensorDictBase
from torch import Tensor

from rl_core import Module, Policy, UsageError, checked
from rl_objectives._losses import scoring, terms
from rl_objectives._losses.base import ActorCriticLoss, Coefficient, Entries, PolicyLoss, Steps
from rl_objectives._reading import listed, read

_Below = Annotated[float, Interval(gt=0, le=1)]
_Epsilon = _Below | tuple[_Below, Annotated[float, Interval(gt=0, le=100)]]
_UNCLIPPED = (-math.inf, math.inf)


def _sides(epsilon: Any) -> tuple[float, float]:
    below, above = epsilon if isinstance(epsilon, tuple) else (epsilon, epsilon)
    return float(below), float(above)


def _log_bounds(epsilon: Any) -> tuple[float, float]:
    below, above = _sides(epsilon)
    return math.log1p(-below) if below < 1 else -math.inf, math.log1p(above)


class A2CLoss(ActorCriticLoss):
    """Advantage actor-critic (Mnih et al. 2016, arXiv:1602.01783): -log pi(action) advantage.

    The gradient is right only for the policy that acted, so take one step on each batch.
    """

    recipe_defaults: ClassVar[Mapping[str, Any]] = {
        "learner": {"epochs": 1, "minibatch_size": None}
    }
    one_update = True
    _weighs_by_ratio = False
    _bounds = _UNCLIPPED

    def _objective(self, steps: Steps) -> Entries:
        return {"loss_objective": self._reduce(steps.log_prob * -steps.advantage, steps)}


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


class PPOLoss(ActorCriticLoss):
    """The importance-weighted policy gradient, -ratio advantage, with nothing to limit the step."""

    _bounds = _UNCLIPPED

    def _objective(self, steps: Steps) -> Entries:
        loss = (steps.log_prob - steps.old_log_prob).exp() * -steps.advantage
        return {"loss_objective": self._reduce(loss, steps)}


class ClipPPOLoss(ActorCriticLoss):
    """PPO with the clipped surrogate (Schulman et al. 2017, arXiv:1707.06347).

    Args:
        clip_epsilon: How far the ratio may move from 1 before the loss stops rewarding the move;
            or a pair, for below and above.
        clip_value: The same limit for the critic, in units of value; true takes `clip_epsilon`.
    """

    @checked
    def __init__(
        self,
        actor_network: Policy,
        critic_network: Module | None = None,
        *,
        clip_epsilon: _Epsilon = 0.2,
        clip_value: bool | Annotated[float, Interval(gt=0)] | None = None,
        **options: Any,
    ) -> None:
        below, above = _sides(clip_epsilon)
        if clip_value is True:
            if below != above:
                raise UsageError("clip_epsilon has two sides, so clip_value must be a number")
            clip_value = below
        super().__init__(actor_network, critic_network, clip_value=clip_value or None, **options)
        self.clip_epsilon = clip_epsilon

    @property
    def _bounds(self) -> tuple[float, float]:
        return _log_bounds(self.clip_epsilon)

    def _objective(self, steps: Steps) -> Entries:
        log_ratio = steps.log_prob - steps.old_log_prob
        loss, outside = terms.clipped_surrogate(log_ratio, steps.advantage, *self._bounds)
        return {"loss_objective": self._reduce(loss, steps), "clip_fraction": steps.mean(outside)}


class KLPENPPOLoss(ActorCriticLoss):
    """PPO with a penalty, -ratio advantage + beta KL(old || new) (arXiv:1707.06347, section 4).

    Calling the loss never changes `beta`; `after_batch` does, once for each collected batch.

    Args:
        dtarg: The KL divergence to aim for.
        beta: The penalty's first weight.
        increment: Multiplies beta after a batch whose mean KL was over 1.5 `dtarg`.
        decrement: Multiplies beta after a batch whose mean KL was under `dtarg` / 1.5.
    """

    beta: Tensor

    @checked
    def __init__(
        self,
        actor_network: Policy,
        critic_network: Module | None = None,
        *,
        dtarg: Annotated[float, Interval(gt=0, le=100)] = 0.01,
        beta: Coefficient = 1.0,
        increment: Annotated[float, Interval(ge=1, le=100)] = 2.0,
        decrement: Annotated[float, Interval(gt=0, le=1)] = 0.5,
        **options: Any,
    ) -> None:
        super().__init__(actor_network, critic_network, **options)
        self.dtarg, self.increment, self.decrement = dtarg, increment, decrement
        self.register_buffer("beta", torch.tensor(float(beta)))

    def _objective(self, steps: Steps) -> Entries:
        actor, keys = self.actor_network, self.tensor_keys
        # Ones, unlike zeros, are valid as a scale, a probability or a concentration.
        stored = steps.td.select(*actor.in_keys, *actor.out_keys, strict=False)
        stored = steps.real(stored.exclude(*listed(keys.sample_log_prob)), fill=1).detach()
        try:
            old = actor.build_dist_from_params(stored)
        except KeyError as error:
            raise UsageError(
                f"the KL penalty needs the parameters of the distribution that acted: {error}"
            ) from error
        kl = scoring.kl_divergence(old, steps.dist)
        loss = self.beta * kl - (steps.log_prob - steps.old_log_prob).exp() * steps.advantage
        out = {"loss_objective": self._reduce(loss, steps), "kl": steps.mean(kl)}
        return {**out, "beta": self.beta.clone()}

    def after_batch(self, metrics: Mapping[str, float]) -> None:
        """Adapt beta to `metrics["kl"]`, within limits from which it can come back."""
        if metrics["kl"] > self.dtarg * 1.5:
            self.beta.mul_(self.increment).clamp_(max=1e6)
        elif metrics["kl"] < self.dtarg / 1.5 and self.beta * self.decrement >= 1e-6:
            self.beta.mul_(self.decrement)


class GRPOLoss(PolicyLoss):
    """Group relative policy optimisation (Shao et al. 2024, arXiv:2402.03300).

    The clipped surrogate with no critic, over `[sequences, time]`. `advantage` has one value for
    each step or for each sequence; `GroupRelativeEstimator` makes it.

    Args:
        clip_epsilon: How far the ratio may move from 1 before the loss stops rewarding the move;
            or a pair, for below and above.
        kl_to_ref_coeff: The weight of a KL penalty towards the policy that gave `ref_log_prob`.
        aggregation: "token_mean" weighs every token alike. "prompt_mean" takes each sequence's
            mean first, and so weighs every sequence alike.
        importance_sampling_level: "sequence" gives all the tokens of a sequence the geometric
            mean of their ratios (Zheng et al. 2025, arXiv:2507.18071).
    """

    minibatch_unit = "sequence"
    recipe_defaults: ClassVar[Mapping[str, Any]] = {
        "collector": {"name": "episodes"},
        "estimator": {"name": "group-relative"},
    }

    @checked
    def __init__(
        self,
        actor_network: Policy,
        *,
        clip_epsilon: _Epsilon = 0.2,
        kl_to_ref_coeff: Coefficient | None = None,
        aggregation: Literal["token_mean", "prompt_mean"] = "token_mean",
        importance_sampling_level: Literal["token", "sequence"] = "token",
        **options: Any,
    ) -> None:
        super().__init__(actor_network, **options)
        self.clip_epsilon = clip_epsilon
        self.kl_to_ref_coeff = kl_to_ref_coeff
        self.aggregation = aggregation
        self.importance_sampling_level = importance_sampling_level

    def _read_advantage(self, td: TensorDictBase) -> Tensor:
        advantage = super()._read_advantage(td)
        shape = read(td, listed(self.tensor_keys.sample_log_prob)[0]).shape
        if len(shape) < 2:
            raise UsageError(f"GRPO needs steps of shape [sequences, time], not {list(shape)}")
        per_sequence = advantage.shape == (shape[0], 1, *shape[2:], 1)
        return advantage.expand(*shape, 1) if per_sequence else advantage

    def _objective(self, steps: Steps) -> Entries:
        log_ratio = steps.log_prob - steps.old_log_prob
        if self.importance_sampling_level == "sequence":
            # The sequence's ratio in value; in gradient, each token answers for its own advantage.
            shared = terms.mean_over(log_ratio.detach(), steps.mask, 1)
            log_ratio = shared + (log_ratio - log_ratio.detach())
        bounds = _log_bounds(self.clip_epsilon)
        loss, outside = terms.clipped_surrogate(log_ratio, steps.advantage, *bounds)
        out = {"loss_objective": self._reduce(loss, steps), "clip_fraction": steps.mean(outside)}
        if self.kl_to_ref_coeff:
            reference = read(steps.td, self.tensor_keys.ref_log_prob, steps.log_prob.shape)
            kl = terms.kl_estimate(steps.real(reference.detach() - steps.log_prob))
            out["loss_kl_to_ref"] = self._reduce(kl, steps) * self.kl_to_ref_coeff
            out["kl_to_ref"] = steps.mean(kl)
        return out

    def _reduce(self, loss: Tensor, steps: Steps) -> Tensor:
        if self.aggregation == "token_mean" or self.reduction != "mean":
            return super()._reduce(loss, steps)
        return terms.mean_over(loss, steps.mask, 1).sum() / self._count(steps).clamp(min=1)

    def _count(self, steps: Steps) -> Tensor:
        if self.aggregation == "token_mean":
            return super()._count(steps)
        real = steps.mask
        return (torch.ones_like(steps.log_prob) > 0 if real is None else real).any(1).sum()
