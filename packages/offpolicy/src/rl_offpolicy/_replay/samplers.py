"""Which rows a buffer gives. All draw from torch's global generator."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import torch
from annotated_types import Interval
from numpy.typing import NDArray
from tensordict import TensorDictBase
from torch import Tensor

from rl_core import UsageError, checked
from rl_offpolicy._replay import kernels

if TYPE_CHECKING:
    from rl_offpolicy._replay.buffer import ReplayBuffer

Count = Annotated[int, Interval(ge=1, le=10**8)]
_FLOAT = np.finfo(np.float32)


class NothingToSample(UsageError):
    """The buffer does not yet hold what a sample needs."""


class Sampler(ABC):
    """Picks the rows of each sample. Subclass it and write `sample`; the rest is optional.

    A row is known by its slot, from 0 to `len(buffer) - 1`. The `n`th row that was ever written
    lies in slot `n % buffer.storage.max_size`. Draw from torch's global generator, which runs seed
    and checkpoint.
    """

    ran_out = False
    """Set it when a sample ends a pass over the buffer, to end `for batch in buffer`."""

    @abstractmethod
    def sample(self, buffer: ReplayBuffer, batch_size: int) -> Tensor:
        """The slots of a sample, as whole numbers. `NothingToSample` waits for more rows."""

    def annotate(self, sample: TensorDictBase) -> None:
        """Change a sample, or add to it, such as a `priority_weight`. Its slots are in `index`."""
        return

    def start_pass(self) -> None:
        """Called when an iteration over the buffer starts."""
        return

    def extend(self, buffer: ReplayBuffer, slots: Tensor) -> None:
        """Called after new rows have been written into `slots`."""
        return

    def update_priority(self, slots: Tensor, priority: Tensor) -> None:
        """If you override this, the learner calls it with each sample's `td_error`."""
        return

    def get_state(self, buffer: ReplayBuffer) -> dict[str, Tensor]:
        """What to save with the buffer, in its file and in checkpoints."""
        return {}

    def set_state(self, buffer: ReplayBuffer, state: Mapping[str, Tensor], shift: int) -> None:
        """Start afresh on a buffer that has just been made or loaded.

        Args:
            buffer: It may hold rows already.
            state: What `get_state` gave. It may be empty, or from another kind of sampler.
            shift: The slot that the present slot 0 had then. It is 0 unless the size has changed.
        """
        return


class RandomSampler(Sampler):
    """Every row is equally likely, and may come more than once."""

    def sample(self, buffer: ReplayBuffer, batch_size: int) -> Tensor:
        return torch.randint(len(buffer), (batch_size,))


class SamplerWithoutReplacement(Sampler):
    """Gives each row once in a pass. Slots that are filled during a pass wait for the next.

    Args:
        drop_last: Leave out a pass's last batch if it would be short.
        shuffle: Take the rows in a random order, and not in that of their slots.
    """

    @checked
    def __init__(self, *, drop_last: bool = False, shuffle: bool = True) -> None:
        self.drop_last, self.shuffle = drop_last, shuffle
        self.start_pass()

    def start_pass(self) -> None:
        self._left = torch.zeros(0, dtype=torch.int32)

    def sample(self, buffer: ReplayBuffer, batch_size: int) -> Tensor:
        least = batch_size if self.drop_last else 1
        if len(buffer) < least:
            raise NothingToSample(
                f"drop_last needs {batch_size} rows, and the buffer has {len(buffer)}"
            )
        if self._left.shape[0] < least:
            order = torch.randperm if self.shuffle else torch.arange
            self._left = order(len(buffer), dtype=torch.int32)
        index, self._left = self._left[:batch_size], self._left[batch_size:]
        self.ran_out = self._left.shape[0] < least
        return index.long()

    def get_state(self, buffer: ReplayBuffer) -> dict[str, Tensor]:
        return {"left": self._left.clone()}

    def set_state(self, buffer: ReplayBuffer, state: Mapping[str, Tensor], shift: int) -> None:
        self.start_pass()
        if "left" in state:
            self._left = (state["left"] - shift) % max(len(buffer), 1)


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

    def sample(self, buffer: ReplayBuffer, batch_size: int) -> Tensor:
        length = self._length(batch_size)
        wanted, gaps = batch_size // length, buffer._ring.gaps[: len(buffer)]
        # Try random starts, which costs the same in any buffer. Only if few fit, list all that do.
        for tries in (2 * wanted + 8, 32 * wanted):
            slots, counts = kernels.follow(gaps, torch.randint(len(gaps), (tries,)).numpy(), length)
            if len(whole := slots[counts == length]) >= wanted:
                return torch.from_numpy(whole[:wanted].ravel())
        left = buffer.steps_left()
        if not len(starts := (left >= length).nonzero().squeeze(1)):
            raise NothingToSample(
                f"a slice needs {length} steps of one episode, and the most that the buffer has is "
                f"{int(left.max())}. It knows episodes by 'next.done' and 'collector.traj_ids'."
            )
        return buffer.follow(starts[torch.randint(len(starts), (wanted,))], length)[0].flatten()

    def annotate(self, sample: TensorDictBase) -> None:
        length = self._length(sample.batch_size[0])
        entries: dict[Any, Any] = dict(sample.items())  # a dict is faster to ask
        if "is_init" in entries:
            entries["is_init"][::length] = True
        if "next" in entries and "done" in (following := dict(entries["next"].items())):
            ends = following["done"][length - 1 :: length]
            if "truncated" in following:
                following["truncated"][length - 1 :: length].masked_fill_(ends == 0, True)
            ends.fill_(True)


