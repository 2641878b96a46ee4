"""The optimiser: clipping, the schedule and the non-finite guard, once for every learner."""

import math
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal

import torch
from annotated_types import Interval
from tensordict import TensorDictBase
from torch import Tensor, nn

from rl_core import UsageError, checked
from rl_train._processes import torchrun

_Decay = Annotated[float, Interval(ge=0, lt=1)]
_SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


class NonFiniteError(UsageError):
    """A loss or a gradient was NaN or infinite. The weights are as they were."""


class Adam:
    """Adam, with decoupled weight decay. The learner gives it the parameters and learning rate.

    Under torch.distributed every rank must call `step`, which averages their gradients by `count`.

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
        self.betas, self.eps, self.weight_decay = betas, eps, weight_decay
        self._moments: dict[int, tuple[Tensor, Tensor]] = {}  # made late: a size may be lazy
        self._steps = torch.zeros(len(self.parameters), device=self.parameters[0].device)
        self._step_of = self._steps.unbind()
        self._pending: list[tuple[float, dict[str, Tensor]]] = []

    def backward(self, losses: TensorDictBase) -> None:
        entries: Any = losses.items()
        terms = {key: x.sum() if x.ndim else x for key, x in entries if key.startswith("loss_")}
        live = [x for x in terms.values() if x.requires_grad]
        if not live:
            raise UsageError(
                f"the loss gave no loss_* entry with a gradient; it gave {sorted(losses.keys())}"
            )
        count = float(losses["count"]) if "count" in losses else 1.0
        if count:
            # The first micro-batch sets the unit, so a lone one needs no scaling.
            weight = count / self._pending[0][0] if self._pending else 1.0
            torch.autograd.backward(live, [torch.full_like(live[0], weight)] * len(live))
            self._pending.append((count, terms))

    @torch.no_grad()
    def step(self, progress: float = 0.0) -> dict[str, float]:
        rate = self.learning_rate * _SCHEDULES[self.schedule](min(progress, 1.0))
        grads = {i: p.grad for i, p in enumerate(self.parameters) if p.grad is not None}
        terms = [item for _, terms in self._pending for item in terms.items()]
        bad = {key for key, value in terms if not math.isfinite(value.item())}
        counts = [count for count, _ in self._pending]
        divisor = sum(counts) / counts[0] if counts else 0.0
        if torchrun.size() > 1:
            grads, divisor, bad = self._pool(grads if counts else {}, counts, bad)
        norm = 0.0
        if divisor and grads:
            norms = torch.stack(torch._foreach_norm(list(grads.values())))
            norm = math.hypot(*norms.tolist()) / divisor
            self._guard(norm, sorted(bad))
            if self.max_grad_norm:
                divisor *= max(1.0, (norm + 1e-6) / self.max_grad_norm)
            self._apply(grads, divisor, rate)
        self.zero_grad()
        return {"grad_norm": norm, "learning_rate": rate}

    def _pool(
        self, grads: dict[int, Tensor], counts: list[float], bad: set[str]
    ) -> tuple[dict[int, Tensor], float, set[str]]:
        """The mean gradient of all ranks. One may have had no real step, or not used a weight."""
        present = [float(i in grads) for i in range(len(self.parameters))]
        tally = torch.tensor([sum(counts), len(bad), *present], dtype=torch.float64)
        torchrun.add_up([tally])
        total, faults, *used = tally.tolist()
        if faults:
            bad = set().union(*torchrun.gather(bad))
        if grads:
            torch._foreach_mul_(list(grads.values()), counts[0] / total)
        pooled = {
            i: grads[i] if i in grads else torch.zeros_like(parameter)
            for i, parameter in enumerate(self.parameters)
            if used[i]
        }
        torchrun.add_up(list(pooled.values()))
        # A lazy layer was initialised from each rank's own generator.
        torchrun.follow([self.parameters[i] for i in pooled if i not in self._moments])
        return pooled, 1.0, bad

    def _apply(self, grads: dict[int, Tensor], divisor: float, rate: float) -> None:
        """The kernel of `torch.optim.AdamW(fused=True)`, whose wrapping costs more than it does."""
        for i in grads.keys() - self._moments.keys():
            self._moments[i] = (torch.zeros_like(grads[i]), torch.zeros_like(grads[i]))
        if len(grads) == len(self.parameters):
            self._steps.add_(1)
        else:
            self._steps[list(grads)] += 1
        torch._fused_adamw_(
            [self.parameters[i] for i in grads],
            list(grads.values()),
            [self._moments[i][0] for i in grads],
            [self._moments[i][1] for i in grads],
            [],
            [self._step_of[i] for i in grads],
            lr=rate,
            beta1=self.betas[0],
            beta2=self.betas[1],
            weight_decay=self.weight_decay,
            eps=self.eps,
            amsgrad=False,
            maximize=False,
            grad_scale=self._steps.new_full((), divisor),
        )

    def zero_grad(self) -> None:
        self._pending.clear()
        for parameter in self.parameters:
            parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self._steps, "moments": self._moments}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._steps.copy_(state["steps"])
        self._moments = {
            i: (mean.to(self.parameters[i], copy=True), square.to(self.parameters[i], copy=True))
            for i, (mean, square) in state["moments"].items()
        }

    def _guard(self, norm: float, bad: list[str]) -> None:
        if bad or not math.isfinite(norm):
            self.zero_grad()
            raise NonFiniteError(
                f"{' and '.join(bad) or 'the gradient'} became NaN or infinite; "
                "try a lower learning rate, or scale the rewards"
            )
