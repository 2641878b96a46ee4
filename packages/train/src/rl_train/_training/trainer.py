"""The training loop: the collector yields a batch, the learner updates, hooks hear the metrics."""

import contextlib
import logging
import shlex
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import TracebackType
from typing import Any, NoReturn, Self

from tensordict import TensorDictBase

from rl_core import (
    NonFiniteError,
    UsageError,
    WriteError,
    distributed,
    eval_mode,
    launched,
    optional,
    printable,
)
from rl_train._collect.infos import SimulatorLog
from rl_train._collect.returns import action_deviations
from rl_train._learn.normalizers import update_normalizers
from rl_train._processes import randomness, torchrun
from rl_train._recipe.reading import Recipe
from rl_train._runs.metrics import mean_over_ranks
from rl_train._runs.run import Run
from rl_train._runs.run_folder import RunPath
from rl_train._training import opening
from rl_train._training.checkpointer import passed
from rl_train._training.evaluating import evaluate_between_batches
from rl_train._training.guards import deferred_signals, first_non_finite, raise_for
from rl_train._training.length import count_length
from rl_train._training.opening import Opened
from rl_train._training.progress import Report, progress

log = logging.getLogger("rl_train")


class Trainer:
    """A run that you step, one batch at a time. Leaving its `with` block checkpoints and closes it.

    It seeds torch, NumPy and `random`. What you draw from them between steps does not disturb the
    run. Under `torchrun`, every rank makes the same calls and they train one run together.

    Args:
        recipe: A TOML file, the name of a recipe that a plugin ships, an env's id, or a recipe's
            tables as a dict. A dict takes a class or a function wherever it takes a name, a part
            that you have built in place of a table, and any object as an option.
        out: The run's folder; by default a new one in `runs`.
        seed: Replaces the recipe's.
        overrides: Values that replace the recipe's, such as `{"loss.clip_epsilon": 0.1}`.
        hooks: Objects with any of the methods `rl_run_start`, `rl_batch_collected`,
            `rl_iteration_end` and `rl_run_end`. Their errors reach the caller, and one that has
            `state_dict` and `load_state_dict` is checkpointed.
        quiet: Show no progress.
    """

    run: Run
    """Its `directory`, `recipe`, `components`, `frames` and `metrics`, and what a hook may call."""
    _stack: contextlib.ExitStack
    _report: Report
    _signals: list[int]
    _by_hand = True  # a caller who has the trainer may change a part after a batch's own checkpoint

    def __init__(
        self,
        recipe: Recipe,
        *,
        out: RunPath | None = None,
        seed: int | None = None,
        overrides: Mapping[str, Any] | None = None,
        hooks: Sequence[object] = (),
        quiet: bool = False,
    ) -> None:
        changes = {**(overrides or {}), **({} if seed is None else {"seed": seed})}
        self._open(lambda stack: opening.start(stack, recipe, out, changes, _listed(hooks)), quiet)

    @classmethod
    def resume(
        cls,
        run: RunPath,
        *,
        frames: int | None = None,
        device: str | None = None,
        overrides: Mapping[str, Any] | None = None,
        hooks: Sequence[object] | None = None,
        quiet: bool = False,
        trust: bool = False,
    ) -> Self:
        """A trainer at a run's newest whole checkpoint, or at its start if it has none.

        Args:
            run: The run's folder; or the run itself, which still has its objects and hooks.
            frames: A new total to train to. Schedules stretch to it.
            device: Replaces the recipe's.
            overrides: Values to go on with, such as `{"learner.learning_rate": 1e-4}`; one that
                cannot change is refused. Also the objects that the folder could not record.
            hooks: The run's hooks, which get their saved state back.
            quiet: Show no progress.
            trust: Let a run that you did not train run its code, from now on.
        """
        settings = {key: x for key, x in (("frames", frames), ("device", device)) if x is not None}
        given = None if hooks is None else _listed(hooks)
        trainer = cls.__new__(cls)
        changes = {**(overrides or {}), **settings}
        trainer._open(lambda stack: opening.reopen(stack, run, changes, given, trust), quiet)
        return trainer

    @property
    def done(self) -> bool:
        """Whether the run has its length or its `stop_return`, or `run.stop()` has been called."""
        stopped = self.run._stopping or self._checkpointer.goal.reached
        return stopped or self.progress >= 1

    @property
    def progress(self) -> float:
        """The share of its length that the run has, in `frames`, `updates` or `passes`."""
        length = self._settings.length
        counts = {**self.run.metrics, "frames": self.run.frames}
        return counts.get(length.metric, 0) / length.total

    def step(self) -> dict[str, float]:
        """Collect a batch, learn from it, record it, and return its row of metrics."""
        self._refuse_if_over()
        if self.done:
            unit = self._settings.length.unit
            why = f"has all its {unit}" if self.progress >= 1 else "was stopped"
            raise UsageError(f"the run {why}; step only while not trainer.done, or resume it")
        with self._turn():
            before, self._whole = self.run.frames, False
            self._metrics_log.begin_row()
            try:
                row = self._metrics_log.add_row(self._train_on_a_batch())
            except NonFiniteError as error:
                self._checkpointer.save_weights()
                raise NonFiniteError(
                    f"after {before:,} frames, {error}. "
                    f"The last good weights are in {self.run.directory}."
                ) from None
            self.run.metrics, self._whole = {**self.run.metrics, **row}, True
            self._hooks.call("rl_iteration_end", run=self.run, metrics=row)
            self._checkpointer.envs.share()
            self._checkpointer.goal.add(row)
            self._report(row)
            self._tell_of_goal()
            self._saving_seconds = self._checkpointer.save_if_due(self._metrics_log, before, row)
            received = self._agree_on_stopping()
        if received and not self.done:
            self._interrupt(received)
        return dict(row)

    def save(self) -> None:
        """Checkpoint now, so that `evaluate` and `load_policy` find the present weights.

        Under torchrun, every rank must call this.
        """
        self._refuse_if_over()
        with self._turn():
            self._checkpointer.save(self._metrics_log, replace=self._by_hand)

    def close(self) -> None:
        """Checkpoint, tell the hooks, and close all that the recipe built."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        """From here on, SIGINT and SIGTERM wait until a batch is done and saved."""
        self._refuse_if_over()
        self._signals = self._stack.enter_context(deferred_signals())
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        if self._closed:
            return
        # After an error under torchrun, the other ranks may never come to help with a checkpoint.
        can_save = self._whole and (error is None or distributed.world_size() == 1)
        if isinstance(error, KeyboardInterrupt) and self._signals:  # the second one: stop at once
            can_save = False
        with contextlib.ExitStack() as closing:
            closing.callback(self._stack.__exit__, kind, error, trace)
            closing.push(lambda kind, *_: self._end(failing=bool(kind or error)))
            if can_save and self.run.metrics:
                self.save()
        if error is None and self._signals and not self.done:  # it came after the last step
            raise_for(self._signals.pop())

    def _open(self, open_run: Callable[[contextlib.ExitStack], Opened], quiet: bool) -> None:
        torchrun.join()
        with contextlib.ExitStack() as stack, torchrun.naming_lost_ranks():
            opened = open_run(stack)
            self._stack = stack.pop_all()
        weakref.finalize(self, self._stack.close)  # while modules still exist, if it is left open
        self.run, self._hooks, self._evaluator = opened.run, opened.hooks, opened.evaluator
        self._checkpointer, self._metrics_log = opened.checkpointer, opened.metrics_log
        self._settings, self._device = opened.builder.plan.settings, opened.builder.device
        self._scheduler, self._builder = opened.scheduler, opened.builder
        of_collector = optional.Collector(opened.builder["collector"]).env_method
        self._log = SimulatorLog(of_collector or optional.Env(opened.builder["env"]).env_method)
        self._sources = opened.builder.plan.origin.sources
        self.run._metrics_log = self._metrics_log
        self._generators = randomness.OwnGenerators(self._device)
        self._signals, self._saving_seconds = [], 0.0
        self._closed = self._whole = False
        purpose = f"the caller, from {self.run.frames}"
        randomness.seed_globals(randomness.rank_seed(self._settings.seed, purpose))
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self.__exit__)
            with self._turn(), deferred_signals() as self._signals:
                self._hooks.call("rl_run_start", run=self.run)
                self._checkpointer.envs.share()
                silent = quiet or distributed.rank() > 0
                self._report = self._stack.enter_context(
                    progress(self._settings.length, self.run.metrics, quiet=silent)
                )
                for notice in optional.Collector(self.run.components["collector"]).notices:
                    logging.getLogger("rl_train.progress").info("%s", notice)
                self._tell_of_goal()
                self._batches: Iterator[TensorDictBase] = iter(self.run.components["collector"])
                received = self._agree_on_stopping()
            on_failure.pop_all()
        self._origin = time.perf_counter() - self.run.metrics.get("seconds", 0)
        self._whole = True
        if received:
            self._interrupt(received)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """The run's own work, on its own state of the global generators."""
        with self._generators, torchrun.naming_lost_ranks(), self._sources.in_use():
            self._follow_chdir()
            yield

    def _follow_chdir(self) -> None:
        """An env or a hook may change the current folder, from which `run.directory` starts."""
        if self.run.directory.absolute() != self.run._home:
            self.run.directory = self.run._home

    def _train_on_a_batch(self) -> dict[str, float]:
        run, parts = self.run, self.run.components
        start, progress = time.perf_counter(), self.progress
        passes = optional.Env(parts["env"]).passes
        scheduled = self._scheduler.apply(progress)
        self._checkpointer.growth.check()
        with eval_mode(parts["module"]):  # here too, for a collector of the user's
            batch = next(self._batches)
        collected = time.perf_counter()
        self._follow_chdir()

        faults = distributed.all_gather(first_non_finite(batch, parts["env"]))
        for rank, fault in enumerate(faults):
            if fault:
                raise NonFiniteError(f"{fault} of rank {rank}" if faults[1:] else fault)
        frames, episodes = self._checkpointer.returns.add(batch)
        of_acting = self._log.read() | action_deviations(batch, parts["env"])
        batch = self._hooks.pass_batch(run, batch)
        learnt = parts["learner"].update(batch, progress)
        update_normalizers(parts, batch)
        updated = time.perf_counter()
        collector = optional.Collector(parts["collector"])
        of_collector = mean_over_ranks({**of_acting, **collector.metrics})

        before, run.frames = run.frames, run.frames + frames
        self._metrics_log.add_samples(run.frames, collector.examples)
        scores: dict[str, float] = {}
        if passed(self._settings.eval_frames, before, run.frames):
            evaluating = self._evaluator, self._builder, self._checkpointer.returns, run.frames
            scores = distributed.on_rank_zero(lambda: evaluate_between_batches(*evaluating))
        self._checkpointer.score = scores.get("return_mean")
        now = time.perf_counter()
        return {
            "frames": run.frames,
            "seconds": now - self._origin,
            "frames_per_second": frames / (updated - start),
            **episodes,
            **{f"eval/{key}": value for key, value in scores.items()},
            **count_length(self._settings.length, run, learnt, passes),
            **of_collector,
            **learnt,
            **scheduled,
            "collect_seconds": collected - start,
            "learn_seconds": updated - collected,
            "eval_seconds": now - updated if scores else 0.0,
            "checkpoint_seconds": self._saving_seconds,
        }

    def _tell_of_goal(self) -> None:
        if (goal := self._checkpointer.goal).reached:
            logging.getLogger("rl_train.progress").info(
                "The return is %.4g, which reaches stop_return; raise that to train on.", goal.value
            )

    def _agree_on_stopping(self) -> int:
        """Stop if any rank wants to, and return the signal that any has received, or 0."""
        stops, signals = zip(
            *distributed.all_gather((self.run._stopping, sum(self._signals))), strict=True
        )
        self.run._stopping = any(stops)
        return max(signals)

    def _interrupt(self, received: int) -> NoReturn:
        self._signals.clear()
        self.close()
        if not distributed.rank():
            start = (
                "torchrun ... -m rl_core" if distributed.world_size() > 1 else launched("rl-core")
            )
            advice = f"Next: {start} resume {shlex.quote(str(self.run.directory))}"
            print(f"Saved at {self.run.frames:,} frames. {printable(advice)}", file=sys.stderr)
        raise_for(received)

    def _end(self, *, failing: bool) -> None:
        self._closed, self.run.failed = True, failing
        self._generators.__enter__()  # for good: the caller's draws go on from the run's
        sharded = self._checkpointer.sharded
        if sharded and failing:  # the other ranks will not come to help a hook that uses it
            optional.Part(self.run.components["module"]).close()
        try:
            with self._sources.in_use():
                self._hooks.call("rl_run_end", run=self.run)
        except WriteError as error:
            if not failing:
                raise WriteError(
                    f"{error}. The checkpoints are kept; mend that, and rl-core resume writes it."
                ) from error
            log.warning("%s", error)  # it must not hide why the run has failed
        finally:
            self.run._metrics_log = self.run._envs = None
            if sharded and not failing:  # each rank holds its shards until all hooks are done
                distributed.all_gather(None)

    def _refuse_if_over(self) -> None:
        if self._closed or not self._whole:
            state = "is closed" if self._closed else "is in the middle of a batch, or failed in one"
            raise UsageError(
                f"this trainer {state}; Trainer.resume goes on from its last checkpoint"
            )


