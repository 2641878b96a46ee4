"""What every policy-gradient loss does around its own objective."""

from typing import Annotated, Any, Literal, NamedTuple

import torch
from annotated_types import Interval
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor

from rl_core import Module, Policy, UsageError, checked
from rl_objectives import _policies, _terms
from rl_objectives._reading import Keyed, KeyMap, blank, blank_inputs, listed, read, read_mask

Coefficient = Annotated[float, Interval(ge=0, le=1e6)]
Entries = dict[str, Tensor]


class Steps(NamedTuple):
    """A minibatch as an objective sees it. The tensors share one shape, with no trailing 1."""

    td: TensorDictBase
    dist: Any
    log_prob: Tensor
    advantage: Tensor
    mask: Tensor | None

    def real(self, x: Any, fill: int = 0) -> Any:
        return x if self.mask is None else blank(x, self.mask, fill)

    def mean(self, x: Tensor) -> Tensor:
        """A metric: the detached mean over the real steps."""
        x = x.detach()
        return _terms.mean(x if x.is_floating_point() else x.float(), self.mask)


class PolicyLoss(Keyed):
    """A policy objective with an entropy bonus.

    Args:
        actor_network: The policy.
        entropy_bonus: Measure the entropy, and reward it.
        entropy_coeff: The weight of that reward.
        normalize_advantage: Standardise the advantages of each minibatch.
        normalize_advantage_exclude_dims: Axes of `advantage` whose entries are standardised
            apart; -2 is the agent axis.
        reduction: How the `loss_*` entries are reduced over steps.
        keys: Other keys for the entries, as `set_keys` takes them.
    """

    @checked
    def __init__(
        self,
        actor_network: Policy,
        *,
        entropy_bonus: bool = True,
        entropy_coeff: Coefficient = 0.01,
        normalize_advantage: bool = False,
        normalize_advantage_exclude_dims: tuple[int, ...] = (),
        reduction: Literal["mean", "sum", "none"] = "mean",
        keys: KeyMap | None = None,
    ) -> None:
        super().__init__(actor_network, keys)
        self.actor_network = actor_network
        self.entropy_bonus = entropy_bonus
        self.entropy_coeff = entropy_coeff
        self.normalize_advantage = normalize_advantage
        self.normalize_advantage_exclude_dims = normalize_advantage_exclude_dims
        self.reduction = reduction
        self._network_keys: list[NestedKey] = list(actor_network.in_keys)

    @property
    def in_keys(self) -> list[NestedKey]:
        """Every entry that the loss may read. Some, such as `mask`, may be absent."""
        keys = self.tensor_keys
        own = [*listed(keys.action), *listed(keys.sample_log_prob), keys.ref_log_prob]
        own += [keys.advantage, keys.value, keys.value_target, keys.mask, ("collector", "mask")]
        return list(dict.fromkeys([*self._network_keys, *self.actor_network.out_keys, *own]))

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        keys = self.tensor_keys
        advantage = self._read_advantage(td)
        if advantage.ndim <= td.ndim or advantage.shape[-1] != 1:
            raise UsageError(
                f"{keys.advantage!r} has shape {list(advantage.shape)}, "
                f"expected {[*advantage.shape[: max(td.ndim, advantage.ndim - 1)], 1]}"
            )
        mask = read_mask(td, keys.mask, advantage.shape[:-1])
        inputs = blank_inputs(td, self._network_keys, mask)
        dist = self.actor_network.get_dist(self._with_stored(inputs, td, mask))
        log_prob = _policies.action_log_prob(dist, td, keys, mask)
        if log_prob.shape != advantage.shape[:-1]:
            raise UsageError(
                f"{keys.advantage!r} has shape {list(advantage.shape)}, but the log-probability "
                f"of {keys.action!r} has {list(log_prob.shape)}; expected {[*log_prob.shape, 1]}"
            )
        if mask is not None:
            advantage = blank(advantage, mask)
        if self.normalize_advantage:
            advantage = _terms.standardize(
                advantage,
                None if mask is None else mask.unsqueeze(-1),
                self.normalize_advantage_exclude_dims,
            )
        steps = Steps(td, dist, log_prob, advantage.squeeze(-1), mask)
        out = {**self._objective(steps), **self._critic(steps, inputs), **self._entropy(steps)}
        return TensorDict({**out, "count": self._count(steps)})

    def _objective(self, steps: Steps) -> Entries:
        """`loss_objective`, and the metrics that go with it."""
        raise NotImplementedError

    def _critic(self, steps: Steps, inputs: TensorDictBase) -> Entries:
        return {}

    def _entropy(self, steps: Steps) -> Entries:
        if not self.entropy_bonus:
            return {}
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.entropy_coeff != 0):
            entropy = _policies.entropy(steps.dist)
        loss = self._reduce(entropy, steps) * -self.entropy_coeff
        return {"loss_entropy": loss, "entropy": steps.mean(entropy)}

    def _read_advantage(self, td: TensorDictBase) -> Tensor:
        if self.tensor_keys.advantage not in td:
            raise UsageError(
                f"the batch has no entry {self.tensor_keys.advantage!r}; "
                "run an estimator such as GAE on it first"
            )
        return td[self.tensor_keys.advantage].detach()

    def _with_stored(self, inputs: Any, td: TensorDictBase, mask: Tensor | None) -> Any:
        """Add what the policy stored as it acted, such as an action's value before a tanh."""
        keys = self.tensor_keys
        for key in self.actor_network.out_keys:
            if key in td and key != keys.value and key not in inputs:
                inputs.set(key, td[key] if mask is None else blank(td[key], mask))
        return inputs

    def _log_ratio(self, steps: Steps) -> Tensor:
        old = _policies.stored_log_prob(steps.td, self.tensor_keys, steps.log_prob.shape)
        return steps.real(steps.log_prob - old)

    def _reduce(self, loss: Tensor, steps: Steps) -> Tensor:
        if self.reduction == "mean":
            return _terms.mean(loss, steps.mask)
        return steps.real(loss).sum() if self.reduction == "sum" else steps.real(loss)

    def _count(self, steps: Steps) -> Tensor:
        if steps.mask is not None:
            return steps.mask.sum()
        return steps.log_prob.new_full((), steps.log_prob.numel(), dtype=torch.int64)


