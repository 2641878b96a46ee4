"""Measuring a policy."""

import collections
import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Mapping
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
from rl_train._collect.opponents import Opponent, Policy, seats_against, sides_of, take_seats
from rl_train._collect.sides import Scoreboard
from rl_train._deploy.compiled_play import CompiledPlay
from rl_train._deploy.fit import misfit
from rl_train._deploy.record import Recording
from rl_train._deploy.trained import Trained, trained
from rl_train._deploy.video import recording
from rl_train._processes.randomness import derive_seed, own_randomness, seed_globals
from rl_train._recipe.build import Builder
from rl_train._runs import env_statistics
from rl_train._runs.run_folder import RunPath

log = logging.getLogger("rl_train")
EPISODES, MAX_ENVS, MAX_STEPS = 100, 25, 100_000


@checked
def evaluate(
    run: RunPath,
    *,
    episodes: Annotated[int, Interval(ge=1, le=10**6)] | None = None,
    samples: Annotated[int, Interval(ge=1, le=4096)] | None = None,
    stochastic: bool = False,
    opponent: RunPath | None = None,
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
        opponent: "random", or another run. Each side then plays the episodes against it, and
            `win_rate`, `draw_rate` and `loss_rate` are added. By default it is the recipe's
            `eval_opponent`, which "none" leaves out.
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
    with trained(run, checkpoint, device, overrides, trusted=trust, evaluating=True) as loaded:
        options: dict[str, Any] = {"seed": seed, "max_steps": max_steps, "stochastic": stochastic}
        if opponent is not None:  # it is found from here, and not from where the run was made
            name = os.fspath(opponent)
            options["opponent"] = name if name in ("random", "none") else os.path.abspath(name)  # noqa: PTH100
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
        opponent: str | None = None,
        compile: bool = False,
        shared: bool = False,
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
            rows = min(self.episodes, int(builder.plan.differences.get("num_envs", MAX_ENVS)))
            self.env: Any = builder["env"] if shared else make(num_envs=rows)
        self._infos, self._board = Infos(self.env), Scoreboard(self.env)
        self._log, self._warned = SimulatorLog(optional.Env(self.env).env_method), False
        if shared:  # all its rows are stepped anyway, and they may differ, as in their terrain
            self.episodes += -self.episodes % self.env.batch_size[0]
        self._frozen = [team for team, role in builder.plan.teams.items() if role.frozen]
        with contextlib.ExitStack() as on_failure, own_randomness(self.device):
            on_failure.callback(self.close)
            if fault := misfit(self.module, builder["env"], self.env, self.device):
                raise UsageError(f"the policy does not fit the env of evaluation: {fault}")
            env_statistics.fix(self.env, statistics())
            name = opponent or builder.plan.settings.eval_opponent or "none"
            self._opponent = None if name == "none" else self._load_opponent(name, builder)
            on_failure.pop_all()
        compile = compile and optional.Env(self.env).pure and self._opponent is None
        self._compiled = CompiledPlay(self.env, self.module, self.device) if compile else None

    def __call__(self, watch: Callable[[], object] = lambda: None) -> dict[str, float]:
        with (
            eval_mode(self.module),
            own_randomness(self.device),
            set_interaction_type(self._acting),
        ):
            seed_globals(self.seed)
            self.env.set_seed(self.seed)
            env_statistics.fix(self.env, self._statistics())
            own = optional.Env(self.env).evaluate
            if own and (result := own(self.module, **self._asked)) is not None:
                return dict(result)
            if self._asked["samples"]:
                raise UsageError("samples are for pass@k, which needs the env 'prompts'")
            if self._opponent is not None:
                return self._against(self._opponent, watch) | self._infos.means()
            return self._board.summarise(self._play(watch)) | self._infos.means() | self._log.read()

    def _against(self, opponent: Policy, watch: Callable[[], object]) -> dict[str, float]:
        """Each side that is not frozen plays `episodes`, with the opponent on all the others."""
        board, metrics = self._board, dict[str, float]()
        games: dict[str, list[NDArray[Any]]] = collections.defaultdict(list)
        for index, side in enumerate(board.sides):
            if side.team in self._frozen:
                continue
            seats = seats_against(board, torch.full(self.env.batch_size, index))
            episodes = self._play(watch, lambda td, x=seats: take_seats(td, opponent(td), x))  # type: ignore[misc]
            self._warn_of_one_game(opponent, episodes)
            own = {"return_mean": episodes[:, side.column], **board.outcomes(episodes, side)}
            metrics |= {f"{side.name}/{name}": float(x.mean()) for name, x in own.items()}
            for name, values in (own | {"length_mean": episodes[:, -1]}).items():
                games[name].append(values)
        pooled = {name: np.concatenate(values) for name, values in games.items()}
        spread = {"return_std": float(pooled["return_mean"].std()), "episodes": self.episodes}
        return {name: float(x.mean()) for name, x in pooled.items()} | spread | metrics

    def _warn_of_one_game(self, opponent: Policy, episodes: NDArray[Any]) -> None:
        certain = isinstance(opponent, Opponent) and self._acting is InteractionType.DETERMINISTIC
        if certain and len(episodes) > 1 and (episodes == episodes[0]).all() and not self._warned:
            self._warned = True
            log.warning(
                "every game against the opponent had the same length and result; if the env has no "
                "chance in it, they were all one game, and --stochastic would vary them"
            )

    @torch.no_grad()
    def _play(self, watch: Callable[[], object], others: Policy = lambda td: td) -> NDArray[Any]:
        """Play in rounds of one episode a row: taking the first to end would favour short ones.

        Returns each episode's columns of the scoreboard, and its length.
        """
        env, finished, cut = self.env, [], 0
        rows = env.batch_size[0]
        for played in range(0, self.episodes, rows):
            going = np.arange(rows) < self.episodes - played
            sums = np.zeros((rows, self._board.width + 1))
            info_sums = np.zeros((rows, len(self._infos.names)))
            td: TensorDictBase = rl_core.reset(env)
            time, step = 0, None
            while time < self.max_steps and going.any():
                steps = None
                if self._compiled and step is not None:
                    left = self.max_steps - time
                    steps, td = self._compiled.go_on(step, td, torch.from_numpy(going), left)
                if steps is None:
                    watch()
                    td = others(act(self.module, td, self.device))
                    step, td = rl_core.step_and_maybe_reset(env, td)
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
                    self.recording.add(steps, played, going, time == self.max_steps)
                going &= ~done.any(1)
            cut += going.sum()
            finished.append(sums[: self.episodes - played])
            self._infos.add_episodes(info_sums[: self.episodes - played])
        if cut:
            log.warning(
                "%d of %d episodes were cut after %d steps", cut, self.episodes, self.max_steps
            )
        return np.concatenate(finished)

    def _load_opponent(self, name: str, builder: Builder) -> Policy:
        sides_of(self._board)
        if name == "random":
            return lambda td: rl_core.act_at_random(self.env, td.copy())
        with dataclasses.replace(builder.plan.origin.sources, files={}).in_use():
            folder = rl_core.find_file(name)
        if folder is None:
            raise UsageError(f'the opponent must be "random" or a run, and there is none at {name}')
        with trained(folder, "last", str(self.device), None) as (theirs, *_):
            if fault := misfit(theirs["module"], theirs["env"], self.env, self.device):
                raise UsageError(f"the opponent {name} does not fit this env: {fault}")
            return Opponent(theirs["module"], self.env, self.device)

    def close(self) -> None:
        if not self.shared:
            self.env.close()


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
