"""What the losses share: the temporal-difference error, target networks and the step count."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import torch
from annotated_types import Interval
from tensordict import NestedKey, TensorDict, TensorDictBase, unravel_key
from torch import Tensor, nn
from torch.nn import functional

from rl_core import Module, Options, Side, UsageError, checked
from rl_core.batch import MASK_KEYS
from rl_offpolicy._torch import lerp_all
from rl_offpolicy._transitions import Transitions

Distance = Literal["l1", "l2", "smooth_l1"]
Period = Annotated[int, Interval(ge=1, le=10**9)]
Tau = Annotated[float, Interval(gt=0, le=1)]
Positive = Annotated[float, Interval(gt=0, le=1e6)]
NotNegative = Annotated[float, Interval(ge=0, le=1e6)]
_Network = TypeVar("_Network", bound=nn.Module)
_DISTANCES: dict[str, Callable[..., Tensor]] = {
    "l1": functional.l1_loss,
    "l2": functional.mse_loss,
    "smooth_l1": functional.smooth_l1_loss,
}
ROW_KEYS: tuple[NestedKey, ...] = (*MASK_KEYS[1:], "priority_weight", "steps_to_next_obs")
"""The entries that a sample has once for a row, whatever its agents."""
REPLAY_DEFAULTS: dict[str, dict[str, Any]] = {
    "collector": {"steps": 8},
    "buffer": {"name": "replay", "batch_size": 256},
    "storage": {"name": "tensor", "max_size": 1_000_000},
    "sampler": {"name": "random"},
    # One norm over actor and critics would let the critics' large errors stall the actor.
    "optimizer": {"max_grad_norm": None, "eps": 1e-8},
}


def recipe_defaults(module: str, learner: str = "off-policy", **options: Any) -> dict[str, Any]:
    """The other tables' defaults, so that naming a loss is enough in a recipe."""
    if learner == "off-policy":
        options["init_random_frames"] = 1000
    return {**REPLAY_DEFAULTS, "module": {"name": module, **options}, "learner": {"name": learner}}


def keys_of_steps(inputs: Sequence[NestedKey]) -> list[NestedKey]:
    """The keys that `Transitions` reads of one agent or team, given its networks' inputs."""
    now = [*inputs, "acted", "present"]
    following = (unravel_key(("next", key)) for key in [*now, "reward", "terminated"])
    return [*now, "action", "mask", *following]


def _actors_of_others(keys: Sequence[NestedKey], side: Side | None) -> dict[str, Module]:
    """The policies of the teams whose actions are among `keys`."""
    teams = [str(key[1]) for key in keys if key[:1] == ("others",) and key[2:3] == ("action",)]
    actors = getattr(side.module, "actor_network", {}) if side and teams else {}
    for team in teams:
        if team not in actors or "is_init" in actors[team].in_keys:
            raise UsageError(
                f"the critic reads the actions of the team {team!r}, which the loss foresees only "
                "from an actor with no memory, in its `side`; set module.critic_sees = 'team'"
            )
    return {team: actors[team] for team in teams}


def _layout(network: nn.Module) -> list[nn.Module | Tensor]:
    """Its layers and weights, by which to tell whether any were added or replaced."""
    return [*network.modules(), *network.parameters()]


