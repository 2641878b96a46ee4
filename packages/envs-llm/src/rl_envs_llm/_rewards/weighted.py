"""The weighted sum of several rewards."""

import collections
import logging
from collections.abc import Collection, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from rl_core import UsageError
from rl_envs_llm._rewards.function import Reward, RewardSource, Sample

log = logging.getLogger("rl_envs_llm")
_PATIENCE = 32  # the prompts after which a reward that has given no number is reported


class WeightedRewards:
    """Adds up rewards. One that gives None for a sample does not apply to it, and adds nothing.

    Args:
        sources: The rewards.
        weights: One for each; by default, 1.
        device: Where to run a reward model that is given by name.
        alone: Whether nothing else rewards the episodes.
    """

    def __init__(
        self,
        sources: Sequence[RewardSource],
        weights: Sequence[float] | None,
        device: torch.device,
        alone: bool,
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
        self._alone, self._silent = alone, list(self._rewards)  # those that have given no number
        self._seen: set[str] = set()

    def __len__(self) -> int:
        return len(self._rewards)

    def ask_for(self, names: Collection[str]) -> bool:
        """Whether any of the rewards has a parameter with one of these names."""
        return any(x.parameters.names.intersection(names) for x in self._rewards.values())

    def check(self, offered: Collection[str], where: str) -> None:
        for reward in self._rewards.values():
            reward.check([*offered, "log_metric"], where)

    def __call__(
        self, samples: Sequence[Sample], prompts: int
    ) -> tuple[NDArray[np.float64], list[dict[str, float]]]:
        """Each sample's sum, or NaN if no reward applies; and its values to log, by name.

        `prompts` is how many the data has, which may be too few to wait for `_PATIENCE` of them.
        """
        noted = collections.defaultdict[str, list[float]](list)

        def log_metric(name: str, value: float) -> None:
            noted[f"log/{name}"].append(float(value))

        for sample in samples:
            sample.extras["log_metric"] = log_metric
        values = np.zeros((len(self), len(samples)))
        logged: list[dict[str, float]] = [{} for _ in samples]
        for row, (name, reward) in zip(values, self._rewards.items(), strict=True):
            for index, scores in enumerate(reward.scores(samples)):
                row[index] = scores.get("score", np.nan)
                logged[index] |= {
                    f"reward/{name}" if key == "score" else f"reward/{name}/{key}": value
                    for key, value in scores.items()
                }
        self._silent = [x for x in self._silent if not any(f"reward/{x}" in y for y in logged)]
        self._seen.update(sample.place for sample in samples if self._silent)
        if self._silent and len(self._seen) >= min(_PATIENCE, prompts):
            self._report_silence(samples[0].place)
        total = np.where(np.isnan(values).all(0), np.nan, self._weights @ np.nan_to_num(values))
        means = {name: float(np.mean(each)) for name, each in noted.items()}
        return total, [own | means for own in logged]

    def _report_silence(self, place: str) -> None:
        """Name the rewards that have given no number, which may lack a `return`."""
        for name in self._silent:
            fault = f"the reward {name} returned None for {place} and for every other completion"
            if self._alone and len(self._silent) == len(self._rewards):
                raise UsageError(f"{fault}; it must return a finite number where it applies")
            log.warning("%s so far; does it lack a `return`?", fault)
        self._silent = []
