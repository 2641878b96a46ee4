"""SAC without target networks."""

from typing import Any, ClassVar, cast

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rl_core import Module, UsageError, checked, optional
from rl_offpolicy._losses.base import REPLAY_DEFAULTS, Positive, recipe_defaults
from rl_offpolicy._losses.sac import Fit, SACLoss
from rl_offpolicy._modules.critics import Critics
from rl_offpolicy._transitions import Transitions


def with_batch_norm(**adam: Any) -> dict[str, Any]:
    """The defaults of a loss whose critics see twice the rows, and bear a higher rate."""
    return {
        "buffer": {"name": "replay", "batch_size": 128},
        "learner": {"name": "off-policy", "learning_rate": 1e-3},
        "optimizer": {**REPLAY_DEFAULTS["optimizer"], "schedule": "linear", **adam},
    }


def both_steps(
    critics: Critics, steps: Transitions, next_action: Tensor
) -> tuple[TensorDictBase, Tensor]:
    """The critics' inputs and the actions of one batch, which has the steps and then their next."""
    inputs: Any = [td.select(*critics.in_keys, strict=False) for td in (steps.now, steps.next)]
    return cast(TensorDictBase, torch.cat(inputs)), torch.cat([steps.action, next_action])


class CrossQLoss(SACLoss):
    """CrossQ (Bhatt et al. 2024, arXiv:1902.05605): SAC whose critics are their own targets.

    They value `(s, a)` and `(s', a')` in one pass, so that batch norm treats both alike. That is
    what keeps the values stable, and they then spread without a target network's lag.

    Args:
        actor_network: A policy whose distribution has `rsample`.
        qvalue_network: A module's ensemble, or a list of modules that write `state_action_value`.
            They should have batch norm.
        alpha_init: The first temperature.
    """

    recipe_defaults = recipe_defaults(
        "stochastic-actor-critic", hidden=(128, 128), critic_hidden=(256, 256), norm="batch"
    ) | with_batch_norm(betas=(0.5, 0.999))
    tuned_defaults = staticmethod(optional.Loss.tuned_defaults)  # none, in place of SAC's
    _has_target = False
    _unused_options: ClassVar = dict.fromkeys(
        ["tau", "target_update_interval"], "has no target networks"
    )

    @checked
    def __init__(
        self,
        actor_network: Module,
        qvalue_network: nn.Module | list[Module],
        *,
        alpha_init: Positive = 0.2,
        **options: Any,
    ) -> None:
        super().__init__(actor_network, qvalue_network, alpha_init=alpha_init, **options)
        if self._of_choices:
            raise UsageError('CrossQ needs continuous actions; for choices, take the loss "pqn"')

    def _fit_critics(self, steps: Transitions, next_action: Tensor, penalty: Tensor) -> Fit:
        inputs, actions = both_steps(self.qvalue_network, steps, next_action)
        state = self.qvalue_network.encode(inputs)
        values, ahead = self.qvalue_network.score(state, actions).chunk(2, -1)
        target = steps.target(ahead.detach().amin(0) - penalty)
        return Fit(self.td_loss(steps, values, target), state[: len(penalty)], values)
