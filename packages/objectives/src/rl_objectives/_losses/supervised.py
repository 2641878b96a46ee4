"""Imitating the actions of a batch."""

import logging
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rl_core import Policy, checked
from rl_objectives._losses.base import PolicyLoss
from rl_objectives._reading import listed, read

log = logging.getLogger("rl_objectives")


class SFTLoss(PolicyLoss):
    """Supervised fine-tuning: -log pi(action), in the steps that are the policy's to decide.

    Args:
        entropy_bonus: Measure the entropy, and reward it.
    """

    recipe_defaults: ClassVar[Mapping[str, Any]] = {"estimator": {"name": "identity"}}
    _weighs_by_ratio = _warned = False

    @checked
    def __init__(
        self, actor_network: Policy, *, entropy_bonus: bool = False, **options: Any
    ) -> None:
        super().__init__(actor_network, entropy_bonus=entropy_bonus, **options)

    def before_batch(self, batch: TensorDictBase) -> None:
        """Warn of rewards: they mean that the batch is the policy's own play, good and bad."""
        if type(self) is SFTLoss and not self._warned and batch.get(("next", "reward")) is not None:
            self._warned = True
            log.warning(
                "sft ignores this batch's rewards, and imitates every action that is not masked. "
                "To imitate a dataset, use the env 'demonstrations' or the loss 'bc'."
            )

    def objective(self, log_prob: Tensor, advantage: Tensor) -> Tensor:
        """Each step's value to maximise, given the action's log-probability under the policy."""
        return log_prob

    def _read_advantage(self, td: TensorDictBase) -> Tensor:
        """There is none; these ones give the steps' shape."""
        return torch.ones_like(read(td, listed(self.tensor_keys.sample_log_prob)[0])).unsqueeze(-1)
