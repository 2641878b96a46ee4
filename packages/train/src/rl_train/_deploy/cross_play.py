"""Every player against every other, and their Elo ratings."""

import contextlib
import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from annotated_types import Interval
from numpy.typing import NDArray

from rl_core import UsageError, checked
from rl_train._deploy.evaluate import EPISODES, Evaluator
from rl_train._deploy.players import Named, resolve
from rl_train._deploy.trained import trained
from rl_train._runs import checkpoints
from rl_train._runs import cross_play as stored
from rl_train._runs.run_folder import RunPath

_MOST_PLAYERS, _MOST_ENVS = 64, 100


@checked
def cross_play(
    run: RunPath,
    others: Sequence[Named] = (),
    *,
    episodes: Annotated[int, Interval(ge=1, le=10**6)] = EPISODES,
    deterministic: bool = False,
    seed: Annotated[int, Interval(ge=0, lt=2**63)] = 0,
    device: str = "cpu",
    overrides: Mapping[str, Any] | None = None,
    trust: bool = False,
) -> list[dict[str, Any]]:
    """Let a random player, each of a run's checkpoints and any others all play each other.

    Returns each player's `name`, `frames`, `elo`, and its `win_rates` and `draw_rates` against the
    players in order. The run keeps these, and its report draws them.

    Args:
        run: A run's folder, or what `train` returned. The games are in its `eval_env`.
        others: More players, each as `evaluate` takes an opponent.
        episodes: How many each pair plays on each side.
        deterministic: Take the likeliest actions. Two policies may then play one game only.
        seed: Picks the episodes.
        device: Where to run the policies.
        overrides: Options of the env to play in.
        trust: Let a run that you did not train run its code, from now on.
    """
    home = Path(run).expanduser().absolute()
    given = [(_label(x), resolve(x), None) for x in others if x != "random"]
    with trained(run, "last", device, overrides, trusted=trust, evaluating=True) as loaded:
        kept = sorted(checkpoint.frames for checkpoint in checkpoints.listed(home))
        own = [(f"{home.name}@{frames}", f"{home}@{frames}", frames) for frames in kept]
        entrants: list[tuple[str, Named, int | None]] = [("random", "random", None), *own, *given]
        if len(entrants) > _MOST_PLAYERS:
            raise UsageError(f"cross-play takes up to {_MOST_PLAYERS} players, not {len(entrants)}")
        options: Any = {"episodes": episodes, "seed": seed, "stochastic": not deterministic}
        evaluator = Evaluator(
            loaded.builder, lambda: loaded.carried, opponent="none", rows=_MOST_ENVS, **options
        )
        with contextlib.closing(evaluator):
            wins, draws = _play(evaluator, [source for _, source, _ in entrants])
    ratings = elo_ratings(wins + draws / 2, episodes * evaluator.sides)
    players = [
        stored.Rated(
            name=name, frames=frames, elo=elo, win_rates=_listed(won), draw_rates=_listed(drawn)
        )
        for (name, _, frames), elo, won, drawn in zip(entrants, ratings, wins, draws, strict=True)
    ]
    stored.write(home, stored.CrossPlay(episodes=episodes, players=players))
    return [player.model_dump() for player in players]


def elo_ratings(scores: NDArray[np.float64], games: int) -> NDArray[np.float64]:
    """The likeliest ratings under the Bradley-Terry model, with the first player's at 0.

    `scores` has each row's mean points against each column, of 1 for a win. One draw is added to
    each pair's `games`, which keeps a rating finite for a player who never wins.
    """
    pairs = ~np.eye(len(scores), dtype=bool)
    points = np.where(pairs, (games * (scores + 1 - scores.T) + 1) / 2, 0) / (games + 1)
    strength = np.zeros(len(scores))
    for _ in range(100):  # Newton's method
        expected = pairs / (1 + np.exp(strength - strength[:, None]))
        curvature = np.diag((expected * expected.T).sum(1)) - expected * expected.T
        step = np.linalg.solve(curvature[1:, 1:], (points - expected).sum(1)[1:])
        strength[1:] += step / max(np.abs(step).max(), 1)
    return strength * 400 / np.log(10)


def _play(evaluator: Evaluator, sources: Sequence[Named]) -> NDArray[np.float64]:
    """The rates at which each row wins against each column, and at which it draws."""
    players = [evaluator.load_player(source) for source in sources]
    wins, draws = rates = np.full((2, len(players), len(players)), np.nan)
    for row, column in itertools.permutations(range(len(players)), 2):
        if np.isnan(wins[row, column]):
            result = evaluator.match(players[row], players[column])
            wins[row, column], draws[row, column] = result["win_rate"], result["draw_rate"]
            if evaluator.sides == 2:  # those were the other's games too
                wins[column, row], draws[column, row] = result["loss_rate"], result["draw_rate"]
    return rates


def _label(name: Named) -> str:
    return getattr(name, "__name__", type(name).__name__) if callable(name) else os.fspath(name)


def _listed(rates: NDArray[np.float64]) -> list[float | None]:
    return [None if np.isnan(rate) else rate for rate in rates.tolist()]