class OffPolicyLoss(nn.Module):
    """A loss on single transitions, whose targets come from slow copies of its networks.

    To write one, pass your networks to this constructor, keep them as attributes, copy those that
    need a target with `make_target`, and write `terms`.

    Args:
        networks: The TensorDict modules that it runs, whose `in_keys` say what replay must store.
        side: For a team, its side. A critic that reads other teams' actions is given their next
            ones by their own policies.
        gamma: The discount. Rewards count for about `1 / (1 - gamma)` steps ahead.
        loss_function: The distance from a Q-value to its target. Only "l2" learns the mean return;
            the others lean to the median, and so overlook rare, large rewards.
        tau: The share of the way that a target network moves to its source in an update.
            Less is steadier, and slower to spread new values.
        target_update_interval: How many optimiser steps pass between those updates.
    """

    recipe_defaults: ClassVar[dict[str, Any]] = {
        **REPLAY_DEFAULTS,
        "learner": {"name": "off-policy"},
    }
    extra_keys: ClassVar[Sequence[NestedKey]] = ()
    """Other entries to store, and to put in `steps.now` and `steps.next` if a batch has them."""
    _unused_options: ClassVar[Mapping[str, str]] = {}
    """The options of this class that a subclass would ignore, each with the reason to refuse it."""
    _steps: Tensor

    @checked
    def __init__(
        self,
        *networks: Module,
        side: Side | None = None,
        gamma: Annotated[float, Interval(ge=0, le=1)] = 0.99,
        loss_function: Distance = "l2",
        tau: Tau = 0.005,
        target_update_interval: Period = 1,
    ) -> None:
        super().__init__()
        self.gamma, self.loss_function = gamma, loss_function
        self.tau, self.target_update_interval = tau, target_update_interval
        for name, reason in self._unused_options.items():
            if getattr(self, name) != Options(OffPolicyLoss)[name].default:
                raise UsageError(f"{type(self).__name__} {reason}, and takes no {name}")
        self.policy_delay = 1
        keys = [*self.extra_keys, *(key for network in networks for key in network.in_keys)]
        keys.append("action_mask")
        self._other_actors = _actors_of_others(keys, side)  # a dict, so they are not trained
        self._others_inputs = [
            unravel_key(("next", "others", team, key))
            for team, actor in self._other_actors.items()
            for key in actor.in_keys
        ]
        self._inputs = [key for key in dict.fromkeys(keys) if key != "action"]
        # Each target network with its source, and the source's layout when it was copied.
        self._pairs: list[tuple[nn.Module, nn.Module, list[nn.Module | Tensor]]] = []
        self._pair_tensors()
        self.register_buffer("_steps", torch.zeros((), dtype=torch.int64), persistent=False)
        # This stays 0 unless the actor is delayed, so that a compiled update can be replayed.
        self._since_actor = 0

    @property
    def in_keys(self) -> list[NestedKey]:
        """Every entry that the loss may read."""
        return [*keys_of_steps(self._inputs), *ROW_KEYS, *self._others_inputs]

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        if self._other_actors:
            td = self._with_others_next_actions(td)
        steps = Transitions(td, self._inputs, self.gamma)
        return TensorDict({"count": steps.count, **self.terms(steps)})

    @torch.no_grad()
    def _with_others_next_actions(self, td: TensorDictBase) -> TensorDictBase:
        td = td.copy()
        for team, actor in self._other_actors.items():
            seen = td["next", "others", team].select(*actor.in_keys, strict=False)
            shape = next(iter(seen.values(True, True))).shape[: td.ndim + 1]
            inputs = seen.apply(lambda x: x.nan_to_num(), batch_size=shape)
            td["next", "others", team, "action"] = actor(inputs)["action"]
        return td

    def terms(self, steps: Transitions) -> dict[str, Tensor]:
        """The `loss_*` entries to minimise, and detached metrics. Average with `steps.mean`.

        One optimiser descends the sum, so each loss must reach only the weights that it is for.
        """
        raise NotImplementedError(f"{type(self).__name__} must define terms(self, steps)")

    @property
    def actor_due(self) -> bool:
        """Whether this is the one step in `policy_delay` that trains the actor."""
        return self._since_actor == 0

    def td_loss(self, steps: Transitions, values: Tensor, target: Tensor) -> dict[str, Tensor]:
        """`loss_qvalue`, `td_error` and `pred_value`, for `[steps]` values and their target.

        For `[critics, steps]` values, the critics' losses are summed.
        """
        if values.shape[-1:] != steps.reward.shape or target.shape != steps.reward.shape:
            raise UsageError(
                f"the values have shape {list(values.shape)} and the target {list(target.shape)}; "
                f"expected {list(steps.reward.shape)}, one for each step"
            )
        target = target.detach() if target.requires_grad else target
        seen, distance = values.detach(), _DISTANCES[self.loss_function]
        error, wanted = (seen - target).abs_(), target
        if values.ndim > 1:
            seen, error, wanted = seen[0], error.amax(0), target.expand_as(values)
        if values.ndim > 1 or steps.weighted:
            loss = steps.mean(distance(values, wanted, reduction="none"))
        else:
            loss = distance(values, wanted)
        return {
            "loss_qvalue": loss,
            "td_error": steps.per_step(error),
            "pred_value": steps.mean(seen),
        }

    def make_target(self, source: _Network) -> _Network:
        """A copy of `source` that `after_step` moves towards it. Keep it as an attribute."""
        if any(map(nn.parameter.is_lazy, source.parameters())):
            raise UsageError("a network still has lazy layers; call it once before making the loss")
        target = copy.deepcopy(source).requires_grad_(False).eval()
        self._pairs.append((target, source, _layout(source)))
        self._pair_tensors()
        return target

    def after_batch(self, metrics: Mapping[str, float]) -> None:
        """Call this after each batch's updates: it gives the targets any layers that are new."""
        self._follow_sources()
        self._since_actor = int(self._steps) % self.policy_delay if self.policy_delay > 1 else 0

    def _load_from_state_dict(self, *args: Any, **options: Any) -> None:
        self._follow_sources()
        super()._load_from_state_dict(*args, **options)

    @torch.no_grad()
    def _follow_sources(self) -> None:
        """Copy anew each source whose layers have changed. Old weights keep their lag."""
        for target, source, layout in self._pairs:
            if list(map(id, layout)) == list(map(id, now := _layout(source))):
                continue
            lagging = dict(zip(self._source_weights, self._target_weights, strict=True))
            vars(target).clear()  # in place, since a subclass keeps it under a name of its own
            vars(target).update(copy.deepcopy(vars(source), {id(source): target}))
            target.requires_grad_(False).eval()
            for copied, weight in zip(target.parameters(), source.parameters(), strict=True):
                copied.copy_(lagging.get(weight, weight))
            layout[:] = now
            self._pair_tensors()

    def _pair_tensors(self) -> None:
        """List the weights that `after_step` moves, and the buffers that it copies."""
        self._target_weights: list[Tensor] = []
        self._source_weights: list[Tensor] = []
        self._statistics: list[tuple[nn.Module, nn.Module, str]] = []
        for target, source, layout in self._pairs:
            self._target_weights.extend(target.parameters())
            self._source_weights.extend(x for x in layout if isinstance(x, Tensor))
            saved = source.state_dict().keys() & target.state_dict().keys()
            for path, _ in source.named_buffers():
                if path in saved:  # by name, since `.to()` replaces buffers
                    owner, _, key = path.rpartition(".")
                    pair = target.get_submodule(owner), source.get_submodule(owner)
                    self._statistics.append((*pair, key))

    @torch.no_grad()
    def after_step(self) -> None:
        """Call this after each optimiser step: it moves the targets, and times a delayed actor."""
        self._steps.add_(1)
        if self.policy_delay > 1:
            self._since_actor = (self._since_actor + 1) % self.policy_delay
        due: Any = (
            self.target_update_interval == 1 or self._steps % self.target_update_interval == 0
        )
        if due is not True and due.is_cpu and not torch.compiler.is_compiling():
            due = bool(due)
        if due is not False:  # a graph or a device takes a step of 0, and so needs no branch
            lerp_all(self._target_weights, self._source_weights, self.tau * due)
            for target, source, key in self._statistics:
                old, new = getattr(target, key), getattr(source, key)
                old.copy_(new if due is True else new.where(due, old))

    def get_extra_state(self) -> Tensor:
        return self._steps.to("cpu", copy=True)

    def set_extra_state(self, state: Tensor) -> None:
        self._steps.copy_(state)
        self._since_actor = int(state) % self.policy_delay
