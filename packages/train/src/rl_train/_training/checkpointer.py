"""When a run is checkpointed, what a checkpoint holds, and going on from one.

Every rank makes these calls. Rank 0 alone reads the clock and the disk, unless the module is
sharded.
"""

import logging
import math
import time
from collections.abc import Collection, Mapping
from typing import Any

import torch

from rl_core import UsageError, WriteError, distributed
from rl_train._collect.returns import Returns
from rl_train._processes import randomness
from rl_train._processes.sharded import has_shards
from rl_train._recipe.build import Builder
from rl_train._runs import (
    checkpoint_writing,
    checkpoints,
    component_state,
    pieces,
    plain,
    rank_states,
    run_folder,
    shards,
    weights,
)
from rl_train._runs.env_changes import EnvChanges
from rl_train._runs.env_statistics import EnvStatistics
from rl_train._runs.learnt import Learnt
from rl_train._runs.metrics import MetricsLog
from rl_train._runs.run import Run
from rl_train._training.goal import Goal
from rl_train._training.option_changes import OptionChanges
from rl_train._training.scheduler import Scheduler

log = logging.getLogger("rl_train")
_WORK_PER_SAVE = 50  # train at least this many times as long as a checkpoint takes to write
_GOAL = "run/goal"  # its name among the states


def passed(every: int | None, before: int, after: int) -> bool:
    """Whether the frames have passed a multiple of `every`."""
    return every is not None and after // every > before // every


