"""Cutting a batch into shuffled minibatches of real steps."""

import math
from collections.abc import Iterator

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rl_core import UsageError

UNITS = ("step", "sequence", "group")


def coarsest_unit(*parts: object) -> str:
    """The largest thing that any of `parts` wants a minibatch to keep whole."""
    units = {getattr(part, "minibatch_unit", "step") for part in parts}
    if unknown := units - {*UNITS}:
        raise UsageError(f"minibatch_unit is {unknown.pop()!r}, but must be one of {UNITS}")
    return max(units, key=UNITS.index)


class Minibatches:
    """Each pass visits every unit that has a real step once, in new random order.

    The minibatches of a pass are of near-equal size, at most `size` steps where the units allow:
    a leftover of a few steps would move the weights as far as a full minibatch, at random.
    """

    def __init__(self, batch: TensorDictBase, unit: str, size: int | None) -> None:
        self.data = batch.reshape(-1) if unit == "step" else batch.copy()
        rows = len(self.data)
        real = torch.ones(rows, dtype=torch.bool)
        for key in ("mask", ("collector", "mask")):
            if key in self.data:
                real &= self.data[key].reshape(rows, -1).any(1).cpu()
        self._rows = real.nonzero().squeeze(1)
        if "mask" in self.data and self.data["mask"][self._rows].all():
            del self.data["mask"]  # all that is left is real, and the loss has less to do

        self._groups: list[Tensor] | None = None
        units, width = len(self._rows), self.data.batch_size[1:].numel()
        if unit == "group" and units:
            ids = batch["group_id"].reshape(rows, -1)[:, 0].cpu()[self._rows]
            self._groups = [self._rows[ids == group] for group in ids.unique()]
            units, width = len(self._groups), width * max(map(len, self._groups))
        self._count = min(units, 1) if size is None else math.ceil(units / max(size // width, 1))

    def __iter__(self) -> Iterator[TensorDictBase]:
        if not self._count:
            return
        if self._groups is None:
            chunks = self._rows[torch.randperm(len(self._rows))].tensor_split(self._count)
        else:
            picks = torch.randperm(len(self._groups)).tensor_split(self._count)
            chunks = tuple(torch.cat([self._groups[i] for i in pick.tolist()]) for pick in picks)
        for rows in chunks:
            yield _take(self.data, rows)


def _take(td: TensorDictBase, rows: Tensor) -> TensorDictBase:
    """`td[rows]` by `index_select`, which is several times as fast as indexing."""
    entries = {
        key: value.index_select(0, rows.to(value.device))
        if isinstance(value, Tensor)
        else value[rows]
        for key, value in td.items()
    }
    return type(td)(entries, (len(rows), *td.batch_size[1:]))
