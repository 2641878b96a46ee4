"""Choosing trials from ranges, and pruning the poor ones, with Optuna."""

import contextlib
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rl_core import UsageError, import_extra
from rl_train._processes.randomness import derive_seed
from rl_train._recipe.tree import flat
from rl_train._report import runs
from rl_train._sweep.ledger import Ledger
from rl_train._sweep.trials import Trial

_RANDOM_TRIALS = 5  # these are drawn at random, and never pruned
_FIRST_TENTH_TO_PRUNE = 3


class Search:
    """Optuna's study is kept in memory. A sweep that is started again replays its trials into it.

    Args:
        template: What all trials share.
        ranges: For each key, its ends, and maybe "log".
        choices: For each other key, the values to pick from.
        metric: What the runs are scored by.
        minimize: Whether lower is better.
    """

    def __init__(
        self,
        template: Trial,
        ranges: Mapping[str, Sequence[Any]],
        choices: Mapping[str, Sequence[Any]],
        metric: str,
        minimize: bool,
    ) -> None:
        self._optuna = optuna = import_extra("optuna", "optuna")
        self._template, self._choices, self._metric = template, choices, metric
        for key, given in ranges.items():
            _refuse_bad_range(key, given)
        ends = [{key: x[end] for key, x in ranges.items()} for end in (0, 1)]
        firsts = {key: values[0] for key, values in choices.items()}
        planned = [flat(self._trial("", firsts | end).planned().tables) for end in ends]
        self._space: dict[str, Any] = {}
        for key, (low, high, *log) in ranges.items():
            # A coefficient from 0 to 1 is a float, as its plan shows.
            whole = all(type(tables.get(key)) is int for tables in planned)
            kind = getattr(
                optuna.distributions, "IntDistribution" if whole else "FloatDistribution"
            )
            self._space[key] = kind(low, high, log=bool(log))
        for key, values in choices.items():
            self._space[key] = optuna.distributions.CategoricalDistribution(range(len(values)))
            for value in values:
                self._trial("", firsts | ends[0] | {key: value}).planned()
        self.example = planned[1]
        """One trial's recipe, by dotted key."""
        self._asked: dict[str, Any] = {}
        self._tenths: dict[str, int] = {}
        with self._quietly():
            self._study = optuna.create_study(
                direction="minimize" if minimize else "maximize",
                pruner=optuna.pruners.MedianPruner(_RANDOM_TRIALS, _FIRST_TENTH_TO_PRUNE),
            )

    def trials(self, count: int, ledger: Ledger) -> Iterator[Trial]:
        """Yield the trials. Each is chosen when it is needed, from all that is known by then."""
        self._ledger, self._noted = ledger, ledger.trials(self._template.base.name)
        for number in range(max(count, len(self._noted))):
            if known := number < len(self._noted):
                self._study.enqueue_trial(self._noted[number]["values"])
            self._study.sampler = self._optuna.samplers.TPESampler(
                n_startup_trials=_RANDOM_TRIALS,
                seed=derive_seed(self.example["seed"], f"trial {number}"),
            )
            asked = self._study.ask(self._space)
            if not known:
                self._noted.append({"values": asked.params, "pruned": False})
                ledger.save()
            settings = {
                key: self._choices[key][value] if key in self._choices else value
                for key, value in asked.params.items()
            }
            trial = self._trial(f"{self._template.name},trial={number:03d}", settings)
            trial.pruned, self._asked[trial.name] = self._noted[number]["pruned"], asked
            yield trial

    def judge(self, trial: Trial, folder: Path, percent: int) -> None:
        """At each tenth of its first run, prune a trial whose best is under the others' median."""
        if percent < 100 and self.note(trial, folder, percent // 10):
            trial.pruned = self._asked[trial.name].should_prune()
            if trial.pruned:
                self._noted[self._asked[trial.name].number]["pruned"] = True
                self._ledger.save()

    def note(self, trial: Trial, folder: Path, tenths: int = 9) -> bool:
        """Tell the study of the metric in each tenth of a run, and say if any tenth was new."""
        new = range(self._tenths.get(trial.name, 0) + 1, tenths + 1)
        if not new:
            return False
        self._tenths[trial.name], run = tenths, runs.read(folder)
        # Without evaluation during training, that of training stands in.
        curve = run.curves.get(self._metric, run.curves.get(self._metric.removeprefix("eval/")))
        if curve is None:
            return False
        for tenth in new:
            within = np.ceil(curve[:, 0] * 10 / run.frames_wanted) == tenth
            if within.any():
                self._asked[trial.name].report(runs.mean(curve[within]), tenth)
        return True

    def tell(self, trial: Trial) -> None:
        """Give the study a trial's outcome, once all its runs have ended."""
        asked, states = self._asked[trial.name], self._optuna.trial.TrialState
        with self._quietly():
            if trial.pruned or trial.errors:
                self._study.tell(asked, state=states.PRUNED if trial.pruned else states.FAIL)
            else:
                self._study.tell(asked, float(np.mean([*trial.scores.values()])))

    def _trial(self, name: str, settings: dict[str, Any]) -> Trial:
        template = self._template
        return Trial(name, template.base, template.overrides, settings)

    @contextlib.contextmanager
    def _quietly(self) -> Iterator[None]:
        logging = self._optuna.logging
        level = logging.get_verbosity()
        logging.set_verbosity(logging.WARNING)
        try:
            yield
        finally:
            logging.set_verbosity(level)


def _refuse_bad_range(key: str, given: Sequence[Any]) -> None:
    ends, scale = given[:2], list(given[2:])
    real = all(type(x) is not bool and isinstance(x, numbers.Real) for x in ends)
    if len(ends) < 2 or not real or scale not in ([], ["log"]):
        raise UsageError(f'the range of {key} must be two numbers and maybe "log", not {given!r}')
    if not (0 if scale else -math.inf) < ends[0] < ends[1] < math.inf:
        above = ", and above 0 on a log scale" * bool(scale)
        raise UsageError(f"the range of {key} must go from low to high{above}, not {given!r}")
