"""Whose returns a run reports, and who can play against whom."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tensordict import TensorDictBase

from rl_core import Env, optional, refuse, sides_by_team
from rl_core.batch import blank, real_steps, team_view

MOST_PLAYERS = 8
ONE_REWARD = "returns.one_reward"
"""A checkpoint carries this name while its run's `Scoreboard.one_reward` is true."""
ASK = 'say who wins together, as in env.sides = { red = ["red_0", "red_1"], blue = ["blue_0"] }'


@dataclass(frozen=True)
class Side:
    """Agents who win together, with their places in each team that has any of them."""

    name: str
    seats: Mapping[str, list[int]]
    column: int


class Scoreboard:
    """The columns in which rewards are summed: each team's mean, each player's own, each side's.

    An env's only team may be rivals, whose mean would say nothing. So if it is small, its agents
    are players. Unless the env's sides are known, its teams or else its players stand for them.

    Where agents learn from one reward, it is their team's mean however many of them are there. That
    is so on known sides, and with `one_reward`, which is for a lone team that a loss takes for one.
    """

    def __init__(self, env: Env, *, one_reward: bool = False) -> None:
        self.groups: list[Any] = list(env.groups)
        self.sizes = [env.observation_spec[x].shape[-1] if x else 1 for x in self.groups]
        self.players: list[str] = []
        team, size = self.groups[0], self.sizes[0]
        if len(self.groups) == 1 and 1 < size <= MOST_PLAYERS:
            unnamed = [f"{team}_{index}" for index in range(size)]
            self.players = list(optional.Env(env).group_map.get(team, unnamed))
        self.known_sides = list(optional.Env(env).sides)
        self.is_lone_team = len(self.groups) == 1 and bool(team) and not self.known_sides
        self.one_reward = one_reward and self.is_lone_team
        self._names = [*self.groups, *self.players, *self.known_sides]
        self.width = len(self._names)
        seats: list[Mapping[str, list[int]]]
        if self.known_sides:
            every = {k: x for side in sides_by_team(env).values() for k, x in side.seats.items()}
            seats = [{k: x for k, x in every[name].items() if x} for name in self.known_sides]
        elif len(self.groups) > 1:
            seats = [{x: [*range(n)]} for x, n in zip(self.groups, self.sizes, strict=True)]
        else:
            seats = [{team: [place]} for place in range(len(self.players))]
        self._cancels: dict[str, bool] = {}  # whether all of a team's rewards so far have
        first = self.width - len(seats)
        self.sides = [Side(self._names[i], x, i) for i, x in enumerate(seats, first)]

    def rewards(self, steps: TensorDictBase) -> NDArray[np.float64]:
        """The env's own, as `[..., width]`. They are 0 in a step that is not real."""
        if self.groups == [()]:
            return self._of_agents(steps, ())[0]
        rewards, counted = {}, {}
        for team in self.groups:
            rewards[team], real = self._of_agents(steps, team)
            shape = rewards[team].shape
            by_agent = real is not None and real.shape == shape
            counted[team] = real.numpy(force=True) if by_agent else np.broadcast_to(True, shape)
        players, of_sides = [*rewards.values()] * bool(self.players), []
        if self.known_sides:  # all of a side's agents have its one reward
            of_sides = [_sum(x, rewards) / np.maximum(_sum(x, counted), 1) for x in self.sides]
            rewards = {team: np.empty_like(x) for team, x in rewards.items()}
            for side, reward in zip(self.sides, of_sides, strict=True):
                for team, places in side.seats.items():
                    rewards[team][..., places] = reward
        elif len(self.groups) > 1:
            self._note_cancelling(rewards)
        means = [x.mean(-1, keepdims=True) for x in rewards.values()]
        if self.one_reward:
            (own,) = rewards.values()
            count = self._present(steps, own.shape).sum(-1, keepdims=True)
            means = [own.sum(-1, keepdims=True) / np.maximum(count, 1)]
        return np.concatenate([*means, *players, *of_sides], -1)

    def note_pay(self, steps: TensorDictBase) -> None:
        """Once agents are paid unequally, each is paid for its own part, and the absent earn 0."""
        own = self._of_agents(steps, self.groups[0])[0]
        here = self._present(steps, own.shape)
        highest = own.max(-1, where=here, initial=-np.inf)
        if (highest > own.min(-1, where=here, initial=np.inf)).any():
            self.one_reward = False

    def _present(self, steps: TensorDictBase, shape: tuple[int, ...]) -> NDArray[np.bool_]:
        """Which of a lone team's agents are there."""
        here = present(team_view(steps, self.groups[0], self.groups))
        return here if here is not None and here.shape == shape else np.broadcast_to(True, shape)

    def _note_cancelling(self, rewards: Mapping[str, NDArray[np.float64]]) -> None:
        for team, own in rewards.items():
            if self._cancels.get(team, True) and own.any():
                self._cancels[team] = bool((abs(own.sum(-1)) <= 1e-6 * abs(own).sum(-1)).all())

    def cancel(self, episodes: NDArray[Any]) -> bool:
        """Whether in each of these episodes the agents' returns add up to 0, or else the sides'."""
        of_sides = episodes[:, [side.column for side in self.sides]]
        sums = self._overall(episodes), of_sides.sum(1)
        return any(abs(total).max() <= 1e-6 * abs(of_sides).max() for total in sums)

    def _overall(self, episodes: NDArray[Any]) -> NDArray[Any]:
        return episodes[:, : len(self.groups)] @ self.sizes / sum(self.sizes)

    def summarise(self, episodes: NDArray[Any]) -> dict[str, float]:
        """Metrics of `episodes`, whose rows hold these columns and then the length."""
        if not len(episodes):
            return {"episodes": 0}
        overall = self._overall(episodes)
        means = episodes.mean(0).tolist()
        metrics = {
            "return_mean": float(overall.mean()),
            "return_std": float(overall.std()),
            "episodes": len(episodes),
            "length_mean": means[-1],
        }
        for team, size, mean in zip(self.groups, self.sizes, means, strict=False):
            if size > 1:
                metrics[f"{team}/" * (len(self.groups) > 1) + "team_return_mean"] = mean * size
        return metrics | {
            f"{x}/return_mean": mean for x, mean in zip(self._names, means, strict=False) if x
        }

    def outcomes(self, returns: NDArray[Any], side: Side) -> dict[str, NDArray[np.bool_]]:
        """For each episode, how the side's return compares with the best of the others'."""
        for team in (team for team, cancels in self._cancels.items() if cancels):
            refuse(f"the rewards of the team {team!r} cancel, so its agents are rivals; {ASK}")
        others = returns[:, [x.column for x in self.sides if x != side]].max(1)
        own = returns[:, side.column]
        draw = np.isclose(own, others, rtol=1e-6, atol=1e-9)
        return {
            "win_rate": (own > others) & ~draw,
            "draw_rate": draw,
            "loss_rate": (own < others) & ~draw,
        }

    def _of_agents(
        self, steps: TensorDictBase, team: str | tuple[()]
    ) -> tuple[NDArray[np.float64], Any]:
        """Their rewards, and the mask that those were blanked by, if any."""
        view = team_view(steps, team, self.groups) if team else steps
        raw = view["next"].get("raw_reward", None)
        reward = (view["next", "reward"] if raw is None else raw).cpu().double()
        if team and raw is not None:  # it also counts for an agent that is only not learnt from
            reward, real = reward.nan_to_num(), real_steps(steps)
        else:
            real = real_steps(view)
        reward = reward if real is None else blank(reward, real.cpu())
        return (reward.squeeze(-1) if team else reward).numpy(force=True), real


def present(view: TensorDictBase) -> NDArray[np.bool_] | None:
    """Which of a team's agents are there, an opponent's included; or None if it does not say."""
    real = real_steps(view, key="present" if "present" in view else "mask")
    return None if real is None else real.numpy(force=True)


def _sum(side: Side, by_team: Mapping[str, NDArray[Any]]) -> Any:
    """Over the side's agents, as a column."""
    return sum(by_team[team][..., x].sum(-1, keepdims=True) for team, x in side.seats.items())
