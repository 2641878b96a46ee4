"""Cutting a batch into shuffled minibatches of real steps."""

import math
from collections.abc import Iterator

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rl_core.batch import real_steps


class Minibatches:
    """Each pass visits every unit that has a real step once, in new random order.

    The minibatches of a pass are of near-equal size, at most `size` steps where the units allow:
    a leftover of a few steps would move the weights as far as a full minibatch, at random.
    """

    def __init__(self, batch: TensorDictBase, unit: str, size: int | None) -> None:
        self.data = batch.reshape(-1) if unit == "step" else batch.copy()
        rows, real = len(self.data), real_steps(self.data)
        self._rows = torch.arange(rows)
        if real is not None:
            self._rows = real.reshape(rows, -1).any(1).cpu().nonzero().squeeze(1)
            if real[self._rows].all():  # all that is left is real, and the loss has less to do
                self.data = self.data.exclude("mask")

        self._groups: list[Tensor] | None = None
        width = self.data.batch_size[1:].numel()
        if unit == "group" and len(self._rows):
            ids = batch["group_id"].reshape(rows, -1)[:, 0].cpu()[self._rows]
            self._groups = [self._rows[ids == group] for group in ids.unique()]
            width *= max(map(len, self._groups))
        self._units = units = len(self._groups or self._rows)
        self.count = min(units, 1) if size is None else math.ceil(units / max(size // width, 1))
        """How many make a pass. Raise it to match another rank; some may then be None."""

    def __iter__(self) -> Iterator[TensorDictBase | None]:
        shares = torch.randperm(self._units).tensor_split(self.count) if self._units else ()
        chunks = [self._rows_of(units) for units in shares if len(units)]
        if chunks:  # one gather for the whole pass costs far less than one for each minibatch
            yield from _split(self.data, torch.cat(chunks), [len(chunk) for chunk in chunks])
        yield from [None] * (self.count - len(chunks))

    def _rows_of(self, units: Tensor) -> Tensor:
        if self._groups is None:
            return self._rows.index_select(0, units)
        return torch.cat([self._groups[unit] for unit in units.tolist()])


def _split(td: TensorDictBase, rows: Tensor, sizes: list[int]) -> list[TensorDictBase]:
    columns = {
        key: value.index_select(0, rows.to(value.device)).split_with_sizes(sizes)
        if isinstance(value, Tensor)
        else value[rows].split(sizes)
        for key, value in td.items()
    }
    return [
        TensorDict({key: parts[i] for key, parts in columns.items()}, (size, *td.shape[1:]))
        for i, size in enumerate(sizes)
    ]
