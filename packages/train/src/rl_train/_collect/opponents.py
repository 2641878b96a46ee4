"""Letting another policy play some of an env's agents."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rl_core import Env, UsageError, refuse
from rl_train._collect.collector import act
from rl_train._collect.sides import ASK, Scoreboard, Side

Seats = Mapping[str, Tensor]
"""For each team, `[envs, agents]` flags of those that the opponent plays."""
Player = Callable[[TensorDictBase, Seats], TensorDictBase]
"""Gives a copy of a step's input with every team's `action`, which must be right in those seats."""


class Opponent:
    """A module that sees the env's observations alone, and keeps any memory to itself."""

    def __init__(self, module: Any, env: Env, device: torch.device) -> None:
        self.module, self._device = module, device
        self._keys: list[Any] = ["is_init", *(key for key, _ in env.observation_spec.leaves())]
        self.memory: Any = None

    def __call__(self, td: TensorDictBase, seats: Seats) -> TensorDictBase:
        inputs = td.select(*self._keys).copy()
        if self.memory is not None:
            inputs.update(self.memory)
        outputs = act(self.module, inputs, self._device)
        self.memory = outputs.pop("next", None)
        return outputs


def sides_of(board: Scoreboard) -> list[Side]:
    if board.groups == [()]:
        raise UsageError("an opponent needs an env with several teams or agents")
    if len(board.sides) < 2:
        raise UsageError(f"an opponent needs an env with two sides or more; {ASK}")
    if len(board.sides) > 2 and not board.known_sides:
        refuse(f"any of {', '.join(side.name for side in board.sides)} may be allies; {ASK}")
    return board.sides


def seats_against(board: Scoreboard, ours: Tensor) -> dict[str, Tensor]:
    """`ours` has the index of our side in each env, or -1 where we play all of them."""
    seats = {
        team: ours.new_zeros((len(ours), size), dtype=torch.bool)
        for team, size in zip(board.groups, board.sizes, strict=True)
    }
    for index, side in enumerate(board.sides):
        for team, places in side.seats.items():
            seats[team][:, places] = ((ours >= 0) & (ours != index)).unsqueeze(1)
    return seats


def take_seats(td: TensorDictBase, theirs: TensorDictBase, seats: Seats) -> TensorDictBase:
    """Put the opponent's actions in place of ours in `td`."""
    for team, taken in seats.items():
        own = td[team].select("action")
        td[team].update(theirs[team].select("action").where(taken.to(td["is_init"].device), own))
    return td
