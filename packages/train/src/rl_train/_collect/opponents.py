"""Letting another policy play some of an env's agents."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rl_core import Env, UsageError
from rl_train._collect.collector import act
from rl_train._collect.sides import MOST_PLAYERS, Scoreboard, Side

Policy = Callable[[TensorDictBase], TensorDictBase]
Seats = Mapping[str, Tensor]
"""For each team, `[envs, agents]` flags of those that the opponent plays."""


class Opponent:
    """A module that sees the env's observations alone, and keeps any memory to itself."""

    def __init__(self, module: Any, env: Env, device: torch.device) -> None:
        self.module, self._device = module, device
        self._keys: list[Any] = ["is_init", *(key for key, _ in env.observation_spec.leaves())]
        self.memory: Any = None

    def __call__(self, td: TensorDictBase) -> TensorDictBase:
        inputs = td.select(*self._keys).copy()
        if self.memory is not None:
            inputs.update(self.memory)
        outputs = act(self.module, inputs, self._device)
        self.memory = outputs.pop("next", None)
        return outputs


def sides_of(board: Scoreboard) -> list[Side]:
    if not board.sides:
        raise UsageError(
            f"an opponent needs an env with several teams, or with one team of 2 to {MOST_PLAYERS} "
            "agents; env.group_map makes teams"
        )
    return board.sides


def seats_against(board: Scoreboard, ours: Tensor) -> dict[str, Tensor]:
    """`ours` has the index of our side in each env, or -1 where we play all of them."""
    seats = {
        team: ours.new_zeros((len(ours), size), dtype=torch.bool)
        for team, size in zip(board.groups, board.sizes, strict=True)
    }
    for index, side in enumerate(board.sides):
        seats[side.team][:, side.agents] = ((ours >= 0) & (ours != index)).unsqueeze(1)
    return seats


def take_seats(td: TensorDictBase, theirs: TensorDictBase, seats: Seats) -> TensorDictBase:
    """Put the opponent's actions in place of ours in `td`."""
    for team, taken in seats.items():
        own = td[team].select("action")
        td[team].update(theirs[team].select("action").where(taken.to(td["is_init"].device), own))
    return td
