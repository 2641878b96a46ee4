"""Which rows a buffer gives. All draw from torch's global generator."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
import torch
from annotated_types import Interval
from torch import Tensor

from rl_core import UsageError, checked
from rl_offpolicy._replay import kernels
from rl_offpolicy._replay.ring import Ring
from rl_offpolicy._replay.rows import DONE, IS_INIT, TRUNCATED, Columns

Count = Annotated[int, Interval(ge=1, le=10**8)]
_FLOAT = np.finfo(np.float32)


class NothingToSample(UsageError):
    """The buffer does not yet hold what a sample needs."""


class Sampler(ABC):
    """Only `_draw` is required; the rest are events that a sampler may answer."""

    _ran_out = False
    """Whether the latest draw ended a pass over the buffer."""

    @abstractmethod
    def _draw(self, ring: Ring, count: int) -> Tensor:
        """The slots of a sample."""

    def _annotate(self, sample: Columns, index: Tensor) -> None:
        """Add to a sample, or change it."""
        return

    def _start_pass(self) -> None:
        return

    def _on_write(self, ring: Ring, slots: Any) -> None:
        return

    def _on_priority(self, slots: Any, priority: Any) -> None:
        return

    def _saved(self, ring: Ring) -> dict[str, Tensor]:
        return {}

    def _restore(self, ring: Ring, saved: Mapping[str, Tensor], shift: int) -> None:
        """Start afresh on `ring`, whose slot 0 was slot `shift`. `saved` may be another kind's."""
        return


class RandomSampler(Sampler):
    """Every row is equally likely, and may come more than once."""

    def _draw(self, ring: Ring, count: int) -> Tensor:
        return torch.randint(len(ring), (count,))


class SamplerWithoutReplacement(Sampler):
    """Gives each row once in a pass. Slots that are filled during a pass wait for the next.

    Args:
        drop_last: Leave out a pass's last batch if it would be short.
        shuffle: Take the rows in a random order, and not in that of their slots.
    """

    @checked
    def __init__(self, *, drop_last: bool = False, shuffle: bool = True) -> None:
        self.drop_last, self.shuffle = drop_last, shuffle
        self._start_pass()

    def _start_pass(self) -> None:
        self._left = torch.zeros(0, dtype=torch.int32)

    def _draw(self, ring: Ring, count: int) -> Tensor:
        least = count if self.drop_last else 1
        if len(ring) < least:
            raise NothingToSample(f"drop_last needs {count} rows, and the buffer has {len(ring)}")
        if self._left.shape[0] < least:
            order = torch.randperm if self.shuffle else torch.arange
            self._left = order(len(ring), dtype=torch.int32)
        index, self._left = self._left[:count], self._left[count:]
        self._ran_out = self._left.shape[0] < least
        return index.long()

    def _saved(self, ring: Ring) -> dict[str, Tensor]:
        return {"left": self._left.clone()}

    def _restore(self, ring: Ring, saved: Mapping[str, Tensor], shift: int) -> None:
        self._start_pass()
        if "left" in saved:
            self._left = (saved["left"] - shift) % max(len(ring), 1)


class SliceSampler(Sampler):
    """Gives runs of consecutive steps, each from one episode, one after another in the batch.

    Every possible slice is equally likely. Its first step is marked `is_init`, and its last
    `next.done` and `next.truncated` unless it ended already, so that no trace runs into the next.

    Args:
        slice_len: The steps in a slice.
        num_slices: Or the slices in a batch.
    """

    @checked
    def __init__(self, *, slice_len: Count | None = None, num_slices: Count | None = None) -> None:
        if (slice_len is None) == (num_slices is None):
            raise UsageError("a slice sampler needs either slice_len or num_slices")
        self.slice_len, self.num_slices = slice_len, num_slices

    def _length(self, count: int) -> int:
        given = self.slice_len or self.num_slices or 1
        if count % given:
            option = "slice_len" if self.slice_len else "num_slices"
            raise UsageError(f"the batch size, {count}, must be a multiple of {option}, {given}")
        return self.slice_len or count // given

    def _draw(self, ring: Ring, count: int) -> Tensor:
        length = self._length(count)
        wanted = count // length
        # Try random starts, which costs the same in any buffer. Only if few fit, list all that do.
        for tries in (2 * wanted + 8, 32 * wanted):
            starts = torch.randint(len(ring), (tries,)).numpy()
            slots, counts = kernels.follow(ring.gaps, starts, length)
            if len(whole := slots[counts == length]) >= wanted:
                return torch.from_numpy(whole[:wanted].ravel())
        left = kernels.steps_left(ring.gaps, ring.written)
        if not len(starts := np.flatnonzero(left >= length)):
            raise NothingToSample(
                f"a slice needs {length} steps of one episode, and the most that the buffer has is "
                f"{left.max()}. It knows episodes by 'next.done' and 'collector.traj_ids'."
            )
        starts = starts[torch.randint(len(starts), (wanted,)).numpy()]
        return torch.from_numpy(kernels.follow(ring.gaps, starts, length)[0].ravel())

    def _annotate(self, sample: Columns, index: Tensor) -> None:
        length = self._length(index.shape[0])
        if IS_INIT in sample:
            sample[IS_INIT][::length] = True
        if DONE in sample:
            ends = sample[DONE][length - 1 :: length]
            if TRUNCATED in sample:
                sample[TRUNCATED][length - 1 :: length].masked_fill_(ends == 0, True)
            ends.fill_(True)


