"""Scaling the rewards that are sampled from replay."""

from collections.abc import Mapping
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor

import rl_core
from rl_core import Loss, optional
from rl_core.batch import team_view


class RewardScales:
    """Keeps a running factor for each loss. A sampled step gets today's, however old it is."""

    def __init__(self, losses: Mapping[Any, Loss]) -> None:
        self._losses = losses
        self._scalers: dict[Any, Any] = {}
        self._factors: dict[Any, float] = {}

    def update(self, batch: TensorDictBase) -> None:
        """Move the running factors on by a batch that was collected."""
        for team, loss in self._losses.items():
            view, gamma = team_view(batch, team, list(self._losses)), optional.Loss(loss).gamma
            self._factors[team] = self._scaler(team).update(view, 1.0 if gamma is None else gamma)

    def apply(self, rows: TensorDictBase, team: Any, scale: float | str) -> TensorDictBase:
        """A copy of `rows` with scaled rewards. The sample stays as it is for the other teams.

        The rewards under `others` get the same factor, since a loss may add them to its own.
        """
        factor = self._factors[team] if isinstance(scale, str) else scale
        rows = rows.copy()
        following = rows.get("next", {})
        for node in (following, *following.get("others", {}).values()):
            if "reward" in node:
                node["reward"] = node["reward"] * factor
        return rows

    def moments(self) -> dict[str, Tensor]:
        """The running moments, under the name of each team that their loss trains."""
        return {
            f"{name}/reward_{key}" if name else f"reward_{key}": tensor
            for team, loss in self._losses.items()
            for name in (team, *getattr(loss, "other_networks", ()))
            for key, tensor in self._scaler(team).moments.state_dict().items()
        }

    def state_dict(self) -> dict[str, Any]:
        states = {team: scaler.state_dict() for team, scaler in self._scalers.items()}
        return {"scalers": states} if states else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for team, saved in state.get("scalers", {}).items():
            self._scaler(team).load_state_dict(saved)

    def _scaler(self, team: Any) -> Any:
        if team not in self._scalers:
            self._scalers[team] = rl_core.make("adapter", "return-scaler")
        return self._scalers[team]