def _listed(hooks: Sequence[object]) -> list[object]:
    if not isinstance(hooks, list | tuple):
        raise UsageError(f"hooks must be a list, as in hooks=[MyHook()], not {hooks!r}")
    return list(hooks)


def train(
    recipe: Recipe,
    *,
    out: RunPath | None = None,
    seed: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    hooks: Sequence[object] = (),
    quiet: bool = False,
) -> Run:
    """Step a `Trainer` of these arguments until it is done, and return its run."""
    return _finish(
        Trainer(recipe, out=out, seed=seed, overrides=overrides, hooks=hooks, quiet=quiet)
    )


def resume(
    run: RunPath,
    *,
    frames: int | None = None,
    device: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    hooks: Sequence[object] | None = None,
    quiet: bool = False,
    trust: bool = False,
) -> Run:
    """Step `Trainer.resume` of these arguments until it is done, and return its run."""
    return _finish(
        Trainer.resume(
            run,
            frames=frames,
            device=device,
            overrides=overrides,
            hooks=hooks,
            quiet=quiet,
            trust=trust,
        )
    )


def _finish(trainer: Trainer) -> Run:
    trainer._by_hand = False
    with trainer, trainer._generators:  # nobody draws between the steps
        while not trainer.done:
            trainer.step()
    return trainer.run
