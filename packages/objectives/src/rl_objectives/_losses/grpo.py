"""GRPO and CISPO: objectives over sequences, with no critic."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import torch
from annotated_types import Interval
from tensordict import TensorDictBase
from torch import Tensor

from rl_core import Policy, UsageError, checked
from rl_core.nn import is_unmodified
from rl_objectives._losses import reductions, terms
from rl_objectives._losses.base import Entries, PolicyLoss, Steps
from rl_objectives._losses.ppo import ClipEpsilon, clip_fraction
from rl_objectives._reading import listed, read


class GRPOLoss(PolicyLoss):
    """Group relative policy optimisation (Shao et al. 2024, arXiv:2402.03300).

    The clipped surrogate with no critic, over `[sequences, time]`. `advantage` has one value for
    each step or for each sequence; `GroupRelativeEstimator` makes it.

    Args:
        clip_epsilon: How far the ratio may move from 1 before the loss stops rewarding the move;
            or a pair, for below and above.
        aggregation: "token_mean" weighs every token alike. "prompt_mean" takes each sequence's
            mean first, and so weighs every sequence alike. "constant" divides each sequence's
            sum by `max_completion_length` (Liu et al. 2025, arXiv:2503.20783).
        max_completion_length: That constant.
        importance_sampling_level: "sequence" gives all the tokens of a sequence the geometric
            mean of their ratios (Zheng et al. 2025, arXiv:2507.18071). "product" gives them the
            ratio of the whole sequence, as RLOO does (Ahmadian et al. 2024, arXiv:2402.14740).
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
        aggregation: Literal["token_mean", "prompt_mean", "constant"] = "token_mean",
        max_completion_length: Annotated[int, Interval(ge=1)] | None = None,
        importance_sampling_level: Literal["token", "sequence", "product"] = "token",
        **options: Any,
    ) -> None:
        super().__init__(actor_network, **options)
        if (aggregation == "constant") != (max_completion_length is not None):
            raise UsageError('aggregation = "constant" and max_completion_length need each other')
        self.clip_epsilon = clip_epsilon
        self.aggregation, self.max_completion_length = aggregation, max_completion_length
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
        elif self.importance_sampling_level == "product":
            log_ratio = steps.real(log_ratio.sum(1, keepdim=True).expand_as(log_ratio))
        return {
            "loss_objective": self._reduce(-self._gain(log_ratio, steps), steps),
            "clip_fraction": clip_fraction(log_ratio, self.clip_epsilon, steps),
        }

    def _worth_scoring(self, advantage: Tensor, mask: Tensor | None) -> Tensor | None:
        """A sequence with no advantage adds nothing, unless another term or a subclass uses it."""
        other_terms = self.kl_to_ref_coeff or (self.entropy_bonus and self.entropy_coeff)
        other_terms = other_terms or getattr(self.actor_network, "router_aux_loss_coef", 0)
        if other_terms or not is_unmodified(self, GRPOLoss, CISPOLoss):
            return mask
        live = (advantage != 0).any(1, keepdim=True).expand_as(advantage)
        return live if mask is None else live & mask

    def _reduce(self, loss: Tensor, steps: Steps) -> Tensor:
        if self.aggregation == "token_mean" or self.reduction != "mean":
            return super()._reduce(loss, steps)
        if self.aggregation == "constant":
            total = steps.real(loss).sum() / self.max_completion_length
        else:
            total = reductions.mean_over(loss, steps.mask, 1).sum()
        return total / self._count(steps).clamp(min=1)

    def _count(self, steps: Steps) -> Tensor:
        if self.aggregation == "token_mean":
            return super()._count(steps)
        real = steps.every
        return (torch.ones_like(steps.log_prob) > 0 if real is None else real).any(1).sum()


class CISPOLoss(GRPOLoss):
    """CISPO (MiniMax 2025, arXiv:2506.13585): it clips a token's weight, and keeps its gradient.

    Args:
        clip_epsilon: How far the weight may move from 1; or a pair, for below and above. The
            default only caps it, at 5.
    """

    @checked
    def __init__(
        self, actor_network: Policy, *, clip_epsilon: ClipEpsilon = (1.0, 4.0), **options: Any
    ) -> None:
        super().__init__(actor_network, clip_epsilon=clip_epsilon, **options)

    def objective(self, log_ratio: Tensor, advantage: Tensor) -> Tensor:
        """Each token's value to maximise: `stop_gradient(clip(r)) A log r`."""
        return self._weight(log_ratio) * advantage * log_ratio

    def _gain(self, log_ratio: Tensor, steps: Steps) -> Tensor:
        """The objective, plus the constant that turns its `log r` into the paper's `log p`."""
        constant = self._weight(log_ratio) * steps.advantage * steps.real(steps.old_log_prob)
        return super()._gain(log_ratio, steps) + constant

    def _weight(self, log_ratio: Tensor) -> Tensor:
        return log_ratio.detach().clamp(*terms.log_bounds(self.clip_epsilon)).exp()
