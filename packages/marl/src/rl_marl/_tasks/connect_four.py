"""Connect Four, as PettingZoo has it."""

import torch
from torch import Tensor

from rl_core import Bounded, Categorical, Composite
from rl_envs import TeamTask, TensorRandom

_ROWS, _COLUMNS = 6, 7
_STRIDE = _ROWS + 1  # an empty bit on top of each column keeps lines from wrapping round
State = dict[str, Tensor]


class ConnectFour(TeamTask):
    """Two players take turns to drop a disc into a column, and four in a line win 1 from the other.

    Each sees `[rows, columns, 2]`: its own discs and then the other's, with the top row first.
    The state has the `turn`, and each player's `discs` as the bits of one number, column by column
    from the bottom. A disc that is dropped into a full column loses the game.
    """

    observation_spec = Composite(player=Bounded(0, 1, (_ROWS, _COLUMNS, 2), dtype=torch.int8))
    action_spec = Composite(player=Categorical(_COLUMNS))

    def __init__(self) -> None:
        self.group_map = {"player": ["player_0", "player_1"]}
        self.sides = {player: [player] for player in self.group_map["player"]}
        self.bits = _STRIDE * torch.arange(_COLUMNS) + torch.arange(_ROWS).flip(0).unsqueeze(1)
        self.directions = torch.tensor([1, _STRIDE - 1, _STRIDE, _STRIDE + 1])

    def reset(self, rng: TensorRandom) -> State:
        return {"discs": torch.zeros(2, dtype=torch.int64), "turn": torch.arange(2) == 0}

    def step(
        self, state: State, action: dict[str, Tensor], rng: TensorRandom
    ) -> tuple[State, dict[str, Tensor], Tensor]:
        turn, taken = state["turn"], state["discs"].sum()
        bottom = torch.ones_like(taken) << (_STRIDE * (action["player"] * turn).sum())
        disc = (taken + bottom) & (bottom * (2**_ROWS - 1))  # the carry finds the first free place
        discs = state["discs"] | (disc * turn)
        own = (discs * turn).sum()
        pairs = own & (own >> self.directions)
        won, foul = (pairs & (pairs >> 2 * self.directions)).any(), disc == 0
        reward = (won.float() - foul.float()) * (2 * turn - 1)
        state = {"discs": discs, "turn": ~turn}
        return state, {"player": reward}, won | foul | ~self._open(state).any()

    def observe(self, state: State) -> dict[str, Tensor]:
        planes = ((state["discs"].view(2, 1, 1) >> self.bits) & 1).to(torch.int8)
        return {"player": torch.stack([planes, planes.flip(0)], -1)}

    def action_mask(self, state: State) -> dict[str, Tensor]:  # type: ignore[override]
        return {"player": state["turn"].unsqueeze(1) & self._open(state)}

    def _open(self, state: State) -> Tensor:
        return (state["discs"].sum() >> self.bits[0]) & 1 == 0
