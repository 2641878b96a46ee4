"""The optimiser: clipping, the schedule and the non-finite guard, once for every learner."""

import math
from collections.abc import Callable, Iterable
from typing import Annotated, Literal

import torch
from annotated_types import Interval
from tensordict import TensorDictBase
from torch import Tensor, nn

from rl_core import UsageError, checked

_Decay = Annotated[float, Interval(ge=0, lt=1)]
_SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


class NonFiniteError(UsageError):
    """A gradient was NaN or infinite. The weights are as they were."""


class Adam:
    """Adam, with decoupled weight decay. The learner gives it the parameters and learning rate.

    Args:
        max_grad_norm: Scale a longer gradient down to this norm.
        schedule: How the learning rate falls to zero over the run's frames.
        betas: The decay rates of the gradient's mean and mean square.
        eps: Added to the root mean square.
        weight_decay: Shrinks the weights by this times the learning rate at each step.
    """

    @checked
    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        learning_rate: float,
        /,
        *,
        max_grad_norm: Annotated[float, Interval(gt=0)] | None = 0.5,
        schedule: Literal["constant", "linear", "cosine"] = "constant",
        betas: tuple[_Decay, _Decay] = (0.9, 0.999),
        eps: Annotated[float, Interval(gt=0, le=1)] = 1e-5,
        weight_decay: Annotated[float, Interval(ge=0, le=10)] = 0.0,
    ) -> None:
        self.parameters = [p for p in dict.fromkeys(parameters) if p.requires_grad]
        if not self.parameters:
            raise UsageError("the loss has no parameters to train")
        self.learning_rate, self.max_grad_norm = learning_rate, max_grad_norm
        self.schedule = schedule
        self._adam = torch.optim.AdamW(
            self.parameters, learning_rate, betas, eps, weight_decay, fused=True
        )
        self._pending: list[tuple[Tensor, dict[str, Tensor]]] = []

    def backward(self, losses: TensorDictBase) -> None:
        terms = {key: value for key, value in losses.items() if key.startswith("loss_")}
        live = [x.sum() if x.ndim else x for x in terms.values() if x.requires_grad]
        if not live:
            raise UsageError(
                f"the loss gave no loss_* entry with a gradient; it gave {sorted(losses.keys())}"
            )
        count = losses["count"].to(live[0].dtype) if "count" in losses else live[0].new_ones(())
        torch.autograd.backward(live, [count] * len(live))
        self._pending.append((count, terms))

    def step(self, progress: float = 0.0) -> dict[str, float]:
        count = sum(float(count) for count, _ in self._pending)
        grads = [p.grad for p in self.parameters if p.grad is not None]
        rate = self.learning_rate * _SCHEDULES[self.schedule](min(progress, 1.0))
        norm = 0.0
        if count and grads:
            norm = float(torch.stack(torch._foreach_norm(grads)).norm()) / count
            if not math.isfinite(norm):
                raise self._blame()
            clip = min(1.0, self.max_grad_norm / (norm + 1e-6)) if self.max_grad_norm else 1.0
            torch._foreach_mul_(grads, grads[0].new_full((), clip / count))
            self._adam.param_groups[0]["lr"] = rate
            self._adam.step()
        self.zero_grad()
        return {"grad_norm": norm, "learning_rate": rate}

    def zero_grad(self) -> None:
        self._pending.clear()
        for parameter in self.parameters:
            parameter.grad = None

    def _blame(self) -> NonFiniteError:
        terms = [item for _, terms in self._pending for item in terms.items()]
        bad = sorted({key for key, value in terms if not value.isfinite().all()})
        self.zero_grad()
        return NonFiniteError(f"{' and '.join(bad) or 'the gradient'} became NaN or infinite")
