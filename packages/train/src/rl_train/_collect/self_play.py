"""Self-play against a pool of past opponents."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from annotated_types import Interval
from tensordict import TensorDictBase
from torch import Tensor, nn

import rl_core
from rl_core import Env, UsageError, checked
from rl_core.batch import to_device
from rl_train._collect.collector import Collector, Steps, act
from rl_train._collect.opponents import Opponent, seats_against, sides_of, take_seats
from rl_train._collect.sides import Scoreboard
from rl_train._collect.team_modules import TeamModules

Weights = dict[str, Any]


class OpponentPool:
    """Past weights of the policy. Once it is full, it is a uniform sample of all that it was given.

    A pool of your own needs `add` and `draw`.

    Args:
        size: The most opponents to keep.
        interval: How many batches pass between two opponents, of which the first is the untrained
            policy.
    """

    @checked
    def __init__(
        self,
        *,
        size: Annotated[int, Interval(ge=1, le=10_000)] = 32,
        interval: Annotated[int, Interval(ge=1)] = 4,
    ) -> None:
        self.size, self.interval = size, interval
        self._kept: list[Weights] = []
        self._batches = 0

    def add(self, module: nn.Module) -> None:
        """Called before each batch."""
        if self._batches % self.interval == 0:
            place = len(self._kept)
            if place >= self.size:  # reservoir sampling
                place = int(torch.randint(max(self._batches // self.interval, place) + 1, ()))
            if place < self.size:
                self._kept[place : place + 1] = [_on_cpu(module)]
        self._batches += 1

    def draw(self) -> Weights:
        """The state dict of an opponent for the episodes that start in this batch."""
        return self._kept[int(torch.randint(len(self._kept), ()))]

    def state_dict(self) -> dict[str, Any]:
        return {"kept": list(self._kept), "batches": self._batches}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._kept, self._batches = list(state["kept"])[: self.size], state["batches"]


class SelfPlayCollector(Collector):
    """In some episodes the policy plays one random side, and a past self plays all the others.

    The opponent's steps have `mask` false, so nothing is learnt from them. The entry `present`
    keeps the mask that the policy acted on.

    Args:
        env: An env with one batch axis.
        module: The policy.
        opponents: The pool of past selves.
        steps: How many steps of each env make a batch.
        opponent_share: The share of episodes against the pool. In the others, the policy plays
            every side.
        fixed_opponents: Others to play against: "random", a run, a checkpoint as in "runs/a@best",
            or a function as in "file.py:name".
        fixed_share: The share of the episodes with an opponent in which that is one of these.
        device: Where the module is, and the batches will be.
        compile: The policy acts through a compiled graph. Its opponents act eagerly.
    """

    recipe_defaults: ClassVar[Mapping[str, Any]] = {"opponents": {"name": "pool"}}
    _compiles_steps = False

    @checked
    def __init__(
        self,
        env: Env,
        module: Any,
        opponents: Any,
        *,
        steps: Steps = 128,
        opponent_share: Annotated[float, Interval(ge=0, le=1)] = 0.5,
        fixed_opponents: Sequence[str | Callable[..., Any]] = (),
        fixed_share: Annotated[float, Interval(ge=0, le=1)] = 0.5,
        device: torch.device | str = "cpu",
        compile: bool = False,
    ) -> None:
        super().__init__(env, module, steps=steps, device=device, compile=compile)
        self.opponents, self.opponent_share = opponents, opponent_share
        self.metrics: dict[str, float] = {}
        self._board = Scoreboard(env)
        self._sides, rows = sides_of(self._board), env.batch_size[0]
        frozen = module.frozen if isinstance(module, TeamModules) else ()
        self._learning = torch.tensor(
            [i for i, side in enumerate(self._sides) if side.seats.keys() - frozen]
        )
        self.fixed_share = fixed_share
        self._fixed = {  # under keys that no batch has
            -1 - i: rl_core.make("adapter", "player", x, env, self.device)
            for i, x in enumerate(fixed_opponents)
        }
        self._playing: dict[int, Opponent] = {}  # by the batch for which each was drawn
        self._against = torch.zeros(rows, dtype=torch.int64)  # each env's key among those
        self._ours = torch.full((rows,), -1)  # and the side that we play there
        self._returns = np.zeros((rows, self._board.width))
        self._history: list[Tensor] = []

    def state_dict(self) -> dict[str, Any]:
        playing = {key: (_on_cpu(x.module), x.memory) for key, x in self._playing.items()}
        games = {"against": self._against, "ours": self._ours, "returns": self._returns.tolist()}
        fixed = {key: x.memory for key, x in self._fixed.items() if isinstance(x, Opponent)}
        return super().state_dict() | games | {"playing": playing, "fixed": fixed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._against, self._ours = state["against"], state["ours"]
        self._returns = np.array(state["returns"])
        for key, (weights, memory) in state["playing"].items():
            self._playing[key] = self._opponent(weights)
            self._playing[key].memory = None if memory is None else to_device(memory, self._home)
        for key, memory in state.get("fixed", {}).items():
            self._fixed[key].memory = None if memory is None else to_device(memory, self._home)

    def _collect(self) -> TensorDictBase:
        self.opponents.add(self.module)
        self._newest = max(self._playing, default=0) + 1
        self._playing[self._newest] = self._opponent(self.opponents.draw())
        self._history = []
        batch = super()._collect()
        ours = torch.stack(self._history, 1)
        self._keep_score(batch, ours.numpy())
        for team, seats in seats_against(self._board, ours.flatten()).items():
            own, following = batch[team], batch["next", team]
            learning = ~seats.view(*own.shape, 1).to(self._home)
            following.setdefault("raw_reward", following["reward"].clone())
            for steps in (own, following):
                steps["present"] = steps.get("mask", torch.ones_like(learning))
                steps["mask"] = learning & steps["present"]
        return batch

    def _act_and_step(self, td: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        starting = td["is_init"].cpu()[:, 0]
        side = self._learning[torch.randint(len(self._learning), starting.shape)]
        side = side.where(torch.rand(starting.shape) < self.opponent_share, -1)
        self._ours = side.where(starting, self._ours)
        self._against = self._against.masked_fill(starting, self._newest)
        if self._fixed:
            chosen = starting & (torch.rand(starting.shape) < self.fixed_share)
            fixed = -1 - torch.randint(len(self._fixed), starting.shape)
            self._against = fixed.where(chosen, self._against)
        self._history.append(self._ours)

        td = act(self._policy or self.module, td, self.device)
        for key, opponent in (self._playing | self._fixed).items():
            ours = self._ours.where(self._against == key, -1)
            if (ours >= 0).any():
                seats = seats_against(self._board, ours)
                take_seats(td, opponent(td, seats), seats)
            elif 0 <= key < self._newest:
                del self._playing[key]
        return rl_core.step_and_maybe_reset(self.env, td)

    def _opponent(self, weights: Weights) -> Opponent:
        module: Any = copy.deepcopy(self.module)
        try:
            module.load_state_dict(weights)
        except RuntimeError as error:
            raise UsageError(f"an opponent's weights do not fit the module: {error}") from error
        return Opponent(module, self.env, self.device)

    def _keep_score(self, batch: TensorDictBase, ours: Any) -> None:
        rewards, done = self._board.rewards(batch), batch["next", "done"].numpy(force=True)[..., 0]
        totals = np.empty_like(rewards)
        for time in range(done.shape[1]):
            totals[:, time] = self._returns + rewards[:, time]
            self._returns = np.where(done[:, time, None], 0, totals[:, time])
        games = [
            self._board.outcomes(totals[done & (ours == index)], side)
            for index, side in enumerate(self._sides)
        ]
        pooled = {name: np.concatenate([x[name] for x in games]) for name in games[0]}
        self.metrics = {f"self_play/{k}": float(x.mean()) for k, x in pooled.items() if len(x)}


def _on_cpu(module: nn.Module) -> Weights:
    return {
        key: x.detach().to("cpu", copy=True) if isinstance(x, Tensor) else copy.deepcopy(x)
        for key, x in module.state_dict().items()
    }