class PrioritizedSampler(Sampler):
    """Draws a row in proportion to its mass, `(priority + eps) ** alpha`, in O(log n).

    A new row has the highest priority given so far, or 1. A sample's `priority_weight` is
    `(least mass / mass) ** beta` (Schaul et al. 2016, arXiv:1511.05952).

    Args:
        alpha: How much priorities count; 0 is uniform. A later change takes a pass over all rows.
        beta: How much of the bias the weights undo; 1 is all of it. It may be changed later.
        eps: Keeps a row of priority 0 from never being drawn.
    """

    _made_with: tuple[float, float] | None = None  # the masses' alpha and eps; 0.1.0 kept none

    @checked
    def __init__(
        self,
        *,
        alpha: Annotated[float, Interval(ge=0, le=10)] = 0.6,
        beta: Annotated[float, Interval(ge=0, le=10)] = 0.4,
        eps: Annotated[float, Interval(ge=0)] = 1e-8,
    ) -> None:
        self.alpha, self.beta, self.eps = alpha, beta, eps

    def set_state(self, buffer: ReplayBuffer, state: Mapping[str, Tensor], shift: int) -> None:
        sizes = [-(-buffer.storage.max_size // kernels.FAN)]  # the nodes of each level
        while sizes[-1] > 1:
            sizes.append(-(-sizes[-1] // kernels.FAN))
        ends = np.cumsum([size * kernels.FAN for size in sizes[1:]] + [1])
        self._levels = np.concatenate([[0], ends[:-1]]).astype(np.int64)
        self._masses = np.zeros(sizes[0] * kernels.FAN, np.float32)
        self._sums, self._least = np.zeros(ends[-1]), np.full(ends[-1], np.inf, np.float32)
        self._highest, self._made_with = 1.0, (self.alpha, self.eps)
        slots = np.arange(len(buffer))
        if "masses" in state:
            alpha, eps, self._highest = state["settings"].tolist()
            self._made_with = alpha, eps
            self._set(slots, np.roll(state["masses"].numpy(), -shift))
        elif len(slots):
            self.extend(buffer, torch.from_numpy(slots))

    def get_state(self, buffer: ReplayBuffer) -> dict[str, Tensor]:
        made_with = self._made_with or (self.alpha, self.eps)
        settings = torch.tensor([*made_with, self._highest], dtype=torch.float64)
        return {"masses": torch.tensor(self._masses[: len(buffer)]), "settings": settings}

    def extend(self, buffer: ReplayBuffer, slots: Tensor) -> None:
        self._follow_settings()
        self._set(slots.numpy(), self._mass(np.array([self._highest])).repeat(len(slots)))

    def update_priority(self, slots: Tensor, priority: Tensor) -> None:
        self._follow_settings()
        values = priority.numpy()
        self._highest = max(self._highest, float(values.max()))
        self._set(slots.numpy(), self._mass(values))

    def _follow_settings(self) -> None:
        """Convert the masses, if `alpha` or `eps` has changed since they were worked out."""
        now = self.alpha, self.eps
        (alpha, eps), self._made_with = self._made_with or now, now
        if (alpha, eps) != now:
            slots = np.flatnonzero(self._masses)
            priorities = np.full(len(slots), self._highest)
            if alpha:  # with 0, the masses say nothing of them
                priorities = (self._masses[slots].astype(np.float64) ** (1 / alpha) - eps).clip(0)
            self._set(slots, self._mass(priorities))

    def _mass(self, priority: NDArray[Any]) -> NDArray[np.float32]:
        return (
            ((priority + self.eps) ** self.alpha).clip(_FLOAT.tiny, _FLOAT.max).astype(np.float32)
        )

    def _set(self, slots: NDArray[np.int64], masses: NDArray[np.float32]) -> None:
        kernels.set_masses(self._masses, self._sums, self._least, self._levels, slots, masses)

    def sample(self, buffer: ReplayBuffer, batch_size: int) -> Tensor:
        self._follow_settings()
        fractions = torch.rand(batch_size, dtype=torch.float64).numpy()
        slots = kernels.find_masses(self._masses, self._sums, self._levels, fractions)
        return torch.from_numpy(slots)

    def annotate(self, sample: TensorDictBase) -> None:
        weight = (np.float64(self._least[-1]) / self._masses[sample["index"].numpy()]) ** self.beta
        sample.set("priority_weight", torch.from_numpy(weight.astype(np.float32)))
