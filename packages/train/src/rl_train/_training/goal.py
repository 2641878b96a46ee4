"""Whether a run has reached its `stop_return`."""

from collections.abc import Mapping
from typing import Any

from rl_train._recipe.settings import Settings


class Goal:
    """Follows the return of evaluation if the run has that, or else of the latest episodes."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._evaluated: float | None = None
        self._batches: list[tuple[float, float]] = []  # the sum of their returns, and episodes

    def add(self, row: Mapping[str, float]) -> None:
        self._evaluated = row.get("eval/return_mean", self._evaluated)
        if "return_mean" in row and self._settings.stop_return is not None:
            self._batches.append((row["return_mean"] * row["episodes"], row["episodes"]))
            while sum(count for _, count in self._batches[1:]) >= self._settings.eval_episodes:
                del self._batches[0]

    @property
    def reached(self) -> bool:
        wanted = self._settings.stop_return
        return wanted is not None and self.value is not None and self.value >= wanted

    @property
    def value(self) -> float | None:
        """The return so far. It is None until `eval_episodes` have ended, so luck stops no run."""
        if self._settings.eval_frames:
            return self._evaluated
        total, count = (sum(batch[index] for batch in self._batches) for index in (0, 1))
        return total / count if count >= self._settings.eval_episodes else None

    def state_dict(self) -> dict[str, Any]:
        return {"evaluated": self._evaluated, "batches": list(self._batches)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._evaluated, self._batches = state["evaluated"], list(state["batches"])
