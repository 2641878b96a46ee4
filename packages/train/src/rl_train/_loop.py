"""The training loop: the collector yields a batch, the learner updates, hooks hear the metrics."""

import logging
import math
import shlex
import signal
import sys
import time
from collections.abc import Iterator, Mapping

from tensordict import TensorDictBase

from rl_core import Hooks, UsageError
from rl_train import _checkpoints, _run, _state
from rl_train._build import Builder, derive_seed
from rl_train._evaluate import Evaluator
from rl_train._guards import deferred_signals, first_non_finite
from rl_train._optimizer import NonFiniteError
from rl_train._progress import progress
from rl_train._recipe import ROOTS
from rl_train._returns import Returns
from rl_train._run import Run

log = logging.getLogger("rl_train")
_WORK_PER_SAVE = 50  # train at least this many times as long as a checkpoint takes to write


class Loop:
    """Trains a run whose components are built and whose folder is ours."""

    def __init__(self, run: Run, builder: Builder, evaluator: Evaluator | None) -> None:
        self.run, self.evaluator = run, evaluator
        self.settings, self.device = builder.plan.settings, builder.device
        self.env, self.module, self.collector, self.learner = (builder[x] for x in ROOTS)
        self.hooks = Hooks(*(builder[table] for table in builder.plan.listeners))
        self.returns = Returns(self.env.groups)
        self.rows = 0
        self._score: float | None = None  # of the present weights, if they were evaluated
        self._next_save = self.settings.checkpoint_seconds

    def train(self, *, quiet: bool) -> None:
        run, total = self.run, self.settings.frames
        _run.keep_metrics(run.directory, self.rows)
        with deferred_signals() as signals:
            self.hooks.call("rl_run_start", run=run)
            try:
                with progress(total, quiet=quiet) as report:
                    batches = iter(self.collector)
                    self._origin = time.perf_counter() - run.metrics.get("seconds", 0)
                    saving = 0.0
                    while run.frames < total and not signals:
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
                self.hooks.call("rl_run_end", run=run)
        if signals and run.frames < total:
            folder = shlex.quote(str(run.directory))
            print(f"Saved at {run.frames:,} frames. Next: rl-core resume {folder}", file=sys.stderr)
            raise KeyboardInterrupt if signals[0] == signal.SIGINT else SystemExit(128 + signals[0])

    def _iterate(self, batches: Iterator[TensorDictBase], saving: float) -> dict[str, float]:
        start = time.perf_counter()
        batch = next(batches)
        collected = time.perf_counter()
        if fault := first_non_finite(batch, self.env):
            raise NonFiniteError(fault)
        frames, episodes = self.returns.add(batch)
        learnt = self.learner.update(batch, self.run.frames / self.settings.frames)
        if hasattr(self.module, "update_statistics"):
            self.module.update_statistics(batch)
        updated = time.perf_counter()
        before, self.run.frames = self.run.frames, self.run.frames + frames
        scores = {}
        if self.evaluator and self._passed(before, self.settings.eval_frames):
            scores = {f"eval/{key}": value for key, value in self.evaluator().items()}
        self._score = scores.get("eval/return_mean")
        now = time.perf_counter()
        return {
            "frames": self.run.frames,
            "seconds": now - self._origin,
            "frames_per_second": frames / (updated - start),
            **episodes,
            **scores,
            **learnt,
            "collect_seconds": collected - start,
            "learn_seconds": updated - collected,
            "eval_seconds": now - updated if scores else 0.0,
            "checkpoint_seconds": saving,
        }

    def _passed(self, before: int, every: int | None) -> bool:
        return every is not None and self.run.frames // every > before // every

    def _record(self, metrics: Mapping[str, float]) -> None:
        path = self.run.directory / _run.METRICS
        try:
            with path.open("ab") as file:
                file.write(_run.metrics_line(metrics))
        except OSError as error:
            raise UsageError(
                f"cannot write {path}: {error.strerror}. Once that is mended, rl-core resume goes "
                "on from the last checkpoint."
            ) from error
        self.rows += 1
        self.run.metrics = {**self.run.metrics, **metrics}
        self.hooks.call("rl_iteration_end", run=self.run, metrics=metrics)

    def _save_if_due(self, before: int, metrics: Mapping[str, float]) -> float:
        """The seconds that it took. A failure is a warning, since the next try may succeed."""
        due = metrics["seconds"] >= self._next_save
        if self._score is not None:
            best = _checkpoints.best_score(self.run.directory)
            due = due or best is None or self._score > best
        if not (due or self._passed(before, self.settings.checkpoint_frames)):
            return 0.0
        start = time.perf_counter()
        try:
            self._save()
        except _checkpoints.WriteError as error:
            log.warning("%s; training goes on", error)
        took = time.perf_counter() - start
        wait = max(self.settings.checkpoint_seconds, _WORK_PER_SAVE * took)
        self._next_save = metrics["seconds"] + wait
        return took

    def _save(self) -> None:
        run = self.run
        score = self._score if self.evaluator else run.metrics.get("return_mean")
        state = {
            "rows": self.rows,
            "metrics": dict(run.metrics),
            "returns": self.returns.state_dict(),
            "random": _state.random_state(self.device),
            "components": _state.gather(run.components),
        }
        _run.sync(run.directory / _run.METRICS)  # its rows must outlast a crash as it will
        score = score if score is not None and math.isfinite(score) else None
        keep = self.settings.keep_checkpoints
        _checkpoints.save(run.directory, run.frames, self.module, state, score=score, keep=keep)

    def _keep_weights(self) -> None:
        """The optimiser took no bad step. Mid-batch, though, the rest is no place to go on from."""
        _checkpoints.save(
            self.run.directory, self.run.frames, self.module, None, score=None, keep=0
        )

    def restore(self, checkpoint: _checkpoints.Checkpoint) -> None:
        run, state = self.run, checkpoint.load_state()
        checkpoint.load_weights(self.module)
        run.frames, run.metrics, self.rows = checkpoint.frames, state["metrics"], state["rows"]
        self._next_save += run.metrics["seconds"]
        if _state.restore(run.components, state["components"]):
            self.returns.load_state_dict(state["returns"])
        else:
            log.warning("this env's state was not saved, so its episodes start afresh")
            self.env.set_seed(derive_seed(self.settings.seed, f"env after {run.frames}"))
        _state.set_random_state(state["random"], self.device)
