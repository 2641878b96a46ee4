"""How the losses read a batch: flat, with shapes checked, under a mask and importance weights."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from rl_core import Module, UsageError
from rl_core.batch import SHARED_KEYS, blank, real_steps
from rl_offpolicy._replay.rows import name


def read(td: TensorDictBase, key: str, shape: Sequence[int] | None = None, at: str = "") -> Any:
    """The entry `key`, which must exist and have exactly `shape`: nothing broadcasts."""
    value = td.get(key, None)
    if value is None:
        raise UsageError(f"the batch has no entry {name(at + key)}")
    if shape is not None and value.shape != shape:
        raise UsageError(f"{name(at + key)} has shape {list(value.shape)}, expected {list(shape)}")
    return value


def present_next(td: TensorDictBase) -> Tensor:
    """Which agents count when `next` is valued. One whose episode was only truncated does."""
    following = td["next"]
    staying = ~following["terminated"].bool()
    present = staying.where(td["mask"], following.get("mask", torch.zeros_like(staying)))
    return present | (following["present"] & staying) if "present" in following else present


def by_row(td: TensorDictBase, agents: int) -> TensorDictBase:
    """A team's flat steps, with an axis of agents again in all but the shared entries."""
    rows = [td.shape[0] // agents]
    own: Any = td.exclude(*SHARED_KEYS).apply(
        lambda x: x.unflatten(0, (-1, agents)), batch_size=rows, filter_empty=False
    )
    for key in (key for key in SHARED_KEYS if key in td):
        own.set(key, td[key][::agents])
    return own


class Transitions:
    """A batch's steps along one axis, as `OffPolicyLoss.terms` gets them.

    In a team's batch, each agent's step is one of them, and the agents vary fastest. Each has the
    global `state` and the `others`. Masked steps hold harmless values and weigh nothing.

    Attributes:
        batch: The steps as they came, for a network that needs them in sequence.
        now: The networks' inputs, as a TensorDict that may be written to.
        next: The networks' inputs after the step.
        action: `[steps, *shape]`.
        reward: `[steps]`; with n-step returns, the discounted sum.
        terminated: `[steps]`.
        discount: What `next` is discounted by: gamma, or with n-step returns its power for each.
    """

    def __init__(self, td: TensorDictBase, inputs: Sequence[NestedKey], gamma: float) -> None:
        self.batch, following = td, read(td, "next")
        reward = read(following, "reward", at="next.")
        self.shape = reward.shape[:-1] if reward.ndim == td.ndim + 2 else td.shape
        column = (*self.shape, 1)
        self.reward: Tensor = read(following, "reward", column, "next.").reshape(-1)
        self.terminated: Tensor = read(following, "terminated", column, "next.").reshape(-1).bool()
        action = read(td, "action")
        self.action: Tensor = action.detach() if action.requires_grad else action
        self.now = td.select(*inputs, strict=False)
        self.next: TensorDictBase = following.select(*inputs, strict=False)
        if len(self.shape) != 1:
            self.action = self.action.reshape(-1, *self.action.shape[len(self.shape) :])
            self.now, self.next = self._flat(self.now), self._flat(self.next)

        self.discount: Tensor | float = gamma
        if "steps_to_next_obs" in td:
            self.discount = gamma ** self._per_agent("steps_to_next_obs", (*td.shape, 1))
        weight = self._per_agent("priority_weight", td.shape) if "priority_weight" in td else None
        self._real = real = real_steps(td, self.shape)
        if real is not None:
            self._real = real = real.reshape(-1)
            self._blank(real, "mask" in inputs)
        self._acted = read(td, "acted", column).reshape(-1) if "acted" in td else None
        if weight is not None:
            weight = weight if real is None else weight.where(real, 0)
            self.count = weight.sum()
        elif real is not None:
            weight, self.count = real.to(self.reward), real.sum()
        else:
            self.count = torch.full((), self.shape.numel(), device=self.reward.device)
        self._weights = None if weight is None else weight / weight.sum().clamp(min=1e-38)

    def _flat(self, td: TensorDictBase) -> TensorDictBase:
        if td.shape == self.shape:
            return td.reshape(-1)
        if keys := [key for key in SHARED_KEYS if key in td]:
            agents, last = self.shape[-1], td.ndim - 1
            shared: Any = td.select(*keys).apply(
                lambda x: x.flatten(0, last).repeat_interleave(agents, 0),
                batch_size=[self.shape.numel()],
            )
            return self._flat(td.exclude(*keys)).update({} if shared is None else shared)
        for key, value in td.items(True, True):
            if value.shape[: len(self.shape)] != self.shape:
                raise UsageError(
                    f"{name(key)} has shape {list(value.shape)}, but 'next.reward' has "
                    f"{[*self.shape, 1]}; in a team, this loss reads only each agent's own entries "
                    "and 'state'"
                )
        return td.apply(
            lambda x: x.flatten(0, td.ndim), batch_size=[self.shape.numel()], filter_empty=False
        )  # type: ignore[return-value]

    def _per_agent(self, key: str, shape: Sequence[int]) -> Tensor:
        """An entry that the buffer gives once for a row, repeated for each of the row's agents."""
        values = read(self.batch, key, shape).reshape(-1).to(self.reward)
        return values.repeat_interleave(self.shape[-1]) if self.of_team else values

    def _blank(self, real: Tensor, reads_mask: bool) -> None:
        if not self.of_team or "mask" not in self.batch:
            self.now, self.next = blank(self.now, real), blank(self.next, real)
        else:  # a critic or a mixer that sees the whole team must know who is there
            here = self.batch["mask"]
            here = here | self.batch["present"] if "present" in self.batch else here
            here, ahead = here.reshape(-1, 1), present_next(self.batch).reshape(-1, 1)
            self.now = self._blank_team(self.now, here)
            self.next = self._blank_team(self.next, ahead)
            if reads_mask:
                self.now["mask"], self.next["mask"] = here, ahead
        self.action, self.reward = blank(self.action, real), blank(self.reward, real)
        self.discount = blank(self.discount, real)

    def _blank_team(self, td: TensorDictBase, present: Tensor) -> TensorDictBase:
        """Blank each absent agent's entries, and the shared ones only where no agent is there."""
        anyone = present.view(self.shape).any(-1, keepdim=True).expand(self.shape).reshape(-1)
        blanked = blank(td.exclude(*SHARED_KEYS), present[:, 0])
        for key in (key for key in SHARED_KEYS if key in td):
            blanked.set(key, blank(td[key], anyone))
        return blanked

    def by_agent(self, td: TensorDictBase) -> TensorDictBase:
        """`now` or `next` as a policy meets it when it acts: for a team, as `[rows, agents]`."""
        return td.reshape(-1, self.shape[-1]) if self.of_team else td

    def flat(self, x: Tensor) -> Tensor:
        """What a network has made of `by_agent`'s steps, along one axis again."""
        return x.flatten(0, 1) if self.of_team else x

    def run(self, network: Module, td: TensorDictBase) -> Any:
        """A network's outputs for `now` or `next`, by key. It may mix a team's agents."""
        outputs = network(self.by_agent(td))
        if not self.of_team:
            return outputs
        return {key: self.flat(outputs[key]) for key in network.out_keys}

    @property
    def of_team(self) -> bool:
        """Whether the batch has an axis of agents."""
        return self.shape != self.batch.shape

    @property
    def weighted(self) -> bool:
        """Whether masks or importance weights make `mean` differ from a plain mean."""
        return self._weights is not None

    def target(self, next_value: Tensor) -> Tensor:
        """`r + discount * next_value`, or `r` alone where the episode terminated."""
        if next_value.shape[-1:] != self.reward.shape:
            raise UsageError(
                f"the next value has shape {list(next_value.shape)}, expected "
                f"{list(self.reward.shape)}, one for each step"
            )
        ended = self.terminated if self._real is None else self.terminated | ~self._real
        ahead = next_value.masked_fill(ended, 0)
        if isinstance(self.discount, Tensor):
            return torch.addcmul(self.reward, self.discount, ahead)
        return torch.add(self.reward, ahead, alpha=self.discount)

    def mean(self, x: Tensor) -> Tensor:
        """The weighted mean over the steps, which are the last axis, summed over any other."""
        if x.shape[-1:] != self.reward.shape:
            raise UsageError(
                f"cannot average shape {list(x.shape)}: the last axis must be the "
                f"{len(self.reward)} steps"
            )
        if self._weights is not None:
            return (x * self._weights).sum()
        return x.mean() if x.ndim == 1 else x.mean(-1).sum()

    def policy_mean(self, x: Tensor) -> Tensor:
        """The mean over the policy's decisions, which leaves out steps whose `acted` is false."""
        if self._acted is None:
            return self.mean(x)
        return self.mean(x.where(self._acted, 0)) / self.mean(self._acted.to(x)).clamp(min=1e-38)

    def per_step(self, x: Tensor) -> Tensor:
        """One number for each step, in the batch's own shape; 0 where it is masked."""
        x = x if self._real is None else x.where(self._real, 0)
        return x if len(self.shape) == 1 else x.view(self.shape)


def check_choices(steps: Transitions) -> None:
    """Refuse a batch whose actions are not choices, or whose action mask is not in `next` too."""
    if steps.action.ndim != 1 or steps.action.is_floating_point():
        raise UsageError(
            f"'action' must be one index for each step, not {steps.action.dtype} of shape "
            f"{[*steps.shape, *steps.action.shape[1:]]}"
        )
    if "action_mask" in steps.now:
        read(steps.next, "action_mask", at="next.")
