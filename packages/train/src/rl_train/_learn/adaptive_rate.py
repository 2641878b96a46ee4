"""A learning rate that follows the policy's KL divergence."""

from typing import Any

import torch
from torch import Tensor

from rl_core import Optimizer, UsageError
from rl_train._learn.optimizer import GuardedOptimizer

_FACTOR, _LOWEST, _HIGHEST = 1.5, 1e-5, 1e-2


class AdaptiveRate:
    """The rule of Rudin et al. 2022 (arXiv:2109.11978), applied before each minibatch's step.

    Over twice the desired divergence the rate falls by a factor of 1.5, to no less than 1e-5. Under
    half of it, the rate rises by as much, to no more than 1e-2. All is kept in tensors that change
    in place, so that the rule can be part of a compiled update.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, GuardedOptimizer) or not optimizer.learning_rate:
            raise UsageError(
                'learner.desired_kl needs a learning_rate above 0, and the optimizer "adam" or one '
                "of torch.optim"
            )
        self.optimizer, self._first_rate = optimizer, optimizer.learning_rate
        device = optimizer.parameters[0].device
        self.scale = optimizer.rate_scale = torch.ones((), device=device)
        self._bounds = torch.zeros(2, device=device)  # of the scale
        self._moved = torch.zeros((), dtype=torch.bool, device=device)

    def start_batch(self) -> None:
        """If the optimiser has been given another rate, it begins again from that."""
        if (rate := self.optimizer.learning_rate) != self._first_rate:
            self._first_rate = rate
            self.scale.fill_(1)
        self._bounds.copy_(torch.tensor([_LOWEST, _HIGHEST]) / rate)
        self._moved.fill_(False)

    def adapt(self, kl: float | Tensor, desired: float) -> None:
        """A batch's first divergence is rounding error, and no reason for the rate to rise."""
        scale, (lowest, highest) = self.scale, self._bounds
        kl = torch.as_tensor(kl, device=scale.device)
        raised = (scale * _FACTOR).minimum(highest).where(self._moved & (kl < desired / 2), scale)
        scale.copy_((scale / _FACTOR).maximum(lowest).where(kl > 2 * desired, raised))
        self._moved.fill_(True)

    def state_dict(self) -> dict[str, Any]:
        return {"first_rate": self._first_rate, "scale": self.scale}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._first_rate = state["first_rate"]
        self.scale.copy_(state["scale"])
