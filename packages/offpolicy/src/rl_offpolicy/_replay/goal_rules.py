"""What an env's real steps show of its goals, beyond what its `compute_reward` says."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from rl_core import refuse

_ENOUGH = 3  # steps whose reward differs, before their pattern is taken for more than chance
_SPARE_STEPS = 50  # beyond the regression's coefficients, before it is trusted
_EXPLAINED = 0.8  # the share of an extra's remaining variance that shows it to depend on the goal
_MOST_COLUMNS = 32  # of an action or a goal that the regression reads


class GoalRules:
    """Gathers evidence from steps with their own goals, for those that get another."""

    def __init__(self) -> None:
        self._with_extra = self._ended_at_goal = self._went_past_goal = 0
        self._products: Any = 0.0  # the sums of the products of the regression's columns
        self._steps = self._next_check = 0

    @property
    def has_extras(self) -> bool:
        """Whether the env pays or charges for something besides the goal, such as a crash."""
        return self._with_extra > 0

    @property
    def ends_at_goal(self) -> bool:
        """Whether reaching the goal has ended an episode every time."""
        return self._ended_at_goal > 0 and not self._went_past_goal

    def add_rewards(
        self, reward: Tensor, score: Tensor, action: Tensor, achieved: Tensor, goal: Tensor
    ) -> None:
        """Refuse an extra that another goal would change too.

        The extra is regressed on the action and the place, and then also on the score and the
        distance to the goal. It depends on the goal if those explain most of what was left.
        """
        extra = extra_reward(reward, score)
        self._with_extra += int(extra.count_nonzero())
        self._steps += len(extra)
        known = [np.ones(extra.shape), *_action_columns(action), *_powers(_rows(achieved))]
        offset = _rows(achieved) - _rows(goal)
        distances = [np.linalg.norm(offset, order, 1, keepdims=True) for order in (1, 2)]
        of_goal = [_rows(score), *distances, distances[1] ** 2]
        columns = np.hstack([*known, *of_goal, _rows(extra)])
        self._products += columns.T @ columns
        if self._with_extra < _ENOUGH or self._steps < self._next_check:
            return
        self._next_check = self._steps * 5 // 4
        without_goal, _ = self._unexplained(columns.shape[1] - 1 - len(of_goal))
        with_goal, coefficients = self._unexplained(columns.shape[1] - 1)
        varies = without_goal > 1e-6 * self._products[-1, -1]
        trusted = self._steps >= coefficients + _SPARE_STEPS
        if varies and trusted and with_goal < (1 - _EXPLAINED) * without_goal:
            refuse(
                "the env's reward depends on the goal in a way that its compute_reward lacks, such "
                "as a bonus or shaping; for hindsight replay, move that into compute_reward"
            )

    def add_endings(self, reached: Tensor, terminated: Tensor) -> None:
        self._ended_at_goal += int((reached & terminated).sum())
        self._went_past_goal += int((reached & ~terminated).sum())

    def _unexplained(self, count: int) -> tuple[float, int]:
        """The extra's squared error given so many of the first columns, and their rank."""
        products, with_extra = self._products[:count, :count], self._products[:count, -1]
        weights, _, rank, _ = np.linalg.lstsq(products, with_extra, rcond=1e-10)
        return self._products[-1, -1] - weights @ with_extra, int(rank)


def _rows(values: Tensor) -> NDArray[np.float64]:
    return values.reshape(len(values), -1)[:, :_MOST_COLUMNS].cpu().double().numpy(force=True)


def _powers(values: NDArray[np.float64]) -> list[NDArray[np.float64]]:
    return [values, np.abs(values), values**2]


def _action_columns(action: Tensor) -> list[NDArray[Any]]:
    if action.is_floating_point() or action[0].numel() != 1:
        return _powers(_rows(action))
    return [_rows(action) == np.arange(_MOST_COLUMNS)]


def extra_reward(reward: Tensor, score: Tensor) -> Tensor:
    """What a step paid beyond the score of its goal; 0 where that is only rounding."""
    score = score.to(reward)
    return (reward - score).masked_fill(reward.isclose(score, rtol=1e-3, atol=1e-3), 0)