class PrioritizedSampler(Sampler):
    """Draws a row in proportion to its mass, `(priority + eps) ** alpha`, in O(log n).

    A new row has the highest priority given so far, or 1. A sample's `priority_weight` is
    `(least mass / mass) ** beta` (Schaul et al. 2016, arXiv:1511.05952).

    Args:
        alpha: How much priorities count; 0 is uniform.
        beta: How much of the bias the weights undo; 1 is all of it. It may be changed later.
        eps: Keeps a row of priority 0 from never being drawn.
    """

    @checked
    def __init__(
        self,
        *,
        alpha: Annotated[float, Interval(ge=0, le=10)] = 0.6,
        beta: Annotated[float, Interval(ge=0, le=10)] = 0.4,
        eps: Annotated[float, Interval(ge=0)] = 1e-8,
    ) -> None:
        self.alpha, self.beta, self.eps = alpha, beta, eps

    def _restore(self, ring: Ring, saved: Mapping[str, Tensor], shift: int) -> None:
        sizes = [-(-ring.capacity // kernels.FAN)]  # the nodes of each level
        while sizes[-1] > 1:
            sizes.append(-(-sizes[-1] // kernels.FAN))
        ends = np.cumsum([size * kernels.FAN for size in sizes[1:]] + [1])
        self._levels = np.concatenate([[0], ends[:-1]]).astype(np.int64)
        self._masses = np.zeros(sizes[0] * kernels.FAN, np.float32)
        self._sums, self._least = np.zeros(ends[-1]), np.full(ends[-1], np.inf, np.float32)
        self._highest = 1.0
        slots = np.arange(len(ring))
        if "masses" in saved and saved["settings"][:2].tolist() == [self.alpha, self.eps]:
            self._highest = float(saved["settings"][2])
            self._set(slots, np.roll(saved["masses"].numpy(), -shift))
        elif len(slots):
            self._on_write(ring, slots)

    def _saved(self, ring: Ring) -> dict[str, Tensor]:
        settings = torch.tensor([self.alpha, self.eps, self._highest], dtype=torch.float64)
        return {"masses": torch.tensor(self._masses[: len(ring)]), "settings": settings}

    def _on_write(self, ring: Ring, slots: Any) -> None:
        self._set(slots, self._mass(np.array([self._highest])).repeat(len(slots)))

    def _on_priority(self, slots: Any, priority: Any) -> None:
        self._highest = max(self._highest, float(priority.max()))
        self._set(slots, self._mass(priority))

    def _mass(self, priority: Any) -> Any:
        return (
            ((priority + self.eps) ** self.alpha).clip(_FLOAT.tiny, _FLOAT.max).astype(np.float32)
        )

    def _set(self, slots: Any, masses: Any) -> None:
        kernels.set_masses(self._masses, self._sums, self._least, self._levels, slots, masses)

    def _draw(self, ring: Ring, count: int) -> Tensor:
        fractions = torch.rand(count, dtype=torch.float64).numpy()
        slots = kernels.find_masses(self._masses, self._sums, self._levels, fractions)
        return torch.from_numpy(slots)

    def _annotate(self, sample: Columns, index: Tensor) -> None:
        weight = (np.float64(self._least[-1]) / self._masses[index.numpy()]) ** self.beta
        sample["priority_weight",] = torch.from_numpy(weight.astype(np.float32))
