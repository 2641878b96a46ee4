"""The metrics of what a run has collected."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from rl_core import Env, distributed, optional
from rl_train._collect.episode_sums import EpisodeSums, frame_mask, frames_of
from rl_train._collect.infos import Infos
from rl_train._collect.sides import ONE_REWARD, Scoreboard


class Returns:
    """Follows the returns, the lengths and the infos of episodes from batch to batch."""

    def __init__(self, env: Env, loss: object = None) -> None:
        losses = loss.values() if isinstance(loss, dict) else [loss]
        as_one = any(optional.Loss(x).learns_whole_side for x in losses)
        self._board, self._infos = Scoreboard(env, one_reward=as_one), Infos(env)
        # For each open episode: the board's returns so far, and then its length.
        self.columns = self._board.width + 1
        self._returns = EpisodeSums(self.columns)
        # For each: the infos' sums so far, and then whether its first step is among them.
        self._info_sums = EpisodeSums(len(self._infos.names) + 1)

    def add(self, batch: TensorDictBase) -> tuple[int, dict[str, float]]:
        """The frames of all ranks' batches, and the metrics of the episodes that ended in them."""
        real = frame_mask(batch)
        if self._board.groups[0] == () and ("next", "reward") not in batch:  # it is supervised
            return sum(distributed.all_gather(int(real.sum()))), {}
        if self._board.one_reward:
            self._board.note_pay(batch)
            self._board.one_reward = all(distributed.all_gather(self._board.one_reward))
        steps = np.ones((np.count_nonzero(real), self.columns))
        steps[:, :-1] = frames_of(self._board.rewards(batch), real)
        own = len(steps), self._returns.add(batch, real, steps)
        frames, episodes = zip(*distributed.all_gather(own), strict=True)
        metrics = self._board.summarise(np.concatenate(episodes))
        if self._infos.names:
            starts = batch["is_init"].numpy(force=True)
            steps = frames_of(np.concatenate([self._infos.add(batch), starts], -1), real)
            ended = self._info_sums.add(batch, real, steps)
            self._infos.add_episodes(ended[ended[:, -1] > 0, :-1])
            metrics |= self._infos.means(over_ranks=True)
        return sum(frames), metrics

    def carried(self) -> dict[str, Tensor]:
        """What training has shown of the env's rewards, which an evaluation may not show again."""
        return {ONE_REWARD: torch.tensor(True)} if self._board.one_reward else {}

    def load_carried(self, read: Callable[[], Mapping[str, Tensor]]) -> None:
        if self._board.one_reward:
            self._board.one_reward = distributed.on_rank_zero(lambda: ONE_REWARD in read())

    def clear(self) -> None:
        """Forget the episodes that are open."""
        self._returns.clear()
        self._info_sums.clear()

    def state_dict(self) -> dict[str, Any]:
        infos = {"names": self._infos.names, **self._info_sums.state_dict()}
        return self._returns.state_dict() | {"infos": infos}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._returns.load_state_dict(state)
        if state["infos"]["names"] == self._infos.names:
            self._info_sums.load_state_dict(state["infos"])


def action_deviations(batch: TensorDictBase, env: Env) -> dict[str, float]:
    """The mean `scale` of a normal policy's actions, for one agent or for each team."""
    scales = {team: batch.get((team, "scale") if team else "scale", None) for team in env.groups}
    return {
        f"{team}/action_std" if team else "action_std": float(scale.mean())
        for team, scale in scales.items()
        if isinstance(scale, Tensor) and scale.is_floating_point()
    }
