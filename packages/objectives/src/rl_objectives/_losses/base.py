"""What every policy-gradient loss does around its own objective."""

from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import torch
from annotated_types import Interval
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor
from torch.distributions import Distribution

from rl_core import Module, Policy, UsageError, checked, optional
from rl_core.batch import blank
from rl_core.nn import Actor, Critic, is_unmodified
from rl_objectives import _scoring
from rl_objectives._losses import reductions, terms
from rl_objectives._reading import (
    Keyed,
    KeyMap,
    blank_inputs,
    constant,
    listed,
    read,
    read_acted,
    read_mask,
)

Coefficient = Annotated[float, Interval(ge=0, le=1e6)]
Entries = dict[str, Tensor]


class Steps(NamedTuple):
    """A minibatch's numbers, which share one shape and are 0 in masked steps.

    Attributes:
        log_prob: The action's log-probability under the present policy.
        old_log_prob: That under the policy that acted; None for a loss that has no ratio.
        advantage: It is standardised, if the loss is set to do that.
        entropy: None unless there is an entropy bonus.
        mask: The steps that were the policy's decisions. Each mask is None if it would be all.
        every: The real steps, on all of which a critic learns.
        scored: The decisions that the policy was run on.
        td: The minibatch as it came.
        inputs: The networks' inputs, with all that the policy has written into them.
        dist: The present policy's distribution.
    """

    log_prob: Tensor
    old_log_prob: Tensor | None
    advantage: Tensor
    entropy: Tensor | None
    mask: Tensor | None
    every: Tensor | None
    scored: Tensor | None
    td: TensorDictBase
    inputs: TensorDictBase
    dist: Distribution

    @property
    def log_ratio(self) -> Tensor:
        """The log of the probability ratio; or the log-probability, if the loss has no ratio."""
        return self.log_prob if self.old_log_prob is None else self.log_prob - self.old_log_prob

    def real(self, x: Any, fill: int = 0) -> Any:
        """`x`, with `fill` in the steps that `mask` leaves out."""
        return x if self.mask is None else blank(x, self.mask, fill)

    def mean(self, x: Tensor) -> Tensor:
        """A metric: the detached mean over the real steps."""
        x = x.detach()
        return reductions.mean(x if x.is_floating_point() else x.float(), self.mask)


