"""The replay buffer."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rl_core import UsageError, check_memory, checked
from rl_core.batch import MASK_KEYS, real_steps
from rl_offpolicy._replay import buffer_file, kernels
from rl_offpolicy._replay.ring import Ring
from rl_offpolicy._replay.rows import (
    DONE,
    IS_INIT,
    REWARD,
    TRAJ_IDS,
    Columns,
    Key,
    name,
    to_columns,
    to_tensordict,
)
from rl_offpolicy._replay.samplers import Count, NothingToSample, RandomSampler, Sampler
from rl_offpolicy._replay.saved_rows import SavedRows
from rl_offpolicy._replay.storages import Storage

_RESERVED: list[Key] = [("index",), ("priority_weight",)]
_INDEX_BYTES = 8  # of each row, in memory with any storage: the ring's, and a sampler's


class ReplayBuffer:
    """Keeps the newest rows that it was given, and samples them. A refusal changes nothing.

    Args:
        storage: Where the rows are kept, and how many.
        sampler: Which are given; by default, any at random.
        batch_size: The rows in a sample.
    """

    @checked
    def __init__(
        self, *, storage: Storage, sampler: Sampler | None = None, batch_size: Count | None = None
    ) -> None:
        self.storage, self.sampler = storage, RandomSampler() if sampler is None else sampler
        for part, kind in ((self.storage, Storage), (self.sampler, Sampler)):
            if not isinstance(part, kind):
                raise UsageError(
                    f"{part!r} is not a {kind.__name__.lower()}: "
                    f"subclass rl_offpolicy.{kind.__name__}"
                )
            if getattr(part, "_taken", False):
                raise UsageError(f"each buffer needs a {kind.__name__.lower()} of its own")
        index = f"the index of a buffer of {storage.max_size:,} rows"
        check_memory(_INDEX_BYTES * storage.max_size, index, "lower storage.max_size")
        vars(self.storage)["_taken"] = vars(self.sampler)["_taken"] = True
        self.batch_size = batch_size
        self._ring = Ring(storage.max_size)
        self.sampler.set_state(self, {}, 0)

    def __len__(self) -> int:
        return len(self._ring)

    @property
    def written(self) -> int:
        """How many rows it has ever stored. The newest is in slot `(written - 1) % len(self)`."""
        return self._ring.written

    def extend(self, data: TensorDictBase | Sequence[TensorDictBase]) -> Tensor:
        """Copy in the real steps of `data`, earliest first, and return the slots that they took.

        `data` is `[rows]` or `[envs, time]`. Episodes are told apart by `collector.traj_ids`,
        `next.done` and `is_init`. Without ids, each env goes on from the call before, and
        `[rows]` counts as one env.
        """
        if isinstance(data, list | tuple) and data and isinstance(data[0], TensorDictBase):
            try:
                data = torch.stack(data)  # type: ignore[assignment]
            except (RuntimeError, KeyError) as error:
                raise UsageError(f"the rows are not all alike: {error}") from error
        if not isinstance(data, TensorDictBase) or data.ndim not in (1, 2):
            what = f"{list(data.shape)}" if isinstance(data, TensorDictBase) else type(data)
            raise UsageError(f"expected a TensorDict of shape [rows] or [envs, time], not {what}")
        rows, envs = _real_rows(data)
        ring = self._ring
        if len(envs) > ring.capacity:
            # An open episode must not go on across the steps that are dropped; none outlives this.
            rows, envs = {k: x[-ring.capacity :] for k, x in rows.items()}, envs[-ring.capacity :]
        if not len(envs):
            return torch.zeros(0, dtype=torch.int64)
        episodes = _episodes(rows, envs)
        self.storage._admit(rows)

        start = ring.written % ring.capacity
        if (room := ring.capacity - start) < len(envs):
            self.storage.write(start, {key: x[:room] for key, x in rows.items()})
            self.storage.write(0, {key: x[room:] for key, x in rows.items()})
        else:
            self.storage.write(start, rows)
        slots = torch.from_numpy(ring.advance(len(envs)))
        if episodes:
            ring.link(*episodes)
        self.sampler.extend(self, slots)
        return slots

    def sample(
        self, batch_size: int | None = None, *, n_steps: int = 1, gamma: float | None = None
    ) -> TensorDict:
        """A copy of some rows, with their slots as `index`.

        With `n_steps`, `next` is that many steps on, or as far as the episode is stored.
        `next.reward` is then the sum of the rewards between, discounted by `gamma`, and
        `steps_to_next_obs` says how many there were.
        """
        count = self.batch_size if batch_size is None else batch_size
        if not isinstance(count, int | np.integer) or count < 1:
            raise UsageError(f"give the buffer or sample() a batch_size from 1 up, not {count}")
        if not len(self):
            raise NothingToSample("the buffer is empty; extend it before sampling")
        layout = self.storage.layout
        if not isinstance(n_steps, int | np.integer) or not 0 <= (gamma or 0) <= 1:
            raise UsageError(f"n_steps must be whole and gamma from 0 to 1, not {n_steps}, {gamma}")
        if n_steps != 1 and (
            n_steps < 1 or gamma is None or not (DONE in layout and _rewards(layout))
        ):
            raise UsageError(
                "n_steps must be 1 or more, and needs gamma and rows with 'next.reward' and "
                "'next.done'"
            )
        index = self.sampler.sample(self, int(count))
        if type(self.sampler).__module__ != Sampler.__module__:  # an empty slot would read as noise
            index = torch.from_numpy(self._slots(index))
        if n_steps == 1 or gamma is None:
            sample = self.storage.read(index, layout)
        else:
            sample = self._look_ahead(index, n_steps, gamma)
        sample["index",] = index
        rows = to_tensordict(sample, index.shape[0])
        self.sampler.annotate(rows)
        return rows

    def follow(self, index: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """The slots of `length` steps of an episode, from each of the slots `index` on.

        Returns `[len(index), length]` slots, and for each row how many of them are steps. Where
        the episode ends or is not stored further, the last slot is repeated.
        """
        if length < 1:
            raise UsageError(f"length must be 1 or more, not {length}")
        slots, counts = kernels.follow(self._ring.gaps[: len(self)], _array(index), length)
        return torch.from_numpy(slots), torch.from_numpy(counts)

    def move(self, index: Tensor, steps: Tensor | int) -> tuple[Tensor, Tensor]:
        """The slots so many steps of an episode after the slots `index`; if negative, before.

        Each stops where its episode ends or is not stored further, so this also returns how many
        steps each has gone. It takes time in proportion to those.
        """
        slots = self._slots(index)
        wanted = np.broadcast_to(_array(steps), slots.shape).astype(np.int64)
        slots, gone = self._ring.move(slots, wanted)
        return torch.from_numpy(slots), torch.from_numpy(gone)

    def steps_left(self) -> Tensor:
        """For each filled slot, how many steps of its episode are stored from it on."""
        return torch.from_numpy(kernels.steps_left(self._ring.gaps, self._ring.written))

    def _look_ahead(self, index: Tensor, n_steps: int, gamma: float) -> Columns:
        slots, counts = kernels.follow(self._ring.gaps, index.numpy(), n_steps)
        read, layout = self.storage.read, self.storage.layout
        every, ahead = torch.from_numpy(slots.ravel()), np.arange(n_steps)
        masks = [key for key in layout if key[1:] == ("mask",) and key[0] != "next"]
        # A team's sum also ends before a step in which other agents are there than in the first.
        for key in masks:
            mask = _array(read(every, [key])[key]).reshape(*slots.shape, -1)
            counts = np.minimum(counts, (mask == mask[:, :1]).all(-1).cumprod(1).sum(1))
        last = torch.from_numpy(slots[np.arange(len(slots)), counts - 1])
        sample = read(index, [key for key in layout if key[0] != "next"])
        sample |= read(last, [key for key in layout if key[0] == "next"])
        weights = torch.from_numpy((ahead < counts[:, None]) * float(gamma) ** ahead).unsqueeze(1)
        for key, stored in read(every, _rewards(layout)).items():
            rewards = stored if stored.is_floating_point() else stored.float()
            total = weights.to(rewards).bmm(rewards.view(*slots.shape, -1))
            sample[key] = total.view(sample[key].shape)
        sample["steps_to_next_obs",] = torch.from_numpy(counts[:, None]).to(rewards.device)
        return sample

    def __iter__(self) -> Iterator[TensorDict]:
        """Samples without end, or for one whole pass if the sampler makes passes."""
        self.sampler.start_pass()
        while True:
            yield self.sample()
            if self.sampler.ran_out:
                return

    def __getitem__(self, index: int | slice | Sequence[int] | Tensor) -> TensorDictBase:
        """A copy of the rows in these slots."""
        if isinstance(index, int):
            return self[[range(len(self))[index]]][0]
        slots = self._slots(np.arange(*index.indices(len(self))) if type(index) is slice else index)
        rows = self.storage.read(torch.from_numpy(slots), self.storage.layout)
        return to_tensordict(rows, len(slots))

    def update_priority(self, index: ArrayLike, priority: ArrayLike) -> None:
        """Give the rows in these slots a priority each, or all the same one."""
        slots, values = self._slots(index), _array(priority).astype(np.float64).ravel()
        if len(values) == 1:
            values = values.repeat(len(slots))
        if len(values) != len(slots):
            raise UsageError(f"there are {len(values)} priorities for {len(slots)} indices")
        if not (valid := (values >= 0) & (values < np.inf)).all():
            raise UsageError(f"a priority must be finite and not negative, not {values[~valid][0]}")
        if len(slots):
            self.sampler.update_priority(torch.from_numpy(slots), torch.from_numpy(values))

    def _slots(self, index: ArrayLike) -> NDArray[np.int64]:
        slots = _array(index).ravel()
        if len(slots) and slots.dtype.kind not in "iu":
            raise UsageError(f"an index must be a whole number, not {slots.dtype}")
        if (outside := (slots < 0) | (slots >= len(self))).any():
            raise UsageError(f"index {slots[outside][0]} is not among the {len(self):,} rows")
        return slots.astype(np.int64)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the rows and the sampler's state to one safetensors file, whole or not at all."""
        buffer_file.write(path, self.state_dict())

    def load(self, path: str | os.PathLike[str]) -> None:
        """Replace the contents by a saved buffer's, which may have had other parts."""
        self.load_state_dict(buffer_file.read(path))

    def state_dict(self) -> dict[str, Any]:
        """The contents. The rows may share memory with the buffer."""
        ring = self._ring
        return {
            "format": buffer_file.FORMAT,
            "capacity": ring.capacity,
            "written": ring.written,
            **(self.storage._saved(len(ring)) if len(ring) else {"rows": []}),
            "episodes": {
                "gaps": torch.tensor(ring.gaps[: len(ring)]),
                "open_ids": torch.tensor(ring.open_ids),
                "open_rows": torch.tensor(ring.open_rows),
            },
            "sampler": self.sampler.get_state(self),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        buffer_file.refuse_newer(state["format"], "the buffer")
        ring, count = Ring(self._ring.capacity), min(state["written"], state["capacity"])
        if count > ring.capacity:
            raise UsageError(
                f"the saved buffer has {count:,} rows, and the storage's max_size is "
                f"{ring.capacity:,}; raise it"
            )
        # In a ring of another size the oldest row goes first; in the same, each keeps its slot.
        ring.written = state["written"] if state["capacity"] == ring.capacity else count
        shift = (state["written"] - ring.written) % max(count, 1)
        if count:
            saved = SavedRows(state)
            self.storage._admit(saved.read(torch.arange(1)))
            self.storage._restore(saved, shift)
        episodes = {key: x.numpy() for key, x in state["episodes"].items()}
        ring.gaps[:count] = np.roll(episodes["gaps"], -shift)
        ring.open_ids = episodes["open_ids"].copy()
        ring.open_rows = episodes["open_rows"] - (state["written"] - ring.written)
        self._ring = ring
        self.sampler.set_state(self, state["sampler"], shift)


def _rewards(layout: Mapping[Key, Any]) -> list[Key]:
    """Where one agent's reward is, or each team's."""
    of_teams = (key for key in layout if key[::2] == REWARD and len(key) == 3)
    teams: list[Key] = [key for key in of_teams if (*key[:2], "terminated") in layout]
    return [REWARD] if REWARD in layout else teams


def _array(values: ArrayLike) -> NDArray[Any]:
    return values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)


