"""Soft actor-critic."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

import torch
from annotated_types import Interval
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.distributions import Distribution

from rl_core import Module, UsageError, checked
from rl_offpolicy._losses import tuned
from rl_offpolicy._losses.base import OffPolicyLoss, Period, Positive, recipe_defaults
from rl_offpolicy._modules.critics import ChoiceCritics, Critics, as_ensemble
from rl_offpolicy._modules.networks import Range
from rl_offpolicy._transitions import Transitions, check_choices


def stochastic(actor: Any, loss: object) -> Any:
    """The actor, which is refused unless it has a distribution."""
    if not hasattr(actor, "build_dist_from_params"):
        raise UsageError(
            f"{type(loss).__name__} needs a stochastic actor, as the module "
            '"stochastic-actor-critic" has'
        )
    return actor


def log_density(dist: Distribution, action: Tensor, shape: tuple[int, ...]) -> Tensor:
    log_prob = dist.log_prob(action)
    if log_prob.shape != shape:
        raise UsageError(
            f"the policy's log-probability has shape {list(log_prob.shape)}, expected "
            f"{list(shape)}: one for a whole action"
        )
    return log_prob


def _least(values: Tensor) -> Tensor:
    return values.amin(0)


class Fit(NamedTuple):
    """The critics' terms, the state as they encode it, and their values of the batch's actions."""

    terms: dict[str, Tensor]
    state: Tensor | TensorDictBase
    values: Tensor


class SACLoss(OffPolicyLoss):
    """Soft actor-critic with a learnt temperature (Haarnoja et al. 2018, arXiv:1812.05905).

    The critics regress on `r + gamma * (min Q'(s', a') - alpha * log p(a'))`, the actor minimises
    `alpha * log p(a) - min Q(s, a)`, and `alpha` moves to hold the entropy at its target. Where the
    action is a choice, those are exact means over the allowed choices, in place of one sample
    (Christodoulou 2019, arXiv:1910.07207).

    Args:
        actor_network: A policy whose distribution has `rsample`, or is categorical.
        qvalue_network: A module's ensemble, or a list of modules that write `state_action_value`;
            for choices, `action_value`.
        alpha_init: The first temperature. Higher explores more; scale it with the rewards.
        min_alpha: Its lower limit, which keeps some exploration to the end.
        max_alpha: Its upper limit, in case the target entropy cannot be reached.
        fixed_alpha: Keep it at `alpha_init`, and do not learn it.
        target_entropy: In nats; "auto" is minus the number of values in an action, and less where
            their range is narrower than -1 to 1, in which that much might not fit.
        target_entropy_weight: For choices, "auto" is this share of the entropy that the allowed
            ones would have if all were equally likely. More explores more.
        average_critics: For choices, go by the critics' mean, and not by the least of them, which
            shuns what has seldom been tried (Zhou et al. 2022, arXiv:2209.10081).
        policy_delay: Give `loss_actor` and `loss_alpha` in one step out of this many.
    """

    recipe_defaults = recipe_defaults("stochastic-actor-critic")
    tuned_defaults = staticmethod(tuned.for_sac)
    log_alpha: Tensor
    _has_target = True
    _critics_kind: type[Critics] | None = None
    _entropy_of_a_value = -1.0  # in nats, for each value of an action from -1 to 1

    @checked
    def __init__(
        self,
        actor_network: Module,
        qvalue_network: nn.Module | list[Module],
        *,
        alpha_init: Positive = 1.0,
        min_alpha: Positive | None = None,
        max_alpha: Positive | None = None,
        fixed_alpha: bool = False,
        target_entropy: float | Literal["auto"] = "auto",
        target_entropy_weight: Annotated[float, Interval(ge=0, le=1)] = 0.5,
        average_critics: bool = False,
        policy_delay: Period = 1,
        **options: Any,
    ) -> None:
        critics = as_ensemble(qvalue_network, options.get("side"), kind=self._critics_kind)
        super().__init__(actor_network, critics, **options)
        self._of_choices = isinstance(critics, ChoiceCritics)
        self.target_entropy_weight, self.average_critics = target_entropy_weight, average_critics
        if average_critics and not self._of_choices:
            raise UsageError("average_critics is for choices, and these actions are continuous")
        if not (min_alpha or 0) <= alpha_init <= (max_alpha or math.inf):
            raise UsageError(
                f"alpha_init = {alpha_init} must lie from min_alpha = {min_alpha} to "
                f"max_alpha = {max_alpha}"
            )
        self.actor_network = stochastic(actor_network, self)
        self.qvalue_network = critics
        if self._has_target:
            self.target_qvalue_network = self.make_target(self.qvalue_network)
        device = next(self.qvalue_network.parameters()).device
        start = torch.tensor(math.log(alpha_init), device=device)
        self.log_alpha = nn.Parameter(start, requires_grad=not fixed_alpha)
        self._limits = [x and math.log(x) for x in (min_alpha, max_alpha)]
        bounds = getattr(actor_network, "range", None)
        if target_entropy == "auto" and isinstance(bounds, Range):
            narrowing = bounds.radius.log().clamp(max=0)
            target_entropy = float((narrowing + self._entropy_of_a_value).sum())
        self.target_entropy, self.policy_delay = target_entropy, policy_delay

    def terms(self, steps: Transitions) -> dict[str, Tensor]:
        critics = self.qvalue_network
        if self._of_choices:
            check_choices(steps)
        with torch.no_grad():
            alpha = self.log_alpha.exp()
            ahead = self.actor_network.get_dist(steps.by_agent(steps.next))
            action, next_log_prob = self._draw(ahead, steps)
            if ("next", "acted") in steps.batch:  # one who waits draws nothing
                next_log_prob = next_log_prob * steps.batch["next", "acted"].reshape(-1)
        fit = self._fit_critics(steps, action, alpha * next_log_prob)
        terms, dist = fit.terms | {"alpha": alpha}, None
        if self.actor_due:
            dist = self.actor_network.get_dist(steps.by_agent(steps.now))
            action, log_prob = self._draw(dist, steps)
            value = self._value(critics, fit.state, action, self._pool)
            terms["loss_actor"] = steps.policy_mean(alpha * log_prob - value)
            factor, log_prob = self._temperature_parts(log_prob.detach(), next_log_prob)
            terms["entropy"] = -steps.policy_mean(log_prob)
            if self.log_alpha.requires_grad:
                wanted = self._wanted_entropy(steps, action)
                terms["loss_alpha"] = factor * steps.policy_mean(-wanted - log_prob)
        return terms | self._further_terms(steps, fit, dist, ahead)

    def _fit_critics(self, steps: Transitions, next_action: Tensor, penalty: Tensor) -> Fit:
        """Regress the critics on their target. `penalty` is `alpha * log p(next_action)`."""
        critics, slow = self.qvalue_network, self.target_qvalue_network
        with torch.no_grad():
            value = self._value(slow, slow.encode(steps.next), next_action, _least, self._subset())
            target = steps.target(value - penalty)
        state = critics.encode(steps.now)
        values = critics.score(state, steps.action)
        return Fit(self.td_loss(steps, values, target), state, values)

    def _draw(self, policy: Any, steps: Transitions) -> tuple[Tensor, Tensor]:
        """An action and its log-probability. For choices, their probabilities and the mean log."""
        if self._of_choices:
            return steps.flat(policy.probs), -steps.flat(policy.entropy())
        action = policy.rsample()
        shape = action.shape[:2] if steps.of_team else steps.reward.shape
        return steps.flat(action), steps.flat(log_density(policy, action, shape))

    def _value(
        self,
        critics: Any,
        state: object,
        drawn: Tensor,
        pool: Callable[[Tensor], Tensor],
        members: Tensor | None = None,
    ) -> Tensor:
        """The critics' pooled value of what `_draw` gave. The gradient reaches only `drawn`."""
        if not self._of_choices:
            return pool(critics.score(state, drawn, members=members, frozen=True))
        with torch.no_grad():
            values = critics.score_all(state, members=members, drawn=drawn)
        return (drawn * (values.mean(0) if self.average_critics else pool(values))).sum(-1)

    def _wanted_entropy(self, steps: Transitions, drawn: Tensor) -> Tensor | float:
        if self.target_entropy != "auto":
            return self.target_entropy
        if not self._of_choices:
            return self._entropy_of_a_value * drawn.shape[1:].numel()
        if "action_mask" not in steps.now:
            return self.target_entropy_weight * math.log(drawn.shape[-1])
        allowed = steps.now["action_mask"].sum(-1)
        return self.target_entropy_weight * allowed.where(allowed > 0, drawn.shape[-1]).log()

    def _subset(self) -> Tensor | None:
        """The indices of the critics that make the target, or None for all."""
        return None

    def _pool(self, values: Tensor) -> Tensor:
        """The value that the actor climbs, given `[critics, steps]` values."""
        return values.min(0).values

    def _temperature_parts(self, log_prob: Tensor, next_log_prob: Tensor) -> tuple[Tensor, Tensor]:
        """What multiplies the excess entropy in `loss_alpha`, and what that is measured on."""
        return self.log_alpha, log_prob

    def _further_terms(
        self, steps: Transitions, fit: Fit, policy: Distribution | None, next_policy: Distribution
    ) -> dict[str, Tensor]:
        """The terms that a variant adds. `policy` is None in a step that skips the actor."""
        return {}

    @torch.no_grad()
    def after_step(self) -> None:
        super().after_step()
        if self._limits != [None, None]:
            self.log_alpha.clamp_(*self._limits)