class PolicyLoss(Keyed):
    """A policy objective with an entropy bonus.

    Args:
        actor_network: The policy.
        entropy_bonus: Measure the entropy, and reward it.
        entropy_coeff: The weight of that reward. Raise it if the policy stops exploring too soon.
        normalize_advantage: Standardise the advantages of each minibatch, so that the size of
            a step does not depend on the scale of the rewards.
        normalize_advantage_exclude_dims: Axes of `advantage` whose entries are standardised
            apart; -2 is the agent axis.
        kl_to_ref_coeff: The weight of a KL penalty towards the policy that gave `ref_log_prob`.
        use_bias_correction_kl: Weigh that penalty by the ratio, which makes its gradient that of
            KL(policy || reference) (DeepSeek-AI 2025, arXiv:2512.02556).
        reduction: How the `loss_*` entries are reduced over steps.
        keys: Other keys for the entries, as `set_keys` takes them.
    """

    extra_keys: ClassVar[Sequence[NestedKey]] = ()
    """Other entries that a subclass reads, which the learner would otherwise leave out."""
    _weighs_by_ratio = True

    @staticmethod
    def tuned_defaults(spaces: Collection[str], recipe: Mapping[str, Any]) -> Mapping[str, Any]:
        """A deviation of 1 would explore little of a wide range, and only a narrow one's ends."""
        module = {"name": "actor-critic", "distribution": "tanh-normal"}
        return {"module": module} if "rescaled" in spaces else {}

    @checked
    def __init__(
        self,
        actor_network: Policy,
        *,
        entropy_bonus: bool = True,
        entropy_coeff: Coefficient = 0.01,
        normalize_advantage: bool = False,
        normalize_advantage_exclude_dims: tuple[int, ...] = (),
        kl_to_ref_coeff: Coefficient | None = None,
        use_bias_correction_kl: bool = False,
        reduction: Literal["mean", "sum", "none"] = "mean",
        keys: KeyMap | None = None,
    ) -> None:
        super().__init__(actor_network, keys)
        self.actor_network = actor_network
        self.entropy_bonus = entropy_bonus
        self.entropy_coeff = entropy_coeff
        self.normalize_advantage = normalize_advantage
        self.normalize_advantage_exclude_dims = normalize_advantage_exclude_dims
        self.kl_to_ref_coeff, self.use_bias_correction_kl = kl_to_ref_coeff, use_bias_correction_kl
        self.reduction = reduction
        self._actor_skips = optional.Module(actor_network).scores_only_acted
        # The policy also gets what it stored as it acted, such as an action's value before a tanh.
        self._network_keys: list[NestedKey] = [*actor_network.in_keys, *actor_network.out_keys]

    @property
    def in_keys(self) -> list[NestedKey]:
        """Every entry that the loss may read. Some, such as `mask`, may be absent."""
        keys = self.tensor_keys
        own = [*listed(keys.action), *listed(keys.sample_log_prob), keys.ref_log_prob]
        own += [keys.advantage, keys.value, keys.value_target, keys.mask, ("collector", "mask")]
        own += [keys.acted, keys.proximal_log_prob, "present"]
        return list(dict.fromkeys([*self._network_keys, *own, *self.extra_keys]))

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        steps = self._evaluate(td)
        out = {}
        if steps.old_log_prob is not None:
            out.update(reductions.ratio_metrics(steps.log_ratio, steps.scored))
        if steps.entropy is not None:
            out["loss_entropy"] = self._reduce(steps.entropy, steps) * -self.entropy_coeff
            out["entropy"] = steps.mean(steps.entropy)
        out |= self._policy_terms(steps) | self._kl_to_ref(steps)
        out |= _scoring.aux_losses(steps.dist)
        return TensorDict({**out, **self._critic_terms(steps), "count": self._count(steps)})

    def _evaluate(self, td: TensorDictBase) -> Steps:
        """Run the networks, and check that every entry has the shape that it should."""
        keys = self.tensor_keys
        advantage = self._read_advantage(td)
        shape = advantage.shape[:-1]
        if advantage.ndim <= td.ndim or advantage.shape[-1] != 1:
            raise UsageError(
                f"{keys.advantage!r} has shape {list(advantage.shape)}, "
                f"expected {[*advantage.shape[: max(td.ndim, len(shape))], 1]}"
            )
        mask = every = read_mask(td, keys.mask, shape)
        if (acted := read_acted(td, keys.acted, shape)) is not None:
            mask = acted if every is None else every & acted

        def masked(x: Any) -> Any:
            return x if mask is None else blank(x, mask)

        advantage = masked(advantage.squeeze(-1))
        if self.normalize_advantage:
            apart = self.normalize_advantage_exclude_dims
            advantage = reductions.standardize(advantage, mask, apart)
        inputs = blank_inputs(td, [key for key in self._network_keys if key != keys.value], every)
        scored = mask
        if self._actor_skips:
            scored = self._worth_scoring(advantage, mask)
            if scored is not None:
                inputs["acted"] = scored.unsqueeze(-1)
        dist = self.actor_network.get_dist(inputs)
        log_prob, entropy = _scoring.score(dist, td, keys, mask, self.entropy_bonus)
        if log_prob.shape != shape:
            raise UsageError(
                f"{keys.advantage!r} has shape {[*shape, 1]}, but the log-probability "
                f"of {keys.action!r} has {list(log_prob.shape)}; expected {[*log_prob.shape, 1]}. "
                "A distribution must sum over the action's own axes."
            )
        old = _scoring.ratio_base(td, keys, shape) if self._weighs_by_ratio else None
        if entropy is not None and entropy.shape != shape:
            raise UsageError(f"the entropy has shape {list(entropy.shape)}, expected {list(shape)}")
        log_prob, old, entropy = map(masked, (log_prob, old, entropy))
        if scored is not None and scored is not mask and old is not None:
            # The other steps keep their ratio of 1, and -log p is an estimate of their entropy.
            log_prob = log_prob.where(scored, old)
            entropy = None if entropy is None else entropy.where(scored, -old)
            scored = scored | ~scored.any()
        return Steps(log_prob, old, advantage, entropy, mask, every, scored, td, inputs, dist)

    def _worth_scoring(self, advantage: Tensor, mask: Tensor | None) -> Tensor | None:
        """The steps of `mask`, less any that are known not to affect the gradient."""
        return mask

    def objective(self, log_ratio: Tensor, advantage: Tensor) -> Tensor:
        """Each step's value to maximise. Override this to change the algorithm.

        The base class handles masks, normalisation, the entropy bonus, the critic and metrics.

        Args:
            log_ratio: The action's log-probability now, less that when it was taken; `[*steps]`.
            advantage: `[*steps]`, with no last axis of size 1. Both are 0 in masked steps.
        """
        return log_ratio.exp() * advantage

    def _policy_terms(self, steps: Steps) -> Entries:
        """`loss_objective`, and the losses and metrics that go with it."""
        return {"loss_objective": self._reduce(-self._gain(steps.log_ratio, steps), steps)}

    def _critic_terms(self, steps: Steps) -> Entries:
        """`loss_critic` and its metrics, for a loss that has a critic."""
        return {}

    def _kl_to_ref(self, steps: Steps) -> Entries:
        if not self.kl_to_ref_coeff:
            return {}
        reference = read(steps.td, self.tensor_keys.ref_log_prob, steps.log_prob.shape)
        kl = terms.kl_estimate(steps.real(reference.detach() - steps.log_prob))
        if self.use_bias_correction_kl:
            old = steps.log_prob.detach() if steps.old_log_prob is None else steps.old_log_prob
            kl = kl * (steps.log_prob - old).exp()
        penalty = self._reduce(kl, steps) * self.kl_to_ref_coeff
        return {"loss_kl_to_ref": penalty, "kl_to_ref": steps.mean(kl)}

    def _gain(self, log_ratio: Tensor, steps: Steps) -> Tensor:
        gain = self.objective(log_ratio, steps.advantage)
        if not isinstance(gain, Tensor) or gain.shape != log_ratio.shape:
            found = list(gain.shape) if isinstance(gain, Tensor) else repr(gain)
            raise UsageError(
                f"{type(self).__name__}.objective must return a value for each step, of shape "
                f"{list(log_ratio.shape)}, not {found}"
            )
        return gain

    def _read_advantage(self, td: TensorDictBase) -> Tensor:
        if self.tensor_keys.advantage not in td:
            raise UsageError(
                f"the batch has no entry {self.tensor_keys.advantage!r}; "
                "run an estimator such as GAE on it first"
            )
        return constant(td[self.tensor_keys.advantage])

    def _reduce(self, loss: Tensor, steps: Steps) -> Tensor:
        if self.reduction == "mean":
            return reductions.mean(loss, steps.mask)
        return steps.real(loss).sum() if self.reduction == "sum" else steps.real(loss)

    def _count(self, steps: Steps) -> Tensor:
        if steps.mask is not None:
            return steps.mask.sum()
        return steps.log_prob.new_full((), steps.log_prob.numel(), dtype=torch.int64)


