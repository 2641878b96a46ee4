"""The weighted sum of several rewards."""

import collections
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rl_core import UsageError
from rl_envs_llm._rewards.function import Named, Reward, RewardSource

_PATIENCE = 8  # prompts


class WeightedRewards:
    """A reward that gives None for a sample does not apply to it, and adds nothing.

    Args:
        sources: The rewards.
        weights: One for each; by default, 1.
        device: Where to run a reward model that is given by name.
    """

    def __init__(
        self, sources: Sequence[RewardSource], weights: Sequence[float] | None, device: Any
    ) -> None:
        if weights is not None and len(weights) != len(sources):
            raise UsageError(
                f"there are {len(sources)} rewards and {len(weights)} reward_weights; "
                "give each reward one"
            )
        self._weights = np.ones(len(sources)) if weights is None else np.array(weights)
        self._rewards: dict[str, Reward] = {}
        seen = collections.Counter[str]()
        for reward in (Reward(source, device) for source in sources):
            seen[name := reward.name.strip("<>")] += 1
            self._rewards[name if seen[name] == 1 else f"{name}_{seen[name]}"] = reward
        self._unscored: set[str] | None = set()  # the prompts so far, until one gets a number

    def __len__(self) -> int:
        return len(self._rewards)

    def check(self, offered: Collection[str], where: str) -> None:
        for reward in self._rewards.values():
            reward.check([*offered, "log_metric"], where)

    def __call__(
        self, samples: Sequence[Named], labels: Sequence[str]
    ) -> tuple[NDArray[np.float64], dict[str, list[float]]]:
        """Each sample's sum, or NaN if no reward applies; and the values to log, by name."""
        logged = collections.defaultdict[str, list[float]](list)

        def log_metric(name: str, value: float) -> None:
            logged[name].append(float(value))

        for sample in samples:
            sample.extras = {**sample.extras, "log_metric": log_metric}
        values = np.zeros((len(self._rewards), len(samples)))
        for row, (name, reward) in zip(values, self._rewards.items(), strict=True):
            row[:] = reward(samples, labels, allow_none=True)
            logged[f"reward/{name}"] = row[~np.isnan(row)].tolist()
        total = self._weights @ np.nan_to_num(values)
        return np.where(np.isnan(values).all(0), np.nan, total), logged

    def refuse_only_none(
        self, totals: NDArray[np.float64], sample: Named, labels: Sequence[str], prompts: int
    ) -> None:
        """A reward that forgets to return would otherwise leave every episode out, for ever."""
        if self._unscored is None or not np.isnan(totals).all():
            self._unscored = None
            return
        self._unscored.update(labels)
        if len(self._unscored) >= min(_PATIENCE, prompts):
            try:
                next(iter(self._rewards.values())).number(None, sample, labels[0])
            except UsageError as error:
                raise UsageError(f"{error} for some completions, and has for none") from None
