"""What every optimiser does around its own rule: all-reduce, the guard, clipping and a schedule."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal

import torch
from annotated_types import Interval
from tensordict import TensorDictBase
from torch import Tensor, nn

from rl_core import NonFiniteError, UsageError, distributed
from rl_train._torch import norms

MaxNorm = Annotated[float, Interval(gt=0)] | None
Schedule = Literal["constant", "linear", "cosine"]
_SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


class GuardedOptimizer(ABC):
    """Under torchrun every rank must call `step`, which averages their gradients by `count`."""

    learning_rate: float

    def __init__(
        self, parameters: Iterable[nn.Parameter], max_grad_norm: MaxNorm, schedule: Schedule, /
    ) -> None:
        self.parameters = [p for p in dict.fromkeys(parameters) if p.requires_grad]
        if not self.parameters:
            raise UsageError(
                "the loss has no parameters to train; a loaded policy's are frozen until you call "
                "requires_grad_(True) on it"
            )
        self.max_grad_norm, self.schedule = max_grad_norm, schedule
        self._pending: list[tuple[float, dict[str, Tensor]]] = []
        self._in_step: set[int] = set()  # the parameters that are known to be equal on all ranks

    @abstractmethod
    def _apply(self, grads: dict[int, Tensor], divisor: float, factor: float) -> None:
        """Step on `grads / divisor`, keyed as `parameters` is, at `factor` times the rates."""

    def backward(self, losses: TensorDictBase) -> None:
        terms = loss_terms(losses)
        live = with_gradient(terms, losses)
        if weight := self._admit(terms, losses):
            torch.autograd.backward(live, [torch.full_like(live[0], weight)] * len(live))

    def _add_gradients(self, losses: TensorDictBase, grads: dict[int, Tensor]) -> None:
        """`backward`, where a compiled graph has already found the gradients."""
        if weight := self._admit(loss_terms(losses), losses):
            for index, grad in grads.items():
                parameter, grad = self.parameters[index], grad if weight == 1 else grad * weight
                parameter.grad = grad if parameter.grad is None else parameter.grad.add_(grad)

    def _admit(self, terms: dict[str, Tensor], losses: TensorDictBase) -> float:
        """The weight of this micro-batch. The first sets the unit, so a lone one is not scaled."""
        count = float(losses["count"]) if "count" in losses else 1.0
        if not count:
            return 0.0
        self._pending.append((count, terms))
        return count / self._pending[0][0]

    def _factor(self, progress: float) -> float:
        return _SCHEDULES[self.schedule](min(progress, 1.0))

    @torch.no_grad()
    def step(self, progress: float = 0.0) -> dict[str, float]:
        factor = self._factor(progress)
        grads = {i: p.grad for i, p in enumerate(self.parameters) if p.grad is not None}
        terms = [item for _, terms in self._pending for item in terms.items()]
        bad = {key for key, value in terms if not math.isfinite(value.item())}
        counts = [count for count, _ in self._pending]
        divisor = sum(counts) / counts[0] if counts else 0.0
        if distributed.world_size() > 1:
            grads, divisor, bad = self._all_reduce(grads if counts else {}, counts, bad)
        norm = 0.0
        if divisor and grads:
            norm = math.hypot(*torch.stack([*norms(list(grads.values()))]).tolist()) / divisor
            self._guard(norm, sorted(bad))
            if self.max_grad_norm:
                divisor *= max(1.0, (norm + 1e-6) / self.max_grad_norm)
            self._apply(grads, divisor, factor)
        self.zero_grad()
        return {"grad_norm": norm, "learning_rate": self.learning_rate * factor}

    def _all_reduce(
        self, grads: dict[int, Tensor], counts: list[float], bad: set[str]
    ) -> tuple[dict[int, Tensor], float, set[str]]:
        """The mean gradient of all ranks. One may have had no real step, or not used a weight."""
        present = [float(i in grads) for i in range(len(self.parameters))]
        tally = torch.tensor([sum(counts), len(bad), *present], dtype=torch.float64)
        distributed.all_reduce([tally])
        total, faults, *used = tally.tolist()
        if faults:
            bad = set().union(*distributed.all_gather(bad))
        for grad in grads.values():
            grad.mul_(counts[0] / total)
        pooled = {
            i: grads[i] if i in grads else torch.zeros_like(parameter)
            for i, parameter in enumerate(self.parameters)
            if used[i]
        }
        distributed.all_reduce(list(pooled.values()))
        # A lazy layer was initialised from each rank's own generator.
        distributed.broadcast(self.parameters[i] for i in pooled if i not in self._in_step)
        self._in_step.update(pooled)
        return pooled, 1.0, bad

    def zero_grad(self) -> None:
        self._pending.clear()
        for parameter in self.parameters:
            parameter.grad = None

    def _guard(self, norm: float, bad: list[str]) -> None:
        if bad or not math.isfinite(norm):
            self.zero_grad()
            raise non_finite(bad)


def loss_terms(losses: TensorDictBase) -> dict[str, Tensor]:
    entries: Any = losses.items()
    return {key: x.sum() if x.ndim else x for key, x in entries if key.startswith("loss_")}


def with_gradient(terms: dict[str, Tensor], losses: TensorDictBase) -> list[Tensor]:
    live = [x for x in terms.values() if x.requires_grad]
    if not live:
        raise UsageError(
            f"the loss gave no loss_* entry with a gradient; it gave {sorted(losses.keys())}"
        )
    return live


def non_finite(terms: list[str]) -> NonFiniteError:
    return NonFiniteError(
        f"{' and '.join(terms) or 'the gradient'} became NaN or infinite; "
        "try a lower learning rate, or scale the rewards"
    )