class ActorCriticLoss(PolicyLoss):
    """A policy objective with an entropy bonus, and a critic that learns `value_target`.

    Args:
        critic_network: Writes `state_value`. Without one there is no `loss_critic`.
        critic_coeff: The weight of the critic's loss. Lower it if the critic drowns out the policy
            in a trunk that they share.
        loss_critic_type: The distance from value to target. Only "l2" learns the mean return; the
            others lean to the median, and so overlook rare, large rewards.
        clip_value: How far a value may move from the stored `state_value` before the loss stops
            rewarding the move.
    """

    _scales_values = False  # whether its critic normalises its targets

    @checked
    def __init__(
        self,
        actor_network: Policy,
        critic_network: Module | None = None,
        *,
        critic_coeff: Coefficient = 1.0,
        loss_critic_type: terms.Distance = "l2",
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
            self._scales_values = optional.Module(critic_network).value_scale is not None

    def before_batch(self, batch: TensorDictBase) -> None:
        """Tell a critic that normalises its values of the batch's targets."""
        if update := optional.Module(self.critic_network).update_value_statistics:
            targets = read(batch, self.tensor_keys.value_target).squeeze(-1)
            real = read_mask(batch, self.tensor_keys.mask, targets.shape)
            update(targets.flatten() if real is None else targets[real])

    def _critic_terms(self, steps: Steps) -> Entries:
        if self.critic_network is None:
            return {}
        if not self._actor_skips:  # or else a shared trunk has computed only the decisions
            steps = steps._replace(mask=steps.every)
        keys, outputs = self.tensor_keys, steps.inputs
        if keys.value not in outputs or not self._actor_values_as_critic():
            outputs = self.critic_network(outputs)
        scale = optional.Module(self.critic_network).value_scale if self._scales_values else None

        def column(td: TensorDictBase, key: NestedKey) -> Tensor:
            values = read(td, key, (*steps.log_prob.shape, 1)).squeeze(-1)
            return steps.real(values if scale is None else values / scale)

        value, target = column(outputs, keys.value), constant(column(steps.td, keys.value_target))
        out = {"explained_variance": reductions.explained_variance(value, target, steps.mask)}
        old, limit = None, self.clip_value
        if limit is not None:
            old = constant(column(steps.td, keys.value))
            out["value_clip_fraction"] = steps.mean((value - old).abs() > limit)
        loss = terms.value_loss(
            value, target, self.loss_critic_type, old_value=old, clip_value=limit
        )
        return {"loss_critic": self._reduce(loss, steps) * self.critic_coeff, **out}

    def _actor_values_as_critic(self) -> bool:
        """Whether a value that the actor has just written, from a shared trunk, is the critic's."""
        actor = getattr(self.actor_network, "actor_network", self.actor_network)
        critic: Any = self.critic_network
        if not isinstance(actor, Actor):
            return True
        same = is_unmodified(critic, Critic) and critic.encoder is actor.encoder
        return same and critic.network is actor.value_head
