"""What an env's real steps show of its goals, beyond what its `compute_reward` says."""

import numpy as np
from torch import Tensor

from rl_core import refuse

_ENOUGH = 3  # steps whose reward differs, before their pattern is taken for more than chance


class GoalRules:
    """Gathers evidence from steps with their own goals, for those that get another."""

    def __init__(self) -> None:
        self._with_extra = self._ended_at_goal = self._went_past_goal = 0
        self._products = np.zeros((3, 3))  # the sums of those of 1, the score and the extra

    @property
    def has_extras(self) -> bool:
        """Whether the env pays or charges for something besides the goal, such as a crash."""
        return self._with_extra > 0

    @property
    def ends_at_goal(self) -> bool:
        """Whether reaching the goal has ended an episode every time."""
        return self._ended_at_goal > 0 and not self._went_past_goal

    def add_rewards(self, reward: Tensor, score: Tensor) -> None:
        """Refuse an extra that is a function of the score, which another goal would change too."""
        extra = extra_reward(reward, score)
        self._with_extra += int(extra.count_nonzero())
        columns = np.hstack(
            [np.ones(extra.shape), score.numpy(force=True), extra.numpy(force=True)]
        )
        self._products += columns.T @ columns
        means = self._products[0, 1:] / self._products[0, 0]
        covariance = self._products[1:, 1:] / self._products[0, 0] - np.outer(means, means)
        varies = (covariance.diagonal() > 1e-9 * (1 + means**2)).all()
        follows = covariance[0, 1] ** 2 > 0.98 * covariance.diagonal().prod()
        if self._with_extra >= _ENOUGH and varies and follows:
            refuse(
                "the env's reward depends on the goal in a way that its compute_reward lacks, such "
                "as a bonus or a scale; for hindsight replay, move that into compute_reward"
            )

    def add_endings(self, reached: Tensor, terminated: Tensor) -> None:
        self._ended_at_goal += int((reached & terminated).sum())
        self._went_past_goal += int((reached & ~terminated).sum())


def extra_reward(reward: Tensor, score: Tensor) -> Tensor:
    """What a step paid beyond the score of its goal; 0 where that is only rounding."""
    score = score.to(reward)
    return (reward - score).masked_fill(reward.isclose(score, rtol=1e-3, atol=1e-3), 0)