class Checkpointer:
    """Saves and restores a run's components, hooks, open episodes and random generators."""

    def __init__(
        self,
        run: Run,
        builder: Builder,
        envs: EnvChanges,
        statistics: EnvStatistics,
        hooks: Mapping[str, object],
        setup: dict[str, Any],
        scheduler: Scheduler,
    ) -> None:
        settings = builder.plan.settings
        self.run, self.settings, self.device, self.envs = run, settings, builder.device, envs
        self.growth, self._statistics = builder.growth, statistics
        self._secrets = builder.plan.secrets
        self.returns = Returns(run.components["env"], run.components.get("loss"))
        self.goal = Goal(settings)
        self.module, self._directory = run.components["module"], run._home
        self.setup = setup  # the recipe and the files' digests, for each checkpoint to note
        self._scheduler, self._options = scheduler, OptionChanges(builder)
        self._parts = {**run.components, **{f"hooks/{name}": x for name, x in hooks.items()}}
        self.learnt = Learnt(self._parts)
        self._parts[_GOAL] = self.goal
        self.score: float | None = None
        """The evaluation return of the present weights, if they were evaluated."""
        self._next_save = settings.checkpoint_seconds
        self.sharded = has_shards(self.module)
        sees_folder = not self.sharded or (self._directory / run_folder.INFO).exists()
        if self.sharded and not all(seen := distributed.all_gather(sees_folder)):
            raise UsageError(
                f"each rank of a sharded module writes its own part of a checkpoint, but rank "
                f"{seen.index(False)} does not see {run.directory}; put it on a shared disk"
            )

    def save_if_due(self, metrics_log: MetricsLog, before: int, row: Mapping[str, float]) -> float:
        """The seconds that it took. A failure is a warning, since the next try may succeed."""
        if not distributed.on_rank_zero(lambda: self._is_due(before, row["seconds"])):
            return 0.0
        start = time.perf_counter()
        try:
            self.save(metrics_log)
        except WriteError as error:
            log.warning("%s; training goes on", error)
        took = time.perf_counter() - start
        wait = max(self.settings.checkpoint_seconds, _WORK_PER_SAVE * took)
        self._next_save = row["seconds"] + wait
        return took

    def _is_due(self, before: int, seconds: float) -> bool:
        due = seconds >= self._next_save
        if self.score is not None:
            best = checkpoints.best_evaluation(self._directory, checkpoints.task_of(self.setup))
            due = due or best is None or self.score > best
        return due or passed(self.settings.checkpoint_frames, before, self.run.frames)

    def save(self, metrics_log: MetricsLog, *, replace: bool = False) -> None:
        run, keep = self.run, self.settings.keep_checkpoints
        state: dict[str, Any] = {
            "rows": metrics_log.rows,
            "metrics": dict(run.metrics),
            "returns": self.returns.state_dict(),
            "envs": self.envs.state_dict(),
            "options": self._options.state_dict(),
            "random": randomness.random_state(self.device),
            "components": component_state.gather(self._parts),
        }
        for name in state["components"].keys() & {"env", "collector"}:
            if self._secrets.are_in(state["components"][name]):  # a pickled simulator keeps its key
                state["components"][name] = {}
        try:
            state, fault = component_state.packed(state), None
        except plain.Unpicklable as error:
            fault = str(error)
        for fault in filter(None, distributed.all_gather(fault)):  # noqa: B020
            self.save_weights()
            raise UsageError(f"{fault}. The weights alone are in {run.directory}.")
        state, tensors = shards.taken_out(state) if self.sharded else (state, {})
        staged = self._stage(tensors)
        stored = distributed.on_rank_zero(lambda: checkpoint_writing.stored_pieces(self._directory))
        state, named = pieces.taken_out(state, stored)
        states = [state]
        for other, their_pieces in rank_states.gather((state, named)):
            states.append(other)
            named |= their_pieces
        score = self.score if self.settings.eval_frames else run.metrics.get("return_mean")
        score = score if score is not None and math.isfinite(score) else None

        def write() -> None:
            metrics_log.sync()  # its rows must outlast a crash, as the checkpoint will
            self._write(states, score=score, keep=keep, staged=staged, replace=replace, named=named)

        distributed.on_rank_zero(write)

    def save_weights(self, name: str | None = None) -> None:
        """Save the weights alone: in mid-batch, where no run could go on, or under a `name`."""
        options = {"name": name, "replace": bool(name), "staged": self._stage({})}
        distributed.on_rank_zero(lambda: self._write([], score=None, keep=0, **options))

    def _write(self, states: list[dict[str, Any]], **options: Any) -> None:
        carried = self.learnt.tensors() | self._statistics.for_checkpoint() | self.returns.carried()
        place = self._directory, self.run.frames, self.module
        changes = {"scheduled": self._scheduler.module_values(), "layers": self.growth.describe()}
        setup = self.setup | changes
        checkpoint_writing.save(*place, states, setup=setup, carried=carried, **options)

    def _stage(self, of_state: Mapping[str, torch.Tensor]) -> dict[str, int]:
        if not self.sharded:
            return {}
        tensors = {
            checkpoints.WEIGHTS: weights.sharded(self.module)[0],
            checkpoints.STATE: of_state,
        }
        return checkpoint_writing.stage_shards(self._directory, tensors)

    def restore(
        self, checkpoint: checkpoints.Checkpoint, restart: str | None, changed: Collection[str]
    ) -> int:
        """Go on from a checkpoint, and return how many rows of metrics it had.

        Args:
            checkpoint: One that is whole.
            restart: Why its envs' saved state must not be used, if it must not.
            changed: The recipe's keys that have other values now.
        """
        run, ranks = self.run, distributed.world_size()
        states: list[dict[str, Any]] = []

        def load() -> int:
            states.extend(checkpoint.load_states(self.returns.columns))
            return len(states)

        count = distributed.on_rank_zero(load)
        layers = distributed.on_rank_zero(checkpoint.added_layers)
        self.growth.repeat(layers, freezing=True)
        component_state.load_on_all_ranks(self.module, lambda: checkpoint.load_weights(self.module))
        state = rank_states.scatter(states if count == ranks else states[:1] * ranks)
        state = component_state.unpacked(checkpoint.with_shards(state, self.module))
        run.frames, run.metrics = checkpoint.frames, state["metrics"]
        same_task, evaluation = distributed.on_rank_zero(lambda: self._compare_with(checkpoint))
        if same_task:
            self.score = evaluation
        else:  # a return in the old task says nothing about the present one
            state["components"].pop(_GOAL, None)
            scores = "return_mean", "eval/"
            run.metrics = {key: x for key, x in run.metrics.items() if not key.startswith(scores)}
        self._next_save += run.metrics.get("seconds", 0)
        if count != ranks:
            restart = f"the run had {'one rank' if count == 1 else f'{count} ranks'}"
        self.envs.restore(state["envs"], changed)  # first: an env's own state is later
        if component_state.restore(self._parts, state["components"], episodes=restart is None):
            self.returns.load_state_dict(state["returns"])
        else:
            cause = restart or state["lost"] or "this env's state was not saved"
            if not distributed.rank():
                log.warning("%s, so its episodes start afresh%s", cause, self.envs.describe_loss())
            randomness.seed_envs(run.components, self.settings.seed, f"env after {run.frames}")
            self._statistics.load(distributed.on_rank_zero(checkpoint.load_carried))
        self.returns.load_carried(checkpoint.load_carried)
        self._options.restore(state["options"], changed)
        randomness.set_random_state(state["random"], self.device)
        if count != ranks:
            randomness.seed_globals(randomness.rank_seed(self.settings.seed, f"after {run.frames}"))
        return state["rows"]

    def _compare_with(self, checkpoint: checkpoints.Checkpoint) -> tuple[bool, float | None]:
        """Return whether it was trained in the present task, and its evaluation if it had one."""
        evaluation = checkpoint.summary("score") if checkpoint.setup["evaluated"] else None
        return checkpoint.task == checkpoints.task_of(self.setup), evaluation
