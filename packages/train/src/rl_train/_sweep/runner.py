"""Keeping a sweep's processes busy until every run has ended."""

import collections
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing import connection
from pathlib import Path

from rl_core import UsageError, did_you_mean
from rl_train._recipe.reading import read
from rl_train._report import runs
from rl_train._report.statistics import number
from rl_train._runs import run_folder
from rl_train._sweep.cluster import ClusterRun
from rl_train._sweep.display import Display
from rl_train._sweep.job import Job, Message
from rl_train._sweep.process import RunProcess
from rl_train._sweep.search import Search
from rl_train._sweep.trials import Trial

LOGS = "logs"
_Going = RunProcess | ClusterRun
Start = Callable[[Job, Path], _Going]
"""Starts a job, given the file for its log."""


@dataclass
class _Run:
    trial: Trial
    folder: Path
    seed: int
    first: bool
    """Whether it has its trial's first seed."""


@dataclass
class Runner:
    """A run is finished once its folder has its evaluation; any other is started or resumed."""

    directory: Path
    seeds: int
    metric: str
    episodes: int | None
    hooks: Sequence[object]
    jobs: int
    threads: int
    search: Search | None
    display: Display
    start: Start
    trials: list[Trial] = field(default_factory=list)
    _waiting: collections.deque[_Run] = field(default_factory=collections.deque)
    _going: dict[_Going, _Run] = field(default_factory=dict)
    _warned: set[str] = field(default_factory=set)

    def run(self, trials: Iterator[Trial], signals: list[int]) -> None:
        """Train all trials. After a signal, return once the running ones have checkpointed."""
        (self.directory / LOGS).mkdir(exist_ok=True)
        try:
            while not signals:
                while len(self._going) < self.jobs and (run := self._next(trials)):
                    self._start(run)
                if not self._going:
                    return
                for process in self._ready():
                    self._handle(process, process.receive())
            for process in self._going:
                process.answer(False)
            while self._going:
                for process in (x for x in self._ready() if x.receive().last):
                    del self._going[process]
                    process.close(wait=True)
        finally:
            for process in self._going:
                process.close(wait=False)

    def _next(self, trials: Iterator[Trial]) -> _Run | None:
        while not self._waiting and (trial := next(trials, None)):
            self.trials.append(trial)
            # A search runs the other seeds only once the first has escaped pruning.
            self._queue(trial, range(1 if self.search else self.seeds))
        return self._waiting.popleft() if self._waiting else None

    def _queue(self, trial: Trial, offsets: range) -> None:
        settings = trial.top_level()
        for offset in offsets:
            seed = settings["seed"] + offset
            folder = trial.folder(self.directory, seed)
            self._waiting.append(_Run(trial, folder, seed, not offset))

    def _start(self, run: _Run) -> None:
        if run.trial.pruned or self._is_finished(run.folder):
            self._end(run, None, earlier=True)
            return
        try:
            recipe = read(run.trial.planned(), {"seed": run.seed})
        except UsageError as error:  # a search may draw values that do not go together
            self._end(run, str(error))
            return
        job = Job(recipe, run.folder, self.hooks, self.episodes, self.threads)
        self._going[self.start(job, self._log(run))] = run

    def _is_finished(self, folder: Path) -> bool:
        if not (folder / runs.EVALUATION).exists():
            return False
        scores = runs.final_evaluation(folder, runs.read(folder).frames)
        return bool(scores) and self.episodes in (None, scores.get("eval/episodes", self.episodes))

    def _ready(self) -> list[_Going]:
        connection.wait([x for process in self._going for x in process.handles], 0.2)
        return [process for process in self._going if process.has_message()]

    def _handle(self, process: _Going, message: Message) -> None:
        run = self._going[process]
        for text in (text for text in message.warnings if text not in self._warned):
            self._warned.add(text)
            self.display.warn(f"{run.folder.name}: {text}")
        if message.last:
            del self._going[process]
            process.close(wait=True)
            self._end(run, message.error and f"{message.error.rstrip('.')}. See {self._log(run)}")
            return
        if self.search and run.first:
            self.search.judge(run.trial, run.folder, message.percent)
        process.answer(not run.trial.pruned)
        self.display.advance(run.folder, message.percent)

    def _end(self, run: _Run, error: str | None, *, earlier: bool = False) -> None:
        trial, folder = run.trial, run.folder
        if (folder / run_folder.INFO).exists():
            trial.runs.append(folder)
        if not (error or trial.pruned):
            error = self._score(trial, folder)
        if error:
            trial.errors[folder] = error
            self.display.warn(f"{folder.name} failed: {error}")
        outcome = "pruned" if trial.pruned else "failed"
        if folder in trial.scores:
            outcome = f"{self.metric} {number(trial.scores[folder])}"
        cut_short = bool(self.search) and run.first and folder not in trial.scores
        self.display.end(folder, outcome + " (earlier)" * earlier, self.seeds if cut_short else 1)
        if self.search:
            if run.first and not error and trial.runs:
                self.search.note(trial, folder)
            if cut_short or len(trial.scores) + len(trial.errors) == self.seeds:
                self.search.tell(trial)
            elif run.first:
                self._queue(trial, range(1, self.seeds))

    def _score(self, trial: Trial, folder: Path) -> str | None:
        """Note the run's score, or say why it has none."""
        logged = runs.read(folder)
        if (score := logged.final(self.metric)) is None:
            hint = did_you_mean(self.metric, {*logged.evaluation, *logged.curves})
            could_have = self.metric.startswith("eval/") or "return_mean" in logged.curves
            if could_have and not any(each.scores for each in self.trials):
                raise UsageError(
                    f"{folder.name} has finished with no metric {self.metric!r} to be ranked by. "
                    f"{hint} The sweep goes on if you start it with another --metric."
                )
            return f"it has finished, but has no metric {self.metric!r} to be ranked by. {hint}"
        trial.scores[folder] = score
        return None

    def _log(self, run: _Run) -> Path:
        return self.directory / LOGS / f"{run.folder.name}.log"
