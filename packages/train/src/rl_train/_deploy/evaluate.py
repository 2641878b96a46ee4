"""Measuring a policy."""

import collections
import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from annotated_types import Interval
from numpy.typing import NDArray
from tensordict import TensorDictBase
from tensordict.nn import InteractionType, set_interaction_type

import rl_core
from rl_core import UsageError, checked, eval_mode, optional
from rl_core.batch import to_device
from rl_train._collect.collector import act
from rl_train._collect.episode_sums import frame_mask
from rl_train._collect.infos import Infos, SimulatorLog
from rl_train._collect.opponents import Opponent, Player, Seats, seats_against, sides_of, take_seats
from rl_train._collect.sides import ONE_REWARD, Scoreboard, Side
from rl_train._deploy.compiled_play import CompiledPlay
from rl_train._deploy.fit import find_mismatch
from rl_train._deploy.players import Named, load_player, resolve
from rl_train._deploy.record import Recording
from rl_train._deploy.trained import Trained, trained
from rl_train._deploy.video import recording
from rl_train._processes.randomness import derive_seed, own_randomness, seed_globals
from rl_train._recipe.build import Builder
from rl_train._runs import env_statistics
from rl_train._runs.run_folder import RunPath

log = logging.getLogger("rl_train")
EPISODES, MAX_ENVS, MAX_STEPS = 100, 25, 100_000
_TRIAL_EPISODES, _TRIAL_STEPS = 20, 1000
_Policy = Callable[[TensorDictBase], TensorDictBase]


@checked
def evaluate(
    run: RunPath,
    *,
    episodes: Annotated[int, Interval(ge=1, le=10**6)] | None = None,
    samples: Annotated[int, Interval(ge=1, le=4096)] | None = None,
    stochastic: bool = False,
    opponent: Named | None = None,
    seed: Annotated[int, Interval(ge=0, lt=2**63)] = 0,
    checkpoint: str | int = "last",
    max_steps: Annotated[int, Interval(ge=1, le=10**9)] = MAX_STEPS,
    video: RunPath | None = None,
    record: RunPath | None = None,
    device: str = "cpu",
    overrides: Mapping[str, Any] | None = None,
    trust: bool = False,
) -> dict[str, float]:
    """Play a run's policy in its `eval_env`, on episodes that training did not see.

    Returns `return_mean`, `return_std`, `episodes`, `length_mean`, and the metrics of `info_keys`.

    Args:
        run: A run's folder, or what `train` returned.
        episodes: How many to play; by default 100, or each of a language model's prompts once.
        samples: For a language model, sample so many completions of each prompt, and add `pass@k`.
        stochastic: Sample the actions, as in training, in place of taking the likeliest.
        opponent: "random"; a run; one of its checkpoints, as in "runs/a@best"; or a function from
            an agent's observation to its action. Each side then plays the episodes against it, and
            `win_rate`, `draw_rate` and `loss_rate` are added. By default it is the recipe's
            `eval_opponent`, or "random" in a zero-sum game; "none" leaves it out.
        seed: Picks the episodes.
        checkpoint: "last", "best", or the frames at which one was taken.
        max_steps: Cut an episode that is still going after this many steps, with a warning.
        video: Also film one episode into this `.mp4` or `.gif` file.
        record: Write the episodes into this file, as a dataset for `learner.dataset`.
        device: Where to run the policy.
        overrides: Options of the env to play in, such as `{"env.level": 3}`, or the module's
            options for sampling. Also the objects that the folder could not record.
        trust: Let a run that you did not train run its code, from now on.
    """
    options: dict[str, Any] = {"seed": seed, "max_steps": max_steps, "stochastic": stochastic}
    if opponent is not None:  # it is found from here, and not from where the run was made
        options["opponent"] = opponent if opponent == "none" else resolve(opponent)
    with trained(run, checkpoint, device, overrides, trusted=trust, evaluating=True) as loaded:
        if video is not None:
            _film(loaded, Path(video).expanduser(), options)
        evaluator = _evaluator(loaded, episodes=episodes, samples=samples, **options)
        with contextlib.closing(evaluator):
            if record is None:
                return evaluator()
            evaluator.recording = Recording(Path(record).expanduser().absolute(), evaluator.env)
            result = evaluator()
            evaluator.recording.save()
            return result


