"""The returns of episodes that span batches."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import TensorDictBase
from torch import Tensor

from rl_core import distributed
from rl_core.batch import blank, real_steps, team_view

Team = str | tuple[()]


class Returns:
    """Sums rewards by `collector.traj_ids`, so batches may come from any worker in any order."""

    def __init__(self, groups: Sequence[Team]) -> None:
        self.groups = groups
        self._ids: NDArray[np.int64] = np.zeros(0, np.int64)
        # For each open episode: every team's return so far, and then its length.
        self._sums: NDArray[Any] = np.zeros((0, len(groups) + 1))

    def add(self, batch: TensorDictBase) -> tuple[int, dict[str, float]]:
        """The frames of all ranks' batches, and the metrics of the episodes that ended in them."""
        real = frame_mask(batch)
        if self.groups[0] == () and ("next", "reward") not in batch:  # as in supervised learning
            return sum(distributed.all_gather(int(real.sum()))), {}
        rewards, sizes = agent_rewards(batch, self.groups)
        done = batch["next", "done"].squeeze(-1).numpy(force=True)
        ids = _episode_ids(batch, done)
        steps: NDArray[np.float64] = np.column_stack(
            [rewards.numpy(force=True)[real], np.ones(real.sum())]
        )
        every, place = np.unique(np.concatenate([self._ids, ids[real]]), return_inverse=True)
        rows = np.concatenate([self._sums, steps])
        sums = np.column_stack([np.bincount(place, column, len(every)) for column in rows.T])
        ended = np.isin(every, ids[real & done])
        self._ids, self._sums = every[~ended], sums[~ended]
        if ("collector", "traj_ids") not in batch:  # a row's last episode is its next first one
            self._ids = self._ids % len(done)
        frames, episodes = zip(*distributed.all_gather((len(steps), sums[ended])), strict=True)
        return sum(frames), summarise(np.concatenate(episodes), self.groups, sizes)

    def state_dict(self) -> dict[str, Any]:
        return {"ids": self._ids.tolist(), "sums": self._sums.tolist()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._ids = np.array(state["ids"], np.int64)
        self._sums = np.array(state["sums"]).reshape(-1, len(self.groups) + 1)


def frame_mask(batch: TensorDictBase) -> NDArray[np.bool_]:
    """Which steps are frames, in the shape of the root flags without their last axis."""
    shape, real = batch["next", "done"].shape[:-1], real_steps(batch)
    return np.ones(shape, bool) if real is None else real.numpy(force=True)


def agent_rewards(batch: TensorDictBase, teams: Sequence[Team]) -> tuple[Tensor, list[int]]:
    """The mean raw reward of one agent of each team, `[..., teams]`, and the teams' sizes."""
    columns, sizes = [], []
    for team in teams:
        view = team_view(batch, team, teams)
        reward = view["next"].get("raw_reward", view["next", "reward"]).cpu().double()
        if (real := real_steps(view)) is not None:
            reward = blank(reward, real.cpu())
        columns.append(reward.mean(-2) if team else reward)
        sizes.append(reward.shape[-2] if team else 1)
    return torch.cat(columns, -1), sizes


def _episode_ids(batch: TensorDictBase, done: NDArray[np.bool_]) -> NDArray[np.int64]:
    ids = batch.get(("collector", "traj_ids"), None)
    if ids is not None:
        return np.broadcast_to(ids.numpy(force=True).reshape(len(done), -1), done.shape)
    return (done.cumsum(1) - done) * len(done) + np.arange(len(done))[:, None]


def summarise(episodes: NDArray[Any], groups: Sequence[Team], sizes: list[int]) -> dict[str, float]:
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
            f"{group}/return_mean": float(episodes[:, index].mean())
            for index, group in enumerate(groups)
            if group
        },
    }
