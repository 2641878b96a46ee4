"""Cutting a batch into shuffled minibatches of real steps."""

import math
from collections.abc import Iterator

import torch
from tensordict import TensorDict, TensorDictBase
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
    Each comes as a list of micro-batches of at most `micro_size` steps, which are cut likewise.
    Those bound memory, so a group that is too large for one is spread over several.
    """

    def __init__(
        self, batch: TensorDictBase, unit: str, size: int | None, micro_size: int | None = None
    ) -> None:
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
        self._width = self.data.batch_size[1:].numel()
        if unit == "group" and len(self._rows):
            ids = batch["group_id"].reshape(rows, -1)[:, 0].cpu()[self._rows]
            self._groups = [self._rows[ids == group] for group in ids.unique()]
            self._width *= max(map(len, self._groups))
        self._micro_size = micro_size
        self._units = len(self._groups or self._rows)
        self.count = _pieces(self._units, size, self._width)
        """How many make a pass. Raise it to match another rank; some may then be empty."""

    def __iter__(self) -> Iterator[list[TensorDictBase]]:
        if not self._units:
            yield from ([] for _ in range(self.count))
            return
        shares = torch.randperm(self._units).tensor_split(self.count)
        plan = [self._micro_batches(units) if len(units) else [] for units in shares]
        chunks = [rows for minibatch in plan for rows in minibatch]
        # One gather for the whole pass costs far less than one for each minibatch.
        pieces = iter(_split(self.data, torch.cat(chunks), [len(chunk) for chunk in chunks]))
        for minibatch in plan:
            yield [next(pieces) for _ in minibatch]

    def _micro_batches(self, units: Tensor) -> list[Tensor]:
        size, row_width = self._micro_size, self.data.batch_size[1:].numel()
        wholes = map(self._rows_of, _cut(units, size, self._width))
        return [rows for whole in wholes for rows in _cut(whole, size, row_width)]

    def _rows_of(self, units: Tensor) -> Tensor:
        if self._groups is None:
            return self._rows.index_select(0, units)
        return torch.cat([self._groups[unit] for unit in units.tolist()])


def _pieces(units: int, size: int | None, width: int) -> int:
    return min(units, 1) if size is None else math.ceil(units / max(size // width, 1))


def _cut(units: Tensor, size: int | None, width: int) -> tuple[Tensor, ...]:
    return (units,) if size is None else units.tensor_split(_pieces(len(units), size, width))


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
