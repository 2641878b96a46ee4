"""GRPO: the clipped surrogate over sequences, with no critic."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rl_core import Policy, UsageError, checked
from rl_objectives._losses import reductions, terms
from rl_objectives._losses.base import Coefficient, Entries, PolicyLoss, Steps
from rl_objectives._losses.ppo import ClipEpsilon, clip_fraction
from rl_objectives._reading import listed, read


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
    min_group_size = 2
    recipe_defaults: ClassVar[Mapping[str, Any]] = {
        "collector": {"name": "episodes"},
        "estimator": {"name": "group-relative"},
    }

    @checked
    def __init__(
        self,
        actor_network: Policy,
        *,
        clip_epsilon: ClipEpsilon = 0.2,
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

    def objective(self, log_ratio: Tensor, advantage: Tensor) -> Tensor:
        """Each token's value to maximise: `min(r A, clip(r) A)`."""
        return terms.clipped_surrogate(log_ratio, advantage, self.clip_epsilon)

    def _policy_terms(self, steps: Steps) -> Entries:
        log_ratio = steps.log_ratio
        if self.importance_sampling_level == "sequence":
            # The sequence's ratio in value; in gradient, each token answers for its own advantage.
            shared = reductions.mean_over(log_ratio.detach(), steps.mask, 1)
            log_ratio = shared + (log_ratio - log_ratio.detach())
        out = {
            "loss_objective": self._reduce(-self._gain(log_ratio, steps), steps),
            "clip_fraction": clip_fraction(log_ratio, self.clip_epsilon, steps),
        }
        if self.kl_to_ref_coeff:
            reference = read(steps.td, self.tensor_keys.ref_log_prob, steps.log_prob.shape)
            kl = terms.kl_estimate(steps.real(reference.detach() - steps.log_prob))
            out["loss_kl_to_ref"] = self._reduce(kl, steps) * self.kl_to_ref_coeff
            out["kl_to_ref"] = steps.mean(kl)
        return out

    def _reduce(self, loss: Tensor, steps: Steps) -> Tensor:
        if self.aggregation == "token_mean" or self.reduction != "mean":
            return super()._reduce(loss, steps)
        return reductions.mean_over(loss, steps.mask, 1).sum() / self._count(steps).clamp(min=1)

    def _count(self, steps: Steps) -> Tensor:
        if self.aggregation == "token_mean":
            return super()._count(steps)
        real = steps.mask
        return (torch.ones_like(steps.log_prob) > 0 if real is None else real).any(1).sum()
