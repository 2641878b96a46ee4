"""The compiled form of `rl_core.UpdateStep`."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rl_core import Loss, Optimizer, optional
from rl_core.nn import is_unmodified
from rl_train._compiling import compiled, warn_of_eager
from rl_train._flat import Structure, as_tensors, not_a_tensor
from rl_train._learn.adam import Adam
from rl_train._learn.guard import Metrics
from rl_train._learn.optimizer import GuardedOptimizer, loss_terms

_Veto = Callable[[Any], Any]
_MOST_UPDATES, _MOST_INDICES = 256, 2**18  # in one call
_MOST_SCALARS = 128


class _Task(NamedTuple):
    """How to make a minibatch of a list of tensors, and what may drop its update."""

    structure: Structure
    indexed: bool
    """Whether the last tensor is a table, with a row of indices for each update."""
    veto: _Veto | None


class _Outcome(NamedTuple):
    scalars: tuple[str, ...]
    idle: tuple[str, ...]
    """The terms that have no gradient."""
    others: dict[Any, Tensor]


class CompiledUpdate:
    """Runs whole updates as one graph, or else a loss and its gradients. `UpdateStep` makes it.

    Whole updates read nothing back from the device until `drain`. A step whose loss or gradient is
    not finite is left out, and so are all those after it.

    Each method says what it could not do, and the caller then does that eagerly.

    Args:
        loss: What to minimise.
        optimizer: It holds the loss's parameters.
    """

    def __init__(self, loss: Loss, optimizer: Optimizer, /) -> None:
        self.loss = loss
        self._optimizer = cast(Any, optimizer)
        self._whole = compiled(self._update, "the update")
        self._gradients = compiled(self._loss_and_gradients, "the loss")
        self._failure, self._warned = self._obstacle(), False
        self._tables: dict[int, Tensor] = {}  # by the size of a minibatch
        self._unread: list[tuple[_Outcome, list[Tensor], float, bool]] = []
        if self._failure is None:
            device = self._optimizer.parameters[0].device
            self._records = torch.zeros(_MOST_UPDATES, _MOST_SCALARS, device=device)
            self._done = torch.zeros(1, dtype=torch.int64, device=device)
            self._vetoed = torch.zeros((), dtype=torch.bool, device=device)
            self._factor = torch.ones((), device=device)

    @property
    def given_up(self) -> bool:
        return bool(self._failure or self._gradients.failure)

    def update(
        self,
        rows: TensorDictBase,
        indices: Tensor | Sequence[Tensor] | None,
        progress: float,
        veto: _Veto | None,
    ) -> tuple[int, bool]:
        """Whole updates on each `rows[index]`, or one on all rows. It may stop before the last.

        Returns how many it has dealt with, and whether the last of those was vetoed.
        """
        structure, columns = as_tensors(rows)
        if not self._can_take(structure, columns) or not self._can_step(veto):
            return 0, False
        optimizer, task = self._optimizer, _Task(structure, indices is not None, veto)
        optimizer._make_moments(range(len(optimizer.parameters)))
        self._factor.fill_(factor := optimizer._factor(progress))
        rate, total, vetoed = optimizer.learning_rate * factor, 0, False
        for table, count in [([], 1)] if indices is None else self._as_tables(indices):
            self._done.zero_()
            stretches = self._whole(task, columns + table, count, self._vetoed if veto else None)
            vetoed = bool(veto and stretches and self._vetoed)
            records = self._records[:count].clone()
            for number, (outcome, times) in enumerate(stretches, 1):
                own, records = records[:times, : len(outcome.scalars) + 2], records[times:]
                self._keep(outcome, own, rate, vetoed and number == len(stretches))
                total += times
            if vetoed or self._whole.failure:
                break
        return total, vetoed

    def _keep(self, outcome: _Outcome, records: Tensor, rate: float, vetoed: bool) -> None:
        """Like stretches are joined, so that no mean's rounding depends on how they were cut."""
        stretch = []
        for before, _, old_rate, ended in self._unread[-1:]:
            if (before[:2], old_rate, ended) == (outcome[:2], rate, False):
                stretch = self._unread.pop()[1]
        stretch.append(records)
        self._unread.append((outcome, stretch, rate, vetoed))

    def latest(self) -> TensorDictBase:
        """The loss's output in the last update on all rows, still on the device."""
        outcome, stretch, *_ = self._unread[-1]
        scalars = dict(zip(outcome.scalars, stretch[-1][-1], strict=False))
        return TensorDict(scalars | outcome.others)

    def drain(self) -> list[tuple[Metrics, Metrics, int]]:
        """For each stretch of updates since the last call: the loss's mean metrics with their whole
        `count`, the optimiser's mean metrics, and how many steps that took."""
        unread, self._unread, reports = self._unread, [], []
        for outcome, stretch, rate, vetoed in unread:
            *columns, norms, _ = self._optimizer._guard.read(outcome.scalars, torch.cat(stretch)).T
            scalars = dict(zip(outcome.scalars, columns, strict=True))
            for key in (key for key in outcome.idle if key in scalars and scalars[key].any()):
                self._optimizer._refuse_idle_term(key)
            counts = scalars.pop("count", 1 + 0 * norms)
            count, steps = float(counts.sum()), len(norms) - vetoed
            means = {key: float(x @ counts) / (count or 1) for key, x in scalars.items()}
            norm = float(norms[:steps].sum()) / (steps or 1)
            reports.append(
                (means | {"count": count}, {"grad_norm": norm, "learning_rate": rate}, steps)
            )
        return reports

    def explain(self) -> None:
        """Say why the updates are eager, if they are and that has not been said."""
        if self.given_up and not self._warned:
            self._warned = True
            warn_of_eager("the update", self._failure or self._gradients.failure)

    def backward(self, rows: TensorDictBase) -> TensorDictBase | None:
        """The loss on `rows`, with its gradients added to the optimiser's; or None."""
        structure, columns = as_tensors(rows)
        if self._can_take(structure, columns):
            for (entries, grads, idle), _ in self._gradients(structure, columns):
                for key in (key for key in idle if entries[key].any()):
                    self._optimizer._refuse_idle_term(key)
                self._optimizer._add_gradients(out := TensorDict(entries), grads)
                return out
        return None

    def _as_tables(self, indices: Tensor | Sequence[Tensor]) -> Iterator[tuple[list[Tensor], int]]:
        """Runs of indices of one length, each in a table whose shape and place never change."""
        for run in [indices] if isinstance(indices, Tensor) else _stacked_by_length(indices):
            if (size := run.shape[1]) not in self._tables:
                most = min(max(_MOST_INDICES // size, 1), _MOST_UPDATES)
                self._tables[size] = self._done.new_zeros(most, size)
            table = self._tables[size]
            for first in range(0, len(run), len(table)):
                part = run[first : first + len(table)]
                table[: len(part)].copy_(part, non_blocking=table.is_cuda)
                yield [table], len(part)

    def _loss_and_gradients(
        self, structure: Structure, tensors: list[Tensor]
    ) -> tuple[dict[Any, Tensor], dict[int, Tensor], tuple[str, ...]]:
        """The loss's entries, the gradients by their parameters' places, and the idle terms."""
        with torch.enable_grad():
            out = self.loss(structure.build(tensors))
            terms = loss_terms(out)
            live = self._optimizer._with_gradient(terms, out)
            trained = {i: x for i, x in enumerate(self._optimizer.parameters) if x.requires_grad}
            grads = _gradients(live, list(trained.values()))
        entries: Any = out.items(True, True)
        return (
            {key: x.detach() for key, x in entries},
            {i: grad for i, grad in zip(trained, grads, strict=True) if grad is not None},
            tuple(key for key, x in terms.items() if not x.requires_grad),
        )

    def _update(self, task: _Task, tensors: list[Tensor]) -> _Outcome:
        if task.indexed:
            index = tensors[-1].index_select(0, self._done)[0]
            tensors = [x.index_select(0, index) for x in tensors[:-1]]
        entries, grads, idle = self._loss_and_gradients(task.structure, tensors)
        optimizer = self._optimizer
        # Copies, since a metric may share its memory with a weight that is about to change.
        scalars = {k: x.clone() for k, x in entries.items() if isinstance(k, str) and not x.ndim}
        terms = [
            (k, x.sum()) for k, x in entries.items() if isinstance(k, str) and k[:5] == "loss_"
        ]
        with torch.no_grad():
            norm, count = _norm(list(grads.values())), scalars.get("count", 1.0)
            if task.veto is not None:
                count = count * ~self._vetoed.copy_(task.veto(scalars))
            optimizer._clip_and_apply(grads, 1.0, norm, terms, count, self._factor)
        optional.Loss(self.loss).after_step()
        record = optimizer._guard.record(scalars.values(), norm, count).float()
        self._records[:, : len(record)].index_copy_(0, self._done, record[None])
        self._done.add_(1)
        others = {} if task.indexed else {k: x for k, x in entries.items() if k not in scalars}
        return _Outcome(tuple(scalars), idle, others)

    def _obstacle(self) -> str | None:
        if not is_unmodified(self._optimizer, GuardedOptimizer, methods=["backward"]):
            return f"the optimiser {type(self._optimizer).__name__} has a backward of its own"
        parts = self.loss, optional.Loss(self.loss).actor_network
        opaque = (type(x).__name__ for x in parts if not optional.Part(x).traceable)
        return next((f"{name} says that it is not traceable" for name in opaque), None)

    def _can_take(self, structure: Structure, columns: list[Tensor]) -> bool:
        """A lazy layer gets its size in an eager update."""
        self._failure = self._failure or not_a_tensor(structure, columns)
        return not self.given_up and not any(map(nn.parameter.is_lazy, self._optimizer.parameters))

    def _can_step(self, veto: _Veto | None) -> bool:
        """A graph cannot leave out `after_step`, nor count gradients that the caller has added."""
        return (
            is_unmodified(self._optimizer, Adam, methods=["step", "_apply"])
            and not (veto and hasattr(self.loss, "after_step"))
            and not (self._optimizer._pending or self._whole.failure)
        )


def _stacked_by_length(indices: Sequence[Tensor]) -> Iterator[Tensor]:
    return (torch.stack(list(alike)) for _, alike in itertools.groupby(indices, len))


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _gradients(terms: list[Tensor], weights: list[Tensor]) -> Sequence[Tensor | None]:
    return torch.autograd.grad(terms, weights, allow_unused=True)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _norm(grads: list[Tensor]) -> Tensor:
    squares = [x.to(torch.promote_types(x.dtype, torch.float32)).square().sum() for x in grads]
    return sum(squares[1:], squares[0]).sqrt()
