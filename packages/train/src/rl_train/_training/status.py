"""What a glance at a run should show, from its batches' metrics."""

import collections
import datetime
import re
from collections.abc import Mapping

import numpy as np

from rl_core import printable
from rl_train._recipe.settings import Length

Row = Mapping[str, float]
_MOST_BATCHES = 100  # whose episodes are averaged; at first, the latest tenth are
_MOST_INFOS = 4
_PACE_SECONDS = 30  # so that a wait for the compiler is soon forgotten
# The numbers that first show a sick run, with their labels. A team's have its name in front.
_VITAL = {
    "kl": "kl",
    "clip_fraction": "clipped",
    "entropy": "entropy",
    "action_std": "action std",
    "explained_variance": "explained variance",
    "pred_value": "Q",
    "loss_qvalue": "Q loss",
    "alpha": "alpha",
    "loss_behavior": "imitation loss",
    "rewards/accuracies": "accuracy",
    "divergence": "divergence",
}
_MOST_VITAL = 6


class Status:
    """Three lines: how far the run is, how it scores, and how its updates go."""

    def __init__(self, length: Length, earlier: Row) -> None:
        self._length, self._latest = length, earlier
        self._keys = ["episodes", "return_mean", "length_mean"]  # and then the first infos
        self._ring = np.full((2 * _MOST_BATCHES, len(self._keys) + _MOST_INFOS), np.nan)
        self._count = 0  # of the batches in which an episode ended
        self._clock = collections.deque[tuple[float, float]]()  # seconds and frames, once a second

    def add(self, metrics: Row) -> None:
        """Take in a batch's row of metrics."""
        self._latest = {**self._latest, **metrics}
        if metrics.get("episodes"):
            infos = [key for key in metrics if key.startswith("info/") and key not in self._keys]
            self._keys = (self._keys + infos)[: self._ring.shape[1]]
            values = [metrics.get(key, np.nan) for key in self._keys]
            self._ring[self._count % len(self._ring), : len(values)] = values
            self._count += 1
        if not self._clock or metrics["seconds"] >= self._clock[-1][0] + 1:
            self._clock.append((metrics["seconds"], metrics["frames"]))
        while len(self._clock) > 2 and self._clock[0][0] < metrics["seconds"] - _PACE_SECONDS:
            self._clock.popleft()

    def lines(self) -> list[str]:
        parts = self._pace(), self._scores(), self._vital_signs()
        return [printable("  ".join(each)).replace("\n", " ") for each in parts if each]

    def _pace(self) -> list[str]:
        """Describe the run's progress and speed by the clock, which counts evaluation too."""
        frames, (then, before) = self._latest["frames"], self._clock[0]
        rate = self._latest["frames_per_second"]
        if frames > before and self._latest["seconds"] > then:
            rate = (frames - before) / (self._latest["seconds"] - then)
        (total, unit), done = self._length, self._latest[self._length.metric]
        parts = [f"{round(done, 2):,.13g}/{total:,.13g} {unit}", f"{rate:,.0f} frames/s"]
        left = frames * (total - done) / done if done else 0
        # The first batch may have waited for the compiler.
        if before < frames and left > 0 and (seconds := left / rate) < 1e9:
            parts.append(f"{datetime.timedelta(seconds=round(seconds))} left")
        return parts

    def _scores(self) -> list[str]:
        latest, parts = self._latest, []
        width = min(max(self._count // 10, 1), _MOST_BATCHES)
        recent, earlier = (self._means(self._count - back, width) for back in (0, width))
        if (score := recent.pop("return_mean", None)) is not None:
            before = earlier.get("return_mean")
            trend = f" ({_number(score - before, '+')})" if before is not None else ""
            parts.append(f"return {_number(score)}{trend}")
        elif "episodes" not in latest and "loss_objective" in latest:  # there are no rewards
            parts.append(f"loss {_number(latest['loss_objective'])}")
        else:
            parts.append("return -")
        for key, label in (("eval/return_mean", "evaluation"), ("eval/loss", "evaluation loss")):
            if key in latest:
                parts.append(f"{label} {_number(latest[key])}")
        labels = {"length_mean": "length"}
        return parts + [f"{labels.get(key, key)} {_number(x)}" for key, x in recent.items()]

    def _means(self, end: int, width: int) -> dict[str, float]:
        """Over the episodes of so many batches before `end`, however they fell into those."""
        if end < width:
            return {}
        episodes, *columns = self._ring.take(range(end - width, end), 0, mode="wrap").T
        having = ((key, x, ~np.isnan(x)) for key, x in zip(self._keys[1:], columns, strict=False))
        return {
            key: x[has] @ episodes[has] / episodes[has].sum() for key, x, has in having if has.any()
        }

    def _vital_signs(self) -> list[str]:
        parts = [
            f"{key.removesuffix(name)}{label} {_number(value)}"
            for name, label in _VITAL.items()
            for key, value in self._latest.items()
            if re.fullmatch(rf"((?!eval/|log/|info(_sum|_mean)?/)[^/]+/)?{name}", key)
        ]
        return parts[:_MOST_VITAL]


def _number(value: float, sign: str = "") -> str:
    return f"{value:{sign},.0f}" if 100 <= abs(value) < 1e9 else f"{value:{sign}.3g}"
