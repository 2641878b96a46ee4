"""The training loop: the collector yields a batch, the learner updates, hooks hear the metrics."""

import logging
import math
import shlex
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tensordict import TensorDictBase

from rl_core import Hooks, UsageError
from rl_train._collect.returns import Returns
from rl_train._deploy.evaluate import Evaluator
from rl_train._learn.optimizer import NonFiniteError
from rl_train._processes import rank_states, torchrun
from rl_train._recipe.build import Builder
from rl_train._recipe.plan import ROOTS
from rl_train._runs import checkpoints, component_state, randomness, run_folder
from rl_train._runs.guards import deferred_signals, first_non_finite
from rl_train._runs.progress import progress
from rl_train._runs.run_folder import Run

log = logging.getLogger("rl_train")
_WORK_PER_SAVE = 50  # train at least this many times as long as a checkpoint takes to write


class Loop:
    """Trains a run whose components are built and whose folder is ours.

    Every rank runs this. Rank 0 alone writes, evaluates, calls hooks and reads the clock.
    """

    def __init__(self, run: Run, builder: Builder, evaluator: Evaluator | None) -> None:
        self.run, self.evaluator = run, evaluator
        self.settings, self.device = builder.plan.settings, builder.device
        self.env, self.module, self.collector, self.learner = (builder[x] for x in ROOTS)
        hooks = Hooks(*(builder[table] for table in builder.plan.listeners))
        self._tell: Callable[..., None] = (lambda *_, **__: None) if builder.rank else hooks.call
        self.returns = Returns(self.env.groups)
        self.rows = 0
        self._score: float | None = None  # of the present weights, if they were evaluated
        self._next_save = self.settings.checkpoint_seconds

    def train(self, *, quiet: bool) -> None:
        run, total = self.run, self.settings.frames
        torchrun.lead(lambda: run_folder.keep_metrics(run.directory, self.rows))
        stop = 0
        with deferred_signals() as signals:
            self._tell("rl_run_start", run=run)
            try:
                with progress(total, quiet=quiet or torchrun.rank() > 0) as report:
                    batches = iter(self.collector)
                    self._origin = time.perf_counter() - run.metrics.get("seconds", 0)
                    saving = 0.0
                    while run.frames < total and not (stop := max(torchrun.gather(sum(signals)))):
                        before = run.frames
                        metrics = self._iterate(batches, saving)
                        self._record(metrics)
                        report(run.metrics)
                        saving = self._save_if_due(before, metrics)
                if self.rows:
                    self._save()
            except NonFiniteError as error:
                self._keep_weights()
                raise NonFiniteError(
                    f"after {run.frames:,} frames, {error}. "
                    f"The last good weights are in {run.directory}."
                ) from None
            finally:
                self._tell("rl_run_end", run=run)
        if stop:
            command = "torchrun ... -m rl_core" if torchrun.size() > 1 else "rl-core"
            advice = f"Next: {command} resume {shlex.quote(str(run.directory))}"
            torchrun.lead(
                lambda: print(f"Saved at {run.frames:,} frames. {advice}", file=sys.stderr)
            )
            raise KeyboardInterrupt if stop == signal.SIGINT else SystemExit(128 + stop)

    def _iterate(self, batches: Iterator[TensorDictBase], saving: float) -> dict[str, float]:
        start = time.perf_counter()
        batch = next(batches)
        collected = time.perf_counter()
        faults = torchrun.gather(first_non_finite(batch, self.env))
        for rank, fault in enumerate(faults):
            if fault:
                raise NonFiniteError(f"{fault} of rank {rank}" if faults[1:] else fault)
        frames, episodes = self.returns.add(batch)
        learnt = self.learner.update(batch, self.run.frames / self.settings.frames)
        if hasattr(self.module, "update_statistics"):
            self.module.update_statistics(batch)
            if torchrun.size() > 1:  # for statistics that do not pool the ranks themselves
                torchrun.follow(list(self.module.buffers()))
        updated = time.perf_counter()
        before, self.run.frames = self.run.frames, self.run.frames + frames
        scores = {}
        if self._passed(before, self.settings.eval_frames):
            results: Any = torchrun.lead(self.evaluator or dict)
            scores = {f"eval/{key}": value for key, value in results.items()}
        self._score = scores.get("eval/return_mean")
        now = time.perf_counter()
        return {
            "frames": self.run.frames,
            "seconds": now - self._origin,
            "frames_per_second": frames / (updated - start),
            **episodes,
            **scores,
            **getattr(self.collector, "metrics", {}),
            **learnt,
            "collect_seconds": collected - start,
            "learn_seconds": updated - collected,
            "eval_seconds": now - updated if scores else 0.0,
            "checkpoint_seconds": saving,
        }

    def _passed(self, before: int, every: int | None) -> bool:
        return every is not None and self.run.frames // every > before // every

    def _record(self, metrics: Mapping[str, float]) -> None:
        torchrun.lead(lambda: self._write(metrics))
        self.rows += 1
        self.run.metrics = {**self.run.metrics, **metrics}
        self._tell("rl_iteration_end", run=self.run, metrics=metrics)

    def _write(self, metrics: Mapping[str, float]) -> None:
        path = self.run.directory / run_folder.METRICS
        try:
            with path.open("ab") as file:
                file.write(run_folder.metrics_line(metrics))
        except OSError as error:
            raise UsageError(
                f"cannot write {path}: {error.strerror}. Once that is mended, rl-core resume goes "
                "on from the last checkpoint."
            ) from error

    def _is_due(self, before: int, metrics: Mapping[str, float]) -> bool:
        due = metrics["seconds"] >= self._next_save
        if self._score is not None:
            best = checkpoints.best_score(self.run.directory)
            due = due or best is None or self._score > best
        return due or self._passed(before, self.settings.checkpoint_frames)

    def _save_if_due(self, before: int, metrics: Mapping[str, float]) -> float:
        """The seconds that it took. A failure is a warning, since the next try may succeed."""
        if not torchrun.lead(lambda: self._is_due(before, metrics)):
            return 0.0
        start = time.perf_counter()
        try:
            self._save()
        except checkpoints.WriteError as error:
            log.warning("%s; training goes on", error)
        took = time.perf_counter() - start
        wait = max(self.settings.checkpoint_seconds, _WORK_PER_SAVE * took)
        self._next_save = metrics["seconds"] + wait
        return took

    def _save(self) -> None:
        run = self.run
        state = {
            "rows": self.rows,
            "metrics": dict(run.metrics),
            "returns": self.returns.state_dict(),
            "random": randomness.random_state(self.device),
            "components": component_state.gather(run.components),
        }
        if others := rank_states.collect(state):
            state["ranks"] = others
        torchrun.lead(lambda: self._write_checkpoint(state))

    def _write_checkpoint(self, state: dict[str, Any]) -> None:
        run, keep = self.run, self.settings.keep_checkpoints
        run_folder.sync(
            run.directory / run_folder.METRICS
        )  # its rows must outlast a crash as it will
        score = self._score if self.evaluator else run.metrics.get("return_mean")
        score = score if score is not None and math.isfinite(score) else None
        checkpoints.save(run.directory, run.frames, self.module, state, score=score, keep=keep)

    def _keep_weights(self) -> None:
        """The optimiser took no bad step. Mid-batch, though, the rest is no place to go on from."""
        place = self.run.directory, self.run.frames
        torchrun.lead(lambda: checkpoints.save(*place, self.module, None, score=None, keep=0))

    def restore(self, checkpoint: checkpoints.Checkpoint) -> None:
        """Go on from a checkpoint, which only rank 0 need be able to read."""
        run, states = self.run, []

        def load() -> tuple[int, dict[str, Any] | None]:
            states.append(checkpoint.load_state())
            states.extend(states[0].pop("ranks", []))
            checkpoint.load_weights(self.module)
            weights = (
                component_state.on_cpu(self.module.state_dict()) if torchrun.size() > 1 else None
            )
            return len(states), weights

        count, weights = torchrun.lead(load)
        if weights and torchrun.rank():
            self.module.load_state_dict(weights)
        same_ranks = count == torchrun.size()
        state = rank_states.hand_out(states if same_ranks else states[:1] * torchrun.size())
        run.frames, run.metrics, self.rows = checkpoint.frames, state["metrics"], state["rows"]
        self._next_save += run.metrics["seconds"]
        if component_state.restore(run.components, state["components"], episodes=same_ranks):
            self.returns.load_state_dict(state["returns"])
        else:
            cause = "this env's state was not saved" if same_ranks else f"the run had {count} ranks"
            if not torchrun.rank():
                log.warning(
                    "%s, so its episodes start afresh", cause.replace(" 1 ranks", " one rank")
                )
            seed_envs(run.components, self.settings.seed, f"env after {run.frames}")
        randomness.set_random_state(state["random"], self.device)
        if not same_ranks:
            randomness.seed_globals(_own_seed(self.settings.seed, f"after {run.frames}"))


def _own_seed(seed: int, purpose: str) -> int:
    return randomness.derive_seed(
        seed, f"{purpose}, rank {torchrun.rank()}" if torchrun.rank() else purpose
    )


def seed_envs(components: Mapping[str, Any], seed: int, purpose: str) -> None:
    """Give this rank's envs, and those of a collector that makes its own, their seeds."""
    for table in ("env", "collector"):
        if hasattr(components[table], "set_seed"):
            components[table].set_seed(_own_seed(seed, purpose))
