"""Cutting a batch into shuffled minibatches of real steps."""

import math
from collections.abc import Iterator

import torch
from tensordict import TensorDictBase, pad
from torch import Tensor

from rl_core.batch import real_steps


class Minibatches:
    """Each pass visits every unit that has a real step once, in new random order.

    The minibatches of a pass are of near-equal size, at most `size` steps where the units allow:
    a leftover of a few steps would move the weights as far as a full minibatch, at random.
    """

    def __init__(self, batch: TensorDictBase, unit: str, size: int | None) -> None:
        self.data = self._whole = batch.reshape(-1) if unit == "step" else batch.copy()
        self._episodes = "group_id" in batch
        rows, real = len(self.data), real_steps(self.data)
        self._rows = torch.arange(rows)
        if real is not None:
            self._rows = real.reshape(rows, -1).any(1).cpu().nonzero().squeeze(1)
            if real[self._rows].all():  # all that is left is real, and the loss has less to do
                self.data = self.data.exclude("mask")

        self._groups: list[Tensor] | None = None
        self._widest = 1  # the most rows in a unit
        if unit == "group" and len(self._rows):
            ids = batch["group_id"].reshape(rows, -1)[:, 0].cpu()[self._rows]
            self._groups = [self._rows[ids == group] for group in ids.unique()]
            self._widest = max(map(len, self._groups))
        self._units = units = len(self._groups or self._rows)
        most = size and max(size // (self.data.batch_size[1:].numel() * self._widest), 1)
        self._most_rows = most and most * self._widest
        self.pad_to: int | None = None
        self.count = math.ceil(units / most) if most else min(units, 1)
        """How many make a pass. Raise it to match another rank; some may then be None."""

    def shuffled(self) -> list[Tensor | None]:
        """A pass, as indices of `data`."""
        order = torch.randperm(self._units) if self._units else self._rows
        if self._groups is None:
            shares = self._rows.index_select(0, order).tensor_split(self.count or 1)
        else:
            groups = ([self._groups[i] for i in x.tolist()] for x in order.tensor_split(self.count))
            shares = tuple(torch.cat(share) for share in groups if share)
        chunks = [share for share in shares if share.numel()]
        return [*chunks, *[None] * (self.count - len(chunks))]

    def passes(self, epochs: int, *, at_once: bool) -> Iterator[list[Tensor | None]]:
        """The indices of each of so many passes; or `at_once`, of all as one list."""
        device = next(x.device for x in self.data.values(True, True) if isinstance(x, Tensor))
        passes = (self.shuffled() for _ in range(epochs))
        if at_once:
            yield [index for each in passes for index in each]
        elif device.type == "cpu" or not self._units:
            yield from passes
        else:  # in one copy
            drawn = list(passes)
            given = [x for each in drawn for x in each if x is not None]
            moved = iter(torch.cat(given).to(device).split([len(x) for x in given]))
            yield from ([None if x is None else next(moved) for x in each] for each in drawn)

    def fix_shapes(self) -> None:
        """Pad `data`, and set `pad_to`, so that few compiled graphs serve every batch."""
        data, rows = self._whole, len(self._whole)
        longest = math.ceil(self._units / max(self.count, 1)) * self._widest
        masked = real_steps(data) is not None
        if not masked and longest * self.count == rows and not self._episodes:
            return
        if self._episodes:  # their lengths differ from batch to batch
            sizes = [_round_up(size) for size in data.shape]
            data, self.pad_to = self._with_mask(data), _round_up(longest)
            self.data = pad(
                data,
                [x for old, new in zip(data.shape, sizes, strict=True) for x in (0, new - old)],
            )
            return
        most = min(self._most_rows or rows, rows)
        usual = math.ceil(rows / math.ceil(rows / most))  # if every step were real
        self.data, self.pad_to = self._with_mask(data), usual if longest <= usual else most

    def _with_mask(self, data: TensorDictBase) -> TensorDictBase:
        """A team's mask has an axis of agents, as its advantages have."""
        if "mask" in data:
            return data
        like = data.get("advantage", None)
        shape = (*data.shape, 1) if like is None else like.shape
        return data.copy().set(
            "mask",
            torch.ones(shape, dtype=torch.bool, device=None if like is None else like.device),
        )


def _round_up(size: int) -> int:
    """To a power of four."""
    return 4 ** math.ceil((max(size, 1) - 1).bit_length() / 2)