class Evaluator:
    """Plays the same episodes at each call, in an env of its own, and disturbs nothing.

    That env's wrappers are given what `statistics` says of those in training. A simulator of
    which there can be only one is `shared` with training, which must then take up its episodes.
    """

    recording: Recording | None = None
    _compiled: CompiledPlay | None = None

    def __init__(
        self,
        builder: Builder,
        statistics: Callable[[], Mapping[str, torch.Tensor]],
        *,
        episodes: int | None,
        seed: int,
        samples: int | None = None,
        max_steps: int = MAX_STEPS,
        stochastic: bool = False,
        opponent: Named | None = None,
        compile: bool = False,
        shared: bool = False,
        rows: int = MAX_ENVS,
        **changes: dict[str, Any],
    ) -> None:
        self.module, self.device, self._statistics = builder["module"], builder.device, statistics
        self.episodes, self.max_steps = episodes or EPISODES, max_steps
        self._asked = {"episodes": episodes, "samples": samples, "max_steps": max_steps}
        self.seed = derive_seed(seed, "evaluation")
        self._acting = InteractionType.RANDOM if stochastic else InteractionType.DETERMINISTIC
        self.shared = shared
        make = functools.partial(builder.make, _table(builder), evaluation=True, **changes)
        if optional.Env((part := builder.plan.parts[_table(builder)]).target).exclusive:
            # Some simulators can be seeded only as they are made.
            make = functools.partial(make, **{"seed": self.seed} if "seed" in part.needs else {})
        with own_randomness(self.device):
            rows = min(self.episodes, int(builder.plan.differences.get("num_envs", rows)))
            self.env: Any = builder["env"] if shared else make(num_envs=rows)
        self._infos, self._board = Infos(self.env), Scoreboard(self.env)
        self._log, self._warned = SimulatorLog(optional.Env(self.env).env_method), False
        if shared:  # all its rows are stepped anyway, and they may differ, as in their terrain
            self.episodes += -self.episodes % self.env.batch_size[0]
        self._frozen = [team for team, role in builder.plan.teams.items() if role.frozen]
        with contextlib.ExitStack() as on_failure, own_randomness(self.device):
            on_failure.callback(self.close)
            if fault := find_mismatch(self.module, builder["env"], self.env, self.device):
                raise UsageError(f"the policy does not fit the env of evaluation: {fault}")
            env_statistics.fix(self.env, carried := statistics())
            self.score_as(carried)
            name = opponent or builder.plan.settings.eval_opponent or self._default_opponent()
            with builder.plan.origin.sources.in_use():
                self._opponent = None if name == "none" else self.load_player(name)
            on_failure.pop_all()
        compile = compile and optional.Env(self.env).pure and self._opponent is None
        self._compiled = CompiledPlay(self.env, self.module, self.device) if compile else None

    def __call__(self, watch: Callable[[], object] = lambda: None) -> dict[str, float]:
        with self._same_episodes():
            own = optional.Env(self.env).evaluate
            if own and (result := own(self.module, **self._asked)) is not None:
                return dict(result)
            if self._asked["samples"]:
                raise UsageError("samples are for pass@k, which needs the env 'prompts'")
            if self._opponent is None:
                scores = self._board.summarise(self._play(watch, self._act))
                return scores | self._infos.means() | self._log.read()
            playing = [side for side in self._board.sides if side.seats.keys() - self._frozen]
            scores = self._against(lambda td, _: self._act(td), self._opponent, playing, watch)
            return scores | self._infos.means()

    def score_as(self, carried: Mapping[str, torch.Tensor]) -> None:
        """Count a team's reward as training does."""
        self._board.one_reward = ONE_REWARD in carried and self._board.is_lone_team

    def load_player(self, name: Named) -> Player:
        sides_of(self._board)
        return load_player(name, self.env, self.device)

    def match(self, player: Player, opponent: Player) -> dict[str, float]:
        """The results of a player other than the policy, on every side in turn."""
        with self._same_episodes():
            return self._against(player, opponent, self._board.sides, lambda: None)

    @property
    def sides(self) -> int:
        return len(self._board.sides)

    @contextlib.contextmanager
    def _same_episodes(self) -> Iterator[None]:
        acting = set_interaction_type(self._acting)
        with eval_mode(self.module), own_randomness(self.device), acting:
            seed_globals(self.seed)
            self.env.set_seed(self.seed)
            env_statistics.fix(self.env, self._statistics())
            yield

    def _act(self, td: TensorDictBase) -> TensorDictBase:
        return act(self.module, td, self.device)

    def _default_opponent(self) -> str:
        """Against itself, any policy returns 0 in a zero-sum game, which random play shows."""
        board, sides = self._board, len(self._board.sides)
        if self.shared or self._frozen or sides < 2 or (sides > 2 and not board.known_sides):
            return "none"
        random = functools.partial(rl_core.act_at_random, self.env)
        trial = np.zeros((0, board.width + 1))
        with self._same_episodes():
            while len(trial) < _TRIAL_EPISODES and (not len(trial) or board.cancel(trial)):
                trial = np.concatenate(
                    [trial, self._round(lambda: None, random, 0, _TRIAL_STEPS)[0]]
                )
        self._infos.means()  # which forgets them
        paid = trial[:, [side.column for side in board.sides]].any()
        return "random" if paid and board.cancel(trial) else "none"

    def _against(
        self, player: Player, opponent: Player, sides: list[Side], watch: Callable[[], object]
    ) -> dict[str, float]:
        """The player has `episodes` on each of these sides, with the opponent on all the others."""
        board, metrics = self._board, dict[str, float]()
        games: dict[str, list[NDArray[Any]]] = collections.defaultdict(list)
        for side in sides:
            seats = seats_against(board, torch.full(self.env.batch_size, board.sides.index(side)))
            self._infos.ignored = {team: x[0].numpy() for team, x in seats.items()}
            episodes = self._play(watch, functools.partial(_versus, player, opponent, seats))
            self._warn_of_one_game(opponent, episodes)
            own = {"return_mean": episodes[:, side.column], **board.outcomes(episodes, side)}
            metrics |= {f"{side.name}/{name}": float(x.mean()) for name, x in own.items()}
            for name, values in (own | {"length_mean": episodes[:, -1]}).items():
                games[name].append(values)
        pooled = {name: np.concatenate(values) for name, values in games.items()}
        spread = {"return_std": float(pooled["return_mean"].std()), "episodes": self.episodes}
        return {name: float(x.mean()) for name, x in pooled.items()} | spread | metrics

    def _warn_of_one_game(self, opponent: Player, episodes: NDArray[Any]) -> None:
        certain = isinstance(opponent, Opponent) and self._acting is InteractionType.DETERMINISTIC
        if certain and len(episodes) > 1 and (episodes == episodes[0]).all() and not self._warned:
            self._warned = True
            log.warning(
                "every game against the opponent had the same length and result; if the env has no "
                "chance in it, they were all one game, and --stochastic would vary them"
            )

    def _play(self, watch: Callable[[], object], policy: _Policy) -> NDArray[Any]:
        """Play in rounds of one episode a row: taking the first to end would favour short ones.

        Returns each episode's columns of the scoreboard, and its length.
        """
        starts = range(0, self.episodes, self.env.batch_size[0])
        rounds = [self._round(watch, policy, played, self.max_steps) for played in starts]
        if cut := sum(count for _, count in rounds):
            log.warning(
                "%d of %d episodes were cut after %d steps", cut, self.episodes, self.max_steps
            )
        return np.concatenate([episodes for episodes, _ in rounds])

    @torch.no_grad()
    def _round(
        self, watch: Callable[[], object], policy: _Policy, played: int, max_steps: int
    ) -> tuple[NDArray[Any], int]:
        """The episodes that follow so many, and how many of them were cut."""
        env, rows = self.env, self.env.batch_size[0]
        going = np.arange(rows) < self.episodes - played
        sums = np.zeros((rows, self._board.width + 1))
        info_sums = np.zeros((rows, len(self._infos.names)))
        td: TensorDictBase = rl_core.reset(env)
        time, step = 0, None
        while time < max_steps and going.any():
            steps = None
            if self._compiled and step is not None:
                left = max_steps - time
                steps, td = self._compiled.go_on(step, td, torch.from_numpy(going), left)
            if steps is None:
                watch()
                step, td = rl_core.step_and_maybe_reset(env, policy(td))
                steps = step
            if not steps["is_init"].is_cpu:
                steps = to_device(steps, "cpu")
            done = steps["next", "done"].numpy(force=True).reshape(rows, -1)
            counted = going[:, None] & (done.cumsum(1) == done)  # no ending before this step
            rewards = self._board.rewards(steps).reshape(*done.shape, -1)
            sums[:, :-1] += rewards.sum(1, where=counted[..., None])
            sums[:, -1] += (frame_mask(steps).reshape(done.shape) & counted).sum(1)
            if self._infos.names:
                added = self._infos.add(steps, counted.reshape(steps.batch_size))
                info_sums += added.reshape(*done.shape, -1).sum(1)
            time += done.shape[1]
            if self.recording:
                self.recording.add(steps, played, going, time == max_steps)
            going &= ~done.any(1)
        self._infos.add_episodes(info_sums[: self.episodes - played])
        return sums[: self.episodes - played], int(going.sum())

    def close(self) -> None:
        if not self.shared:
            self.env.close()


def _versus(player: Player, opponent: Player, seats: Seats, td: TensorDictBase) -> TensorDictBase:
    ours = player(td, {team: ~taken for team, taken in seats.items()})
    return take_seats(ours, opponent(ours, seats), seats)


def _table(builder: Builder) -> str:
    return "eval_env" if "eval_env" in builder.plan.parts else "env"


def _evaluator(loaded: Trained, **options: Any) -> Evaluator:
    return Evaluator(loaded.builder, lambda: loaded.carried, **options)


def _film(loaded: Trained, path: Path, options: Mapping[str, Any]) -> None:
    part = loaded.builder.plan.parts[_table(loaded.builder)]
    if optional.Env(part.target).render is None:
        raise UsageError(f"the env {part.label!r} has no render method, so it cannot be filmed")
    changes: dict[str, Any] = {"render_mode": "rgb_array"} if "render_mode" in part.options else {}
    evaluator = _evaluator(loaded, episodes=1, **options, **changes)
    env = evaluator.env
    with contextlib.closing(evaluator), recording(path, optional.Env(env).render_fps) as add:
        evaluator(lambda: add(env.render()))
