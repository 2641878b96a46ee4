"""How the losses read a batch: flat, with shapes checked, under a mask and importance weights."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from rl_core import UsageError
from rl_offpolicy._replay.rows import name


def read(td: TensorDictBase, key: str, shape: Sequence[int] | None = None, at: str = "") -> Any:
    """The entry `key`, which must exist and have exactly `shape`: nothing broadcasts."""
    value = td.get(key, None)
    if value is None:
        raise UsageError(f"the batch has no entry {name(at + key)}")
    if shape is not None and value.shape != shape:
        raise UsageError(f"{name(at + key)} has shape {list(value.shape)}, expected {list(shape)}")
    return value


class Transitions:
    """A batch's steps along one axis. Masked ones hold zeros and weigh nothing.

    `now` and `next` hold the networks' inputs, and may be written to.
    """

    def __init__(self, td: TensorDictBase, inputs: Sequence[NestedKey], gamma: float) -> None:
        self.shape, following = td.shape, read(td, "next")
        column = (*td.shape, 1)
        self.reward = read(following, "reward", column, "next.").reshape(-1)
        self.terminated = read(following, "terminated", column, "next.").reshape(-1).bool()
        self.discount: Tensor | float = gamma
        if "steps_to_next_obs" in td:
            self.discount = gamma ** read(td, "steps_to_next_obs", column).reshape(-1).to(
                self.reward
            )
        action = read(td, "action")
        self.action = action.detach() if action.requires_grad else action
        self.now: Any = td.select(*inputs, strict=False)
        self.next: Any = following.select(*inputs, strict=False)
        if td.ndim != 1:
            self.action = self.action.reshape(-1, *self.action.shape[td.ndim :])
            self.now, self.next = self.now.reshape(-1), self.next.reshape(-1)

        real = read(td, "mask", column).reshape(-1).bool() if "mask" in td else None
        if "collector" in td and "mask" in td["collector"]:
            padding = read(td["collector"], "mask", td.shape, "collector.").reshape(-1)
            real = padding if real is None else real & padding
        weight = None
        if "priority_weight" in td:
            weight = read(td, "priority_weight", td.shape).reshape(-1).to(self.reward)
        if real is None:
            self.count = torch.full((), td.shape.numel(), device=self.reward.device)
        else:
            self.count = real.sum()
            weight = real.to(self.reward) if weight is None else weight.where(real, 0)
            self._blank(real)
        self.real, self.weighted = real, weight is not None
        self._share = None if weight is None else weight / weight.sum().clamp(min=1e-38)

    def _blank(self, real: Tensor) -> None:
        """A NaN input reaches the gradients even if its output is dropped, so none may get in."""

        def blank(x: Tensor) -> Tensor:
            return x.where(real.view(-1, *[1] * (x.ndim - 1)), x.new_zeros(()))

        self.now, self.next = self.now.apply(blank), self.next.apply(blank)
        self.action, self.reward = blank(self.action), blank(self.reward)
        if isinstance(self.discount, Tensor):
            self.discount = blank(self.discount)

    def target(self, next_value: Tensor) -> Tensor:
        """`r + discount * next_value`, or `r` alone where the episode terminated."""
        ahead = next_value.masked_fill(self.terminated, 0)
        if isinstance(self.discount, Tensor):
            return torch.addcmul(self.reward, self.discount, ahead)
        return torch.add(self.reward, ahead, alpha=self.discount)

    def mean(self, x: Tensor) -> Tensor:
        """The weighted mean over the steps, which are the last axis, summed over any other."""
        if self._share is not None:
            return (x * self._share).sum()
        return x.mean() if x.ndim == 1 else x.mean(-1).sum()

    def per_step(self, x: Tensor) -> Tensor:
        """One number for each step, in the batch's own shape; 0 where it is masked."""
        x = x if self.real is None else x.where(self.real, 0)
        return x if len(self.shape) == 1 else x.view(self.shape)
