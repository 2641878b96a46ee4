"""From rows of data to new weights."""

import itertools
import math
import statistics
from collections.abc import Callable, Mapping
from typing import cast

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rl_core import distributed, optional
from rl_core._errors import NonFiniteError, UsageError
from rl_core._plugins.registry import make
from rl_core._protocols import Loss, Optimizer

_UNITS = ("step", "sequence", "group")


class UpdateStep:
    """One update of one loss: forward, backward, the optimiser's step, and target networks.

    A learner decides which rows to learn from, calls this with each minibatch, and then calls
    `end_batch`. The optimiser pools the ranks' gradients, clips them and guards against NaN.
    Under torchrun, every rank must make the same number of calls.

    Args:
        loss: What to minimise.
        optimizer: It holds the loss's parameters. A bare `torch.optim` optimiser is wrapped by
            the plugin rl-train, with no clipping.
        team: The team that the loss is for, whose name goes into its metrics and errors.
        micro_batch_size: The most steps in one forward pass, to bound memory. The passes'
            gradients are added up, each weighted by its `count`.
        compile: Pass the loss through `torch.compile`.
    """

    def __init__(
        self,
        loss: Loss,
        optimizer: Optimizer | torch.optim.Optimizer,
        *,
        team: str | tuple[()] = (),
        micro_batch_size: int | None = None,
        compile: bool = False,
    ) -> None:
        self._loss = optional.Loss(loss)
        if micro_batch_size and self._loss.reduction != "mean":
            raise UsageError('micro_batch_size needs a loss whose reduction is "mean"')
        if isinstance(optimizer, torch.optim.Optimizer) and not hasattr(optimizer, "backward"):
            optimizer = make("adapter", "torch-optimizer", optimizer, max_grad_norm=None)
        self.optimizer = cast(Optimizer, optimizer)
        self.team, self.micro_batch_size = team, micro_batch_size
        self._forward = torch.compile(loss) if compile else loss
        self._scalars: list[dict[str, Tensor]] = []  # of each forward pass in this batch
        self._steps: list[Mapping[str, float]] = []  # what each optimiser step returned

    def set_learning_rate(self, rate: float) -> None:
        """Change the optimiser's rate, before its schedule, for the parameters in no group."""
        if optional.Optimizer(self.optimizer).learning_rate is None:
            raise UsageError(f"{type(self.optimizer).__name__} has no learning_rate to change")
        self.optimizer.learning_rate = rate  # type: ignore[attr-defined]

    @property
    def minibatch_unit(self) -> str:
        """The largest thing that the loss or its policy wants a minibatch to keep whole."""
        policy = optional.Module(self._loss.actor_network)
        units = {self._loss.minibatch_unit, policy.minibatch_unit}
        if unknown := units - {*_UNITS}:
            raise UsageError(f"minibatch_unit is {unknown.pop()!r}, but must be one of {_UNITS}")
        return max(units, key=_UNITS.index)

    def __call__(
        self,
        rows: TensorDictBase | None,
        progress: float = 0.0,
        *,
        veto: Callable[[Mapping[str, float]], bool] | None = None,
    ) -> list[TensorDictBase] | None:
        """Learn from `rows`. Returns the loss's output for each micro-batch, or None if vetoed.

        Args:
            rows: A minibatch; or None, if this rank has none but must step with the others.
            progress: The share of the run that is over, for the optimiser's schedule.
            veto: Given the minibatch's metrics over all ranks, it says whether to drop the update.
        """
        outputs = []
        for micro_batch in [] if rows is None else self._micro_batches(rows):
            out = self._forward(micro_batch)
            self.optimizer.backward(out)
            outputs.append(out)
        scalars = [_scalars(out) for out in outputs]
        self._scalars += scalars
        if veto is not None and veto(_pooled_means(scalars)):
            self.optimizer.zero_grad()
            return None
        try:
            self._steps.append(self.optimizer.step(progress))
        except NonFiniteError as error:
            self._scalars, self._steps = [], []
            if self.team:
                raise NonFiniteError(f"for the team {self.team!r}, {error}") from None
            raise
        self._loss.after_step()
        return outputs

    def end_batch(self) -> dict[str, float]:
        """The mean metrics of the calls since the last batch's end, which the loss hears too."""
        scalars, steps, self._scalars, self._steps = self._scalars, self._steps, [], []
        of_loss = _pooled_means(scalars)
        of_optimizer = {
            key: statistics.mean(float(x[key]) for x in steps) for key in (steps or [{}])[0]
        }
        metrics = {**of_loss, **of_optimizer, "updates": len(steps)}
        if of_loss:
            self._loss.after_batch(metrics)
        return {f"{self.team}/{key}" if self.team else key: x for key, x in metrics.items()}

    def _micro_batches(self, rows: TensorDictBase) -> list[TensorDictBase]:
        """Pieces of near-equal size. A group stays whole unless it is too large for one."""
        if self.micro_batch_size is None:
            return [rows]
        most_rows = max(self.micro_batch_size // rows.batch_size[1:].numel(), 1)
        sizes = [len(rows)]
        if self.minibatch_unit == "group":
            ids = rows["group_id"].reshape(len(rows), -1)[:, 0]
            groups = ids.unique_consecutive(return_counts=True)[1].tolist()
            shares = _near_equal(len(groups), max(most_rows // max(groups), 1))
            left = iter(groups)
            sizes = [sum(itertools.islice(left, share)) for share in shares]
        return list(rows.split([x for size in sizes for x in _near_equal(size, most_rows)]))


def _near_equal(total: int, most: int) -> list[int]:
    count = math.ceil(total / most)
    return [total // count + (index < total % count) for index in range(count)]


def _scalars(out: TensorDictBase) -> dict[str, Tensor]:
    entries: Mapping[str, Tensor] = dict(out.items())  # type: ignore[arg-type]
    return {key: x.detach() if x.requires_grad else x for key, x in entries.items() if not x.ndim}


def _pooled_means(outputs: list[dict[str, Tensor]]) -> dict[str, float]:
    """Each scalar's mean over the outputs of all ranks, weighted by `count`."""
    counts = [float(out["count"]) if "count" in out else 1.0 for out in outputs]
    sums = {}
    for key in dict.fromkeys(key for out in outputs for key in out if key != "count"):
        pairs = [(out[key], n) for out, n in zip(outputs, counts, strict=True) if key in out]
        values = torch.stack([value for value, _ in pairs]).tolist()
        total = sum(value * n for value, (_, n) in zip(values, pairs, strict=True))
        sums[key] = total, sum(n for _, n in pairs)
    every = distributed.all_gather(sums)
    means = {}
    for key in dict.fromkeys(key for own in every for key in own):
        totals, weights = zip(*(own[key] for own in every if key in own), strict=True)
        means[key] = sum(totals) / (sum(weights) or 1)
    return means
