"""Sums over episodes that span batches."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from tensordict import TensorDictBase

from rl_core.batch import real_steps


class EpisodeSums:
    """Sums by `collector.traj_ids`, so batches may come from any worker in any order."""

    def __init__(self, columns: int) -> None:
        self.columns = columns
        self._ids: NDArray[np.int64] = np.zeros(0, np.int64)
        self._sums: NDArray[np.float64] = np.zeros((0, columns))

    def clear(self) -> None:
        """Forget the episodes that are open."""
        self._ids, self._sums = self._ids[:0], self._sums[:0]

    def add(
        self, batch: TensorDictBase, real: NDArray[np.bool_], steps: NDArray[np.float64]
    ) -> NDArray[np.float64]:
        """Add `steps`, a row for each `real` one, and return a row for each episode that ended."""
        done = batch["next", "done"].squeeze(-1).numpy(force=True)
        ids, done_in_row = frames_of(_episode_ids(batch, done), real), frames_of(done, real)
        # Each stretch of steps with one id is summed, and then joined to its episode.
        starts = _starts(ids)
        ids = np.concatenate([self._ids, ids[starts]])
        sums = np.concatenate([self._sums, np.add.reduceat(steps, starts)])
        ends = np.concatenate([np.zeros(len(self._ids)), np.add.reduceat(done_in_row, starts)])
        order = ids.argsort(kind="stable")
        starts = _starts(ids := ids[order])
        sums, ended = np.add.reduceat(sums[order], starts), np.add.reduceat(ends[order], starts) > 0
        self._ids, self._sums = ids[starts][~ended], sums[~ended]
        if ("collector", "traj_ids") not in batch:  # a row's last episode is its next first one
            self._ids = self._ids % len(done)
        return sums[ended]

    def state_dict(self) -> dict[str, Any]:
        return {"ids": self._ids.tolist(), "sums": self._sums.tolist()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._ids = np.array(state["ids"], np.int64)
        self._sums = np.array(state["sums"]).reshape(-1, self.columns)


def frame_mask(batch: TensorDictBase) -> NDArray[np.bool_]:
    """Which steps are frames, in the shape of the root flags without their last axis."""
    shape, real = batch["next", "done"].shape[:-1], real_steps(batch)
    return np.ones(shape, bool) if real is None else real.numpy(force=True)


def frames_of(values: NDArray[Any], real: NDArray[np.bool_]) -> NDArray[Any]:
    """`values[real]`, with no copy if all are real."""
    return values.reshape(real.size, *values.shape[real.ndim :]) if real.all() else values[real]


def _starts(ids: NDArray[np.int64]) -> NDArray[np.intp]:
    """Where each stretch of equal ids begins."""
    return np.concatenate([ids[:1] == ids[:1], ids[1:] != ids[:-1]]).nonzero()[0]


def _episode_ids(batch: TensorDictBase, done: NDArray[np.bool_]) -> NDArray[np.int64]:
    ids = batch.get(("collector", "traj_ids"), None)
    if ids is not None:
        by_row = ids.numpy(force=True).reshape(len(done), -1)
        return by_row if by_row.shape == done.shape else np.broadcast_to(by_row, done.shape)
    return (done.cumsum(1) - done) * len(done) + np.arange(len(done))[:, None]