class ActorCriticLoss(PolicyLoss):
    """The same, with a critic that learns `value_target`.

    Args:
        critic_network: Writes `state_value`. Without one there is no `loss_critic`.
        critic_coeff: The weight of the critic's loss.
        loss_critic_type: The distance from value to target.
        clip_value: How far a value may move from the stored `state_value` before the loss stops
            rewarding the move.
    """

    @checked
    def __init__(
        self,
        actor_network: Policy,
        critic_network: Module | None = None,
        *,
        critic_coeff: Coefficient = 1.0,
        loss_critic_type: Literal["l1", "l2", "smooth_l1"] = "smooth_l1",
        clip_value: Annotated[float, Interval(gt=0)] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(actor_network, **options)
        self.critic_network = critic_network
        self.critic_coeff = critic_coeff
        self.loss_critic_type = loss_critic_type
        self.clip_value = clip_value
        if critic_network is not None:
            self._network_keys = list(dict.fromkeys([*self._network_keys, *critic_network.in_keys]))

    def _critic(self, steps: Steps, inputs: TensorDictBase) -> Entries:
        if self.critic_network is None:
            return {}
        keys, shape = self.tensor_keys, (*steps.log_prob.shape, 1)
        if keys.value not in inputs:  # else a trunk shared with the actor has just written it
            inputs = self.critic_network(inputs)
        value = read(inputs, keys.value, shape).squeeze(-1)
        target = steps.real(read(steps.td, keys.value_target, shape).detach().squeeze(-1))
        out = {"explained_variance": _terms.explained_variance(value, target, steps.mask)}
        if self.clip_value is None:
            loss = _terms.value_loss(value, target, self.loss_critic_type)
        else:
            old = steps.real(read(steps.td, keys.value, shape).detach().squeeze(-1))
            loss, clipped = _terms.clipped_value_loss(
                value, old, target, self.loss_critic_type, self.clip_value
            )
            out["value_clip_fraction"] = steps.mean(clipped)
        loss = self._reduce(loss, steps)
        return {"loss_critic": loss if self.critic_coeff == 1 else loss * self.critic_coeff, **out}
