"""Training an estimator's critic, for a loss that has only a policy."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn

from rl_core import Estimator, Loss, UpdateStep, optional
from rl_core.batch import MASK_KEYS, blank, real_steps
from rl_train._learn.adam import Adam


class CriticLoss(nn.Module):
    """The squared error of a critic's `state_value`."""

    def __init__(self, critic: Any) -> None:
        super().__init__()
        self.critic, self.in_keys = critic, [*critic.in_keys, "value_target", *MASK_KEYS]

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        target = td["value_target"].squeeze(-1)
        if (real := real_steps(td)) is None:
            real = target.new_ones(target.shape, dtype=torch.bool)
        value = self.critic(blank(td, real))["state_value"].squeeze(-1)
        error = blank(value - target, real).square().sum()
        return TensorDict(loss_critic=error / real.sum().clamp(min=1), count=real.sum())


def critic_step(
    loss: Loss, estimator: Estimator, learning_rate: float, **options: Any
) -> UpdateStep | None:
    """Updates for the critic's weights that the loss lacks; None unless it lacks the last layer.

    Advantages from an untrained critic would make the policy short-sighted.
    """
    critic = optional.Estimator(estimator).value_network
    if not isinstance(critic, nn.Module):
        return None
    weights, trained = list(critic.parameters()), set(loss.parameters())
    own = [x for x in weights if x.requires_grad and x not in trained]
    if not own or weights[-1] in trained:
        return None
    return UpdateStep(CriticLoss(critic), Adam(own, learning_rate), **options)
