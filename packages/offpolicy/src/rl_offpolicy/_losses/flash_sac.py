"""SAC on residual, normalised networks, with categorical critics."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from rl_core import Module, checked, optional
from rl_offpolicy._losses.base import Positive, Tau, recipe_defaults
from rl_offpolicy._losses.crossq import both_steps, with_batch_norm
from rl_offpolicy._losses.distributional import categorical_terms, widen_support
from rl_offpolicy._losses.sac import Fit, SACLoss
from rl_offpolicy._modules.critics import CategoricalQEnsemble
from rl_offpolicy._modules.norms import BatchNorm
from rl_offpolicy._modules.stack import Stack
from rl_offpolicy._transitions import Transitions

_WIDENING = 0.1  # of the support's span; in steps this small, the critics keep up


class FlashSACLoss(SACLoss):
    """SAC whose weights, features and gradients are all bounded, after FlashSAC (arXiv:2604.04539).

    Each critic gives a distribution over returns. It minimises the cross-entropy from that of
    `r + gamma * (Z'(s', a') - alpha * log p(a'))`, by the target critic whose mean is least. Batch
    norm sees `(s, a)` and `(s', a')` together, as in CrossQ, in the target critics too. After each
    step the weights of each hidden unit are scaled to length 1.

    The paper scales rewards to fit fixed atoms. Here the atoms spread to fit the returns, so values
    stay in the env's units. The actor's noise is not repeated over steps.

    Args:
        actor_network: A policy whose distribution has `rsample`.
        qvalue_network: The ensemble of a module that has `num_atoms`.
        alpha_init: The first temperature. The target entropy is half of SAC's.
        tau: The share of the way that the target critics move in an update.
    """

    recipe_defaults = (
        recipe_defaults(
            "stochastic-actor-critic",
            hidden=(128, 128, 128),
            critic_hidden=(128, 256, 128),
            norm="batch",
            residual=True,
            num_atoms=101,
        )
        | with_batch_norm()
    )
    tuned_defaults = staticmethod(optional.Loss.tuned_defaults)  # none, in place of SAC's
    _critics_kind = CategoricalQEnsemble
    _entropy_of_a_value = -0.5
    _unused_options: ClassVar = {"loss_function": "minimises a cross-entropy"}

    @checked
    def __init__(
        self,
        actor_network: Module,
        qvalue_network: nn.Module,
        *,
        alpha_init: Positive = 0.1,
        tau: Tau = 0.02,
        **options: Any,
    ) -> None:
        super().__init__(actor_network, qvalue_network, alpha_init=alpha_init, tau=tau, **options)
        self._give_targets_batch_moments()

    def _give_targets_batch_moments(self) -> None:
        for layer in self.target_qvalue_network.modules():
            if isinstance(layer, BatchNorm):
                layer.always_by_batch = True

    def _fit_critics(self, steps: Transitions, next_action: Tensor, penalty: Tensor) -> Fit:
        critics, slow, count = self.qvalue_network, self.target_qvalue_network, len(penalty)
        inputs, actions = both_steps(critics, steps, next_action)
        with torch.no_grad():
            ahead = slow.outputs(slow.encode(inputs), actions)[:, count:]
            least = slow.mean(ahead).argmin(0)
            ahead = ahead.gather(0, least.view(1, -1, 1).expand(1, -1, ahead.shape[-1]))[0]
            atoms = slow.support[:, None] - penalty
        state = critics.encode(inputs)
        logits = critics.outputs(state, actions)[:, :count]
        terms = categorical_terms(steps, logits, critics.support.detach(), ahead, atoms)
        return Fit(terms, state[:count], critics.mean(logits))

    def after_step(self) -> None:
        for part in (*self.actor_network.children(), *self.qvalue_network.children()):
            if isinstance(part, Stack):
                part.normalize_weights()
        super().after_step()

    def after_batch(self, metrics: Mapping[str, float]) -> None:
        """Widen the support on a side where the batch's targets were cut off."""
        super().after_batch(metrics)
        self._give_targets_batch_moments()  # they may have been copied anew
        widen_support(self.qvalue_network.support, metrics, self.gamma, _WIDENING)
