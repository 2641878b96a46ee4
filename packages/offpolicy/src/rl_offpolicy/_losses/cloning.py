"""Behaviour cloning."""

from typing import Any, ClassVar

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor, nn

from rl_core import Module, UsageError, checked
from rl_core.batch import MASK_KEYS, blank, real_steps
from rl_core.nn import MaskedCategorical, TanhNormal
from rl_offpolicy._losses.base import REPLAY_DEFAULTS, NotNegative
from rl_offpolicy._transitions import read

# Actions are kept within this share of their range, since a tanh is too flat to learn beyond it.
_INSIDE = 0.999


class BCLoss(nn.Module):
    """Behaviour cloning: `-log p(action)` of a dataset's actions. It reads no reward and no `next`.

    For a policy with no distribution, such as TD3's, it is the action's mean squared error.

    Args:
        actor_network: The policy.
        entropy_coeff: The weight of an entropy bonus. It keeps a clone of an expert who never
            varies from becoming too certain to explore in a later run.
    """

    recipe_defaults: ClassVar[dict[str, Any]] = {**REPLAY_DEFAULTS, "learner": {"name": "offline"}}

    @checked
    def __init__(self, actor_network: Module, *, entropy_coeff: NotNegative = 0.0) -> None:
        super().__init__()
        if "action_value" in actor_network.out_keys:
            raise UsageError(
                'cloning needs a policy, and "q-value" has only values; take the module '
                '"actor-critic" or "stochastic-actor-critic"'
            )
        self._stochastic = hasattr(actor_network, "get_dist")
        if entropy_coeff and not self._stochastic:
            raise UsageError("entropy_coeff needs a policy with a distribution")
        self.actor_network: Any = actor_network
        self.entropy_coeff = entropy_coeff
        self.in_keys: list[NestedKey] = [*actor_network.in_keys, "action"]
        self.in_keys += [*MASK_KEYS, "acted", "priority_weight"]

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        weight = self._weight(td)
        inputs = blank(td.select(*self.actor_network.in_keys, strict=False), weight > 0)
        action = blank(read(td, "action"), weight > 0)
        count = weight.sum()

        def mean(x: Tensor) -> Tensor:
            return (x.where(weight > 0, 0) * weight).sum() / count.clamp(min=1e-38)

        if not self._stochastic:
            error = (self.actor_network(inputs)["action"] - action).square()
            error = error.reshape(*td.shape, -1).mean(-1)
            return TensorDict(count=count, loss_bc=mean(error), td_error=error.detach())
        dist = self.actor_network.get_dist(inputs)
        if isinstance(dist, TanhNormal):
            margin = (dist.high - dist.low) * (1 - _INSIDE) / 2
            action = action.clamp(dist.low + margin, dist.high - margin)
        error, entropy = -dist.log_prob(action), mean(dist.entropy())
        terms = {"loss_bc": mean(error), "entropy": entropy.detach()}
        if self.entropy_coeff:
            terms["loss_entropy"] = -self.entropy_coeff * entropy
        if isinstance(dist, MaskedCategorical):
            terms["accuracy"] = mean((dist.mode == action).reshape(*td.shape, -1).all(-1).to(error))
        return TensorDict({"count": count, "td_error": error.detach().clamp(min=0), **terms})

    @staticmethod
    def _weight(td: TensorDictBase) -> Tensor:
        """Each step's weight, which is 0 unless it is real and was the policy's decision."""
        weight = td.get("priority_weight", None)
        if weight is None:
            weight = torch.ones(td.shape, device=next(iter(td.values(True, True))).device)
        if (real := real_steps(td)) is not None:
            weight = weight.where(real, 0)
        return weight.where(td["acted"].reshape(td.shape), 0) if "acted" in td else weight
