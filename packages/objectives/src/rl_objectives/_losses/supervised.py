"""Imitating the actions of a batch."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rl_core import Policy, checked
from rl_objectives._losses.base import PolicyLoss
from rl_objectives._reading import listed, read


class SFTLoss(PolicyLoss):
    """Supervised fine-tuning: -log pi(action), in the steps that are the policy's to decide.

    Args:
        entropy_bonus: Measure the entropy, and reward it.
    """

    recipe_defaults: ClassVar[Mapping[str, Any]] = {"estimator": {"name": "identity"}}
    _weighs_by_ratio = False

    @checked
    def __init__(
        self, actor_network: Policy, *, entropy_bonus: bool = False, **options: Any
    ) -> None:
        super().__init__(actor_network, entropy_bonus=entropy_bonus, **options)

    def objective(self, log_prob: Tensor, advantage: Tensor) -> Tensor:
        """Each step's value to maximise, given the action's log-probability under the policy."""
        return log_prob

    def _read_advantage(self, td: TensorDictBase) -> Tensor:
        """Imitation has no advantage, so ones stand in for it and give the steps' shape."""
        return torch.ones_like(read(td, listed(self.tensor_keys.sample_log_prob)[0])).unsqueeze(-1)
