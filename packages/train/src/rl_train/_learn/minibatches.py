"""Cutting a batch into shuffled minibatches of real steps."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from rl_core.batch import MASK_KEYS, real_steps


class Minibatches:
    """Each pass visits every unit that has a real step once, in new random order.

    The minibatches of a pass are of near-equal size, at most `size` steps where the units allow:
    a leftover of a few steps would move the weights as far as a full minibatch, at random.

    Unless the batch is of whole episodes, they all have one size, however many steps are masked, so
    that one compiled graph serves a run. The pass begins again to fill up the last.
    """

    def __init__(self, batch: TensorDictBase, unit: str, size: int | None) -> None:
        self.data = batch.reshape(-1) if unit == "step" else batch.copy()
        rows, real = len(self.data), real_steps(self.data)
        self._rows = torch.arange(rows)
        if real is not None:
            self._rows = real.reshape(rows, -1).any(1).cpu().nonzero().squeeze(1)
            if self._common_size(size and size // self.data.batch_size[1:].numel()) == rows:
                self._fill_with_masked_repeats()
            elif real[self._rows].all():  # all that is left is real, and the loss has less to do
                self.data = self.data.exclude("mask")

        self._groups: list[Tensor] | None = None
        self._widest = 1  # the most rows in a unit
        if unit == "group" and len(self._rows):
            ids = batch["group_id"].reshape(rows, -1)[:, 0].cpu()[self._rows]
            self._groups = [self._rows[ids == group] for group in ids.unique()]
            self._widest = max(map(len, self._groups))
        self._units = units = len(self._groups or self._rows)
        most = size and max(size // (self.data.batch_size[1:].numel() * self._widest), 1)
        self._size = self._common_size(most) if units else None
        most = self._size or most
        self.count = math.ceil(units / most) if most else min(units, 1)
        """How many make a pass. Raise it to match another rank; some may then be None."""

    def _common_size(self, most: int | None) -> int | None:
        """What the minibatches would have if every step were real. Episodes differ in any case."""
        rows = len(self.data)
        count = 1 if most is None else math.ceil(rows / max(most, 1))
        return None if "group_id" in self.data else math.ceil(rows / count)

    def _fill_with_masked_repeats(self) -> None:
        """One minibatch is to give the batch's exact gradient, so here a repeat does not count.

        A loss that ignores the mask still sees only real steps.
        """
        real, rows = len(self._rows), len(self.data)
        if 0 < real < rows:
            self.data = self.data[torch.from_numpy(np.resize(self._rows.numpy(), rows))]
            for key in (key for key in MASK_KEYS if key in self.data):
                self.data[key][real:] = False
            self._rows = torch.arange(rows)

    def passes(self, epochs: int, *, at_once: bool) -> Sequence[Tensor | list[Tensor | None]]:
        """For each of so many passes, its minibatches' indices of `data`; or `at_once`, for all.

        Indices of one size come as the rows of a tensor.
        """
        device = next(x.device for x in self.data.values(True, True) if isinstance(x, Tensor))
        if self._size is not None:
            table = torch.stack([torch.randperm(self._units, device=device) for _ in range(epochs)])
            if self._units < len(self.data):
                table = self._rows.to(device)[table]
            if (length := self.count * self._size) != self._units:
                table = table.repeat(1, math.ceil(length / self._units))[:, :length]
            return table.reshape(1 if at_once else epochs, -1, self._size).unbind()
        passes = [self._uneven_pass() for _ in range(epochs)]
        if device.type != "cpu" and self._units:  # in one copy
            given = [x for each in passes for x in each if x is not None]
            moved = iter(torch.cat(given).to(device).split([len(x) for x in given]))
            passes = [[None if x is None else next(moved) for x in each] for each in passes]
        return [[index for each in passes for index in each]] if at_once else passes

    def _uneven_pass(self) -> list[Tensor | None]:
        order = torch.randperm(self._units) if self._units else self._rows
        if self._groups is None:
            shares = self._rows.index_select(0, order).tensor_split(self.count or 1)
        else:
            groups = ([self._groups[i] for i in x.tolist()] for x in order.tensor_split(self.count))
            shares = tuple(torch.cat(share) for share in groups if share)
        chunks = [share for share in shares if share.numel()]
        return [*chunks, *[None] * (self.count - len(chunks))]