def _one_a_step(columns: Columns, key: Key, steps: int) -> NDArray[Any]:
    if columns[key].numel() != steps:
        raise UsageError(f"{name(key)} has {columns[key].numel()} values for {steps} steps")
    return _array(columns[key]).ravel()


def _real_rows(data: TensorDictBase) -> tuple[Columns, Any]:
    """The steps that no mask leaves out, in order of time, and the env of each."""
    columns, steps = to_columns(data), data.shape.numel()
    for key in columns.keys() & _RESERVED:
        raise UsageError(f"{name(key)} is the buffer's to write; rename or exclude that entry")
    masks = columns.keys() & MASK_KEYS
    if data.ndim == 1 and not masks:
        return columns, np.zeros(steps, np.int64)
    for key in masks:
        _one_a_step(columns, key, steps)
        del columns[key]
    real = np.ones(steps, bool) if (mask := real_steps(data)) is None else _array(mask)
    length = data.shape[-1]
    times, envs = np.nonzero(real.reshape(data.shape[:-1].numel(), length).T)
    order = torch.from_numpy(envs * length + times)
    orders = {device: order.to(device) for device in {x.device for x in columns.values()}}
    rows = {
        key: x.flatten(0, data.ndim - 1).index_select(0, orders[x.device])
        for key, x in columns.items()
    }
    return rows, envs


def _episodes(rows: Columns, envs: NDArray[np.int64]) -> tuple[Any, Any, Any] | None:
    """Each row's episode, and whether it is its first and its last; None if the rows do not say."""
    if TRAJ_IDS not in rows and DONE not in rows:
        return None
    count = len(envs)
    ids = _one_a_step(rows, TRAJ_IDS, count).astype(np.int64) if TRAJ_IDS in rows else envs
    first, last = (
        _one_a_step(rows, key, count).astype(bool) if key in rows else np.zeros(count, bool)
        for key in (IS_INIT, DONE)
    )
    return ids, first, last
