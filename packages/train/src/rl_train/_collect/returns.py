"""The returns of episodes that span batches."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from tensordict import TensorDictBase

from rl_train._groups import Group, agent_rewards, prefixed, real_steps
from rl_train._processes import torchrun


class Returns:
    """Sums rewards by `collector.traj_ids`, so batches may come from any worker in any order."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self.groups = groups
        self._ids: Any = np.zeros(0, np.int64)
        self._sums: Any = np.zeros((0, len(groups) + 1))  # each group's return, then the length

    def add(self, batch: TensorDictBase) -> tuple[int, dict[str, float]]:
        """The frames of all ranks' batches, and the metrics of the episodes that ended in them."""
        real = real_steps(batch).numpy(force=True)
        rewards, sizes = agent_rewards(batch, self.groups)
        done = batch["next", "done"].squeeze(-1).numpy(force=True)
        ids = _episode_ids(batch, done)
        steps: Any = np.column_stack([rewards.numpy(force=True)[real], np.ones(real.sum())])
        every, place = np.unique(np.concatenate([self._ids, ids[real]]), return_inverse=True)
        rows = np.concatenate([self._sums, steps])
        sums = np.column_stack([np.bincount(place, column, len(every)) for column in rows.T])
        ended = np.isin(every, ids[real & done])
        self._ids, self._sums = every[~ended], sums[~ended]
        if ("collector", "traj_ids") not in batch:  # a row's last episode is its next first one
            self._ids = self._ids % len(done)
        frames, episodes = zip(*torchrun.gather((len(steps), sums[ended])), strict=True)
        return sum(frames), summarise(np.concatenate(episodes), self.groups, sizes)

    def state_dict(self) -> dict[str, Any]:
        return {"ids": self._ids.tolist(), "sums": self._sums.tolist()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._ids = np.array(state["ids"], np.int64)
        self._sums = np.array(state["sums"]).reshape(-1, len(self.groups) + 1)


def _episode_ids(batch: TensorDictBase, done: Any) -> Any:
    ids = batch.get(("collector", "traj_ids"), None)
    if ids is not None:
        return np.broadcast_to(ids.numpy(force=True).reshape(len(done), -1), done.shape)
    return (done.cumsum(1) - done) * len(done) + np.arange(len(done))[:, None]


def summarise(episodes: Any, groups: Sequence[Group], sizes: list[int]) -> dict[str, float]:
    """Metrics of `episodes`, whose rows hold each group's return and then the length."""
    if not len(episodes):
        return {"episodes": 0}
    overall = np.average(episodes[:, :-1], axis=1, weights=sizes)
    return {
        "return_mean": float(overall.mean()),
        "return_std": float(overall.std()),
        "episodes": len(episodes),
        "length_mean": float(episodes[:, -1].mean()),
        **{
            prefixed(group, "return_mean"): float(episodes[:, index].mean())
            for index, group in enumerate(groups)
            if group
        },
    }
