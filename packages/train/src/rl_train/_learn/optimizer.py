"""What every optimiser does around its own rule: all-reduce, the guard, clipping and a schedule."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Annotated, Any, Literal, NamedTuple

import torch
from annotated_types import Interval
from tensordict import TensorDictBase
from torch import Tensor, nn

from rl_core import Loss, UsageError, distributed, networks_in, parameter_groups, refuse
from rl_core.distributed import local_part
from rl_core.nn import is_unmodified
from rl_train._learn.guard import Flag, Guard, Metrics, Number, Terms, bad_terms, non_finite
from rl_train._torch import norms

MaxNorm = Annotated[float, Interval(gt=0)] | None
Warmup = Annotated[float, Interval(ge=0, lt=1)]
Schedule = Literal["constant", "linear", "cosine"]
_SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


class _Followed(NamedTuple):
    """A loss, with the weights of it that an optimiser holds or was not meant to."""

    loss: Loss
    param_groups: Mapping[str, Any] | None
    known: set[nn.Parameter]

    def grouped(self, weights: list[nn.Parameter]) -> Iterator[tuple[list[Any], dict[str, Any]]]:
        """These weights in their groups, each with its options."""
        if not self.param_groups:
            yield from [(weights, {})] if weights else ()
            return
        frozen = [x.requires_grad_() for x in weights if not x.requires_grad]  # or they have none
        groups = parameter_groups(self.loss, self.param_groups)
        for weight in frozen:
            weight.requires_grad_(False)
        for group in groups:
            inside = {*group.pop("params")}
            if members := [x for x in weights if x in inside]:
                yield members, group


def _sharded_places(weights: list[nn.Parameter]) -> frozenset[int]:
    return frozenset(index for index, x in enumerate(weights) if distributed.is_sharded(x))


class GuardedOptimizer(ABC):
    """Under torchrun every rank must call `step`, which averages their gradients by `count`.

    FSDP2 averages a sharded weight's gradient in the backward pass, before the other ranks' counts
    are known. So with such weights, each pass is scaled by its own count, and the step divides.
    """

    learning_rate: float
    warmup_ratio = 0.0
    rate_scale: Tensor | None = None
    """Multiplies every rate. Unlike those, it may change between the steps of a compiled graph."""
    _sharded = frozenset[int]()
    _followed: Sequence["_Followed"] = ()
    _late = 0  # how many of `parameters` have joined since it was made, at their end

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
        self._pending: list[tuple[float | Tensor, dict[str, Tensor]]] = []  # counts and terms
        self._unit: float | Tensor = 0.0  # the first of those counts that is not 0
        self._in_step: set[int] = set()  # the parameters that are known to be equal on all ranks
        self._sharded = _sharded_places(self.parameters)
        self._guard = Guard(self.parameters[0].device)

    @abstractmethod
    def _apply(self, grads: dict[int, Tensor], divisor: Number, go: Flag, factor: Number) -> None:
        """If `go`, step on `grads / divisor`, keyed by place, at `factor` times the rates."""

    @abstractmethod
    def _add_group(self, weights: list[nn.Parameter], options: dict[str, Any]) -> None:
        """Make room for weights that are now the last of `parameters`."""

    def follow(self, loss: Loss, param_groups: Mapping[str, Any] | None = None) -> bool:
        """Take up the weights of `loss` that were thawed or added since the last call, if any."""
        trainable = [x for x in loss.parameters() if x.requires_grad]
        followed = next((x for x in self._followed if x.loss is loss), None)
        if followed is None:  # any that it lacks now were left out on purpose
            self._followed = [*self._followed, _Followed(loss, param_groups, {*trainable})]
            return False
        new = [x for x in trainable if x not in followed.known]
        if new:
            self._take_up(new, followed)
        return bool(new)

    def _take_up(self, weights: list[nn.Parameter], followed: "_Followed") -> None:
        followed.known.update(weights)
        held = {*self.parameters}
        for members, options in followed.grouped([x for x in weights if x not in held]):
            self.parameters += members
            self._late += len(members)
            self._add_group(members, options)
        self._sharded = _sharded_places(self.parameters)

    def _late_places(self) -> dict[str, int]:
        """The places in `parameters` of those that have joined and are still there, by name."""
        first = len(self.parameters) - self._late
        places = {x: index for index, x in enumerate(self.parameters) if index >= first}
        named = self._named_weights() if places else {}
        return dict(
            sorted(
                ((k, places[x]) for k, (x, _) in named.items() if x in places), key=itemgetter(1)
            )
        )

    def _rejoin(self, states: Mapping[str, Any]) -> dict[int, Any]:
        """Take up the weights that `_late_places` had named. Returns their states by place."""
        named = self._named_weights() if states else {}
        for weight, followed in (named[name] for name in states if name in named):
            self._take_up([weight], followed)
        places = {x: index for index, x in enumerate(self.parameters)}
        return {places[named[name][0]]: x for name, x in states.items() if name in named}

    def _named_weights(self) -> dict[str, tuple[nn.Parameter, "_Followed"]]:
        return {
            f"{number}.{name}": (weight, followed)
            for number, followed in enumerate(self._followed)
            for name, weight in networks_in(followed.loss).named_parameters()
        }

    def before_update(self) -> None:
        """Drop any gradients that other code, such as a hook, has left on the weights."""
        if not self._pending:
            for parameter in self.parameters:
                parameter.grad = None

    def backward(self, losses: TensorDictBase) -> None:
        terms = loss_terms(losses)
        live = self._with_gradient(terms, losses)
        if (weight := self._admit(terms, losses)) is not None:
            seed = weight if isinstance(weight, Tensor) else torch.full_like(live[0], weight)
            torch.autograd.backward(live, [seed] * len(live))

    def _with_gradient(self, terms: dict[str, Tensor], losses: TensorDictBase) -> list[Tensor]:
        """The terms to descend. An entry that was surely meant to train, and cannot, is refused."""
        live = [x for x in terms.values() if x.requires_grad]
        if not live:
            raise UsageError(
                f"the loss gave no loss_* entry with a gradient; it gave {sorted(losses.keys())}"
            )
        entries: Any = losses.items()
        for key, x in entries:
            if not isinstance(x, Tensor) or x.requires_grad == (key in terms) or key == "count":
                continue
            if not x.requires_grad:
                if not torch.compiler.is_compiling() and x.any():  # a graph's caller looks later
                    self._refuse_idle_term(key)
            # Arithmetic on a whole TensorDict gives every entry a gradient.
            elif x.grad_fn is None or not x.grad_fn.name().startswith("Foreach"):
                refuse(
                    f"the loss's {key!r} has a gradient, but only loss_* entries are minimised; "
                    "rename it if it is a loss, or detach it if it is a metric"
                )
        return live

    def _refuse_idle_term(self, key: str) -> None:
        """Unless any weights but a target network's are frozen, or might be."""
        named = self._named_weights().items()
        if named and all(x.requires_grad or "target" in name for name, (x, _) in named):
            refuse(
                f"the loss's {key!r} has no gradient, so it trains nothing; compute it from "
                "the networks' present outputs, or rename it if it is a metric"
            )

    def _add_gradients(self, losses: TensorDictBase, grads: dict[int, Tensor]) -> None:
        """`backward`, where a compiled graph has already found the gradients."""
        if (weight := self._admit(loss_terms(losses), losses)) is not None:
            whole = not isinstance(weight, Tensor) and weight == 1
            for index, grad in grads.items():
                parameter, grad = self.parameters[index], grad if whole else grad * weight
                parameter.grad = grad if parameter.grad is None else parameter.grad.add_(grad)

    def _admit(self, terms: dict[str, Tensor], losses: TensorDictBase) -> float | Tensor | None:
        """The weight of this micro-batch. The first sets the unit, so a lone one is not scaled."""
        count: Any = losses.get("count", 1.0)
        count = count.detach() if getattr(count, "requires_grad", False) else count
        on_device = isinstance(count, Tensor) and not count.is_cpu
        count = count.float().reshape(()) if on_device else float(count)
        if not on_device and not count:
            return None
        unit = 1.0 if self._sharded else self._unit if self._pending else count
        if isinstance(unit, Tensor):
            unit = unit.where(unit != 0, count)
        self._unit = unit
        self._pending.append((count, terms))
        return (count / unit).nan_to_num() if on_device else count / unit

    def _factor(self, progress: float) -> float:
        if progress < (warmup := self.warmup_ratio):
            return progress / warmup
        return _SCHEDULES[self.schedule]((min(progress, 1.0) - warmup) / (1 - warmup))

    def step(self, progress: float = 0.0) -> dict[str, float]:
        return self._step(progress)()

    def queue_step(self, progress: float = 0.0) -> Callable[[], Metrics]:
        """`step`, but on an accelerator its metrics or its error wait in the function returned."""
        if is_unmodified(self, GuardedOptimizer, methods=["step"]):
            return self._step(progress)
        metrics = self.step(progress)
        return lambda: metrics

    @torch.no_grad()
    def _step(self, progress: float) -> Callable[[], Metrics]:
        factor, ranks = self._factor(progress), distributed.world_size()
        metrics = {"grad_norm": 0.0, "learning_rate": self.learning_rate * factor}
        if self._sharded:  # the other ranks' backward passes still add to this rank's gradients
            distributed.all_gather(None)
        on_host = self.parameters[0].is_cpu or bool(self._sharded)
        passes = self._read_pending() if on_host or ranks > 1 else self._pending
        grads = {i: x.grad for i, x in enumerate(self.parameters) if x.grad is not None}
        terms: list[Any] = [item for _, own in passes for item in own.items()]
        count: Number = sum(own for own, _ in passes)
        divisor: Number = 1.0
        try:
            if ranks > 1:
                grads, terms = self._all_reduce(grads, [float(x) for x, _ in passes], terms), []
                count = 1.0
            elif passes:
                divisor = count / (passes[0][0] if on_host else self._unit)
            else:
                grads = {}
            if not grads:
                return lambda: metrics
            norm = self._norm(grads, on_host) / divisor
            self._clip_and_apply(grads, divisor, norm, terms, count, factor)
        finally:
            self.zero_grad()
        if not isinstance(norm, Tensor):
            return lambda: metrics | {"grad_norm": norm}
        record = self._guard.record((x for _, x in terms), norm, count)
        report = self._guard.later([key for key, _ in terms], record, metrics["learning_rate"])
        return lambda: report()[1]

    def _clip_and_apply(
        self,
        grads: dict[int, Tensor],
        divisor: Number,
        norm: Number,
        terms: Terms,
        count: Number,
        factor: Number,
    ) -> None:
        """The gradient is `grads / divisor`. It has that `norm`, and is of `count` steps."""
        go, clipping = self._guard.judge(norm, terms, count, self.max_grad_norm)
        if (scale := self.rate_scale) is not None:
            factor = factor * (scale if torch.compiler.is_compiling() else float(scale))
        self._apply(grads, divisor * clipping, go, factor)

    def _norm(self, grads: dict[int, Tensor], on_host: bool) -> Number:
        each = torch.stack([*norms([local_part(x) for x in grads.values()])])
        if not self._sharded:
            return math.hypot(*each.tolist()) if on_host else each.float().norm()
        first = not distributed.rank()  # it speaks for the gradients that every rank has whole
        mine = [x for i, x in zip(grads, each.tolist(), strict=True) if first or i in self._sharded]
        return math.hypot(*distributed.all_gather(math.hypot(*mine)))

    def _read_pending(self) -> list[Any]:
        """The counts and terms as floats, of the micro-batches that had a real step."""
        numbers: list[Any] = [x for count, terms in self._pending for x in (count, *terms.values())]
        away = [x.float() for x in numbers if isinstance(x, Tensor) and not x.is_cpu]
        arrived = iter(torch.stack(away).tolist() if away else ())  # one wait for all
        values = (
            x if type(x) is float else x.item() if x.is_cpu else next(arrived) for x in numbers
        )
        passes = [(next(values), dict(zip(x, values, strict=False))) for _, x in self._pending]
        return [(count, terms) for count, terms in passes if count]

    def _all_reduce(
        self, grads: dict[int, Tensor], counts: list[float], terms: Terms
    ) -> dict[int, Tensor]:
        """The mean gradient of all ranks. One may have had no real step, or not used a weight."""
        bad = bad_terms(terms)
        sharded = {i: grad for i, grad in grads.items() if i in self._sharded}
        grads = {i: grad for i, grad in grads.items() if counts and i not in sharded}
        present = [float(i in grads) for i in range(len(self.parameters))]
        tally = torch.tensor([sum(counts), len(bad), *present], dtype=torch.float64)
        distributed.all_reduce([tally])
        total, faults, *used = tally.tolist()
        if faults:
            raise non_finite(set().union(*distributed.all_gather(bad)))
        if not total:
            return {}
        for grad in grads.values():
            grad.mul_((1.0 if self._sharded else counts[0]) / total)
        for grad in sharded.values():
            local_part(grad).mul_(distributed.world_size() / total)
        pooled = {
            i: grads[i] if i in grads else torch.zeros_like(parameter)
            for i, parameter in enumerate(self.parameters)
            if used[i]
        }
        distributed.all_reduce(list(pooled.values()))
        # A lazy layer was initialised from each rank's own generator.
        distributed.broadcast(self.parameters[i] for i in pooled if i not in self._in_step)
        self._in_step.update(pooled)
        return pooled | sharded

    def zero_grad(self) -> None:
        self._pending.clear()
        for parameter in self.parameters:
            parameter.grad = None


def loss_terms(losses: TensorDictBase) -> dict[str, Tensor]:
    entries: Any = losses.items()
    return {key: x.sum() if x.ndim else x for key, x in entries if key.startswith("loss_")}
