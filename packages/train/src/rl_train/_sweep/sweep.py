"""Training a recipe over settings and seeds, and ranking the settings."""

import contextlib
import math
import multiprocessing
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from annotated_types import Interval

from rl_core import UsageError, checked
from rl_train._recipe import objects, secrets
from rl_train._recipe.reading import Read, read
from rl_train._recipe.tree import flat
from rl_train._report import groups
from rl_train._report.page import refuse_unwritable, report
from rl_train._runs import run_folder
from rl_train._runs.run_folder import RunPath
from rl_train._runs.trust import grant
from rl_train._sweep.cluster import Cluster
from rl_train._sweep.display import Display
from rl_train._sweep.job import PROCESS_NAME
from rl_train._sweep.ledger import DIGEST, Ledger
from rl_train._sweep.mixed import warn_of_mixed_runs
from rl_train._sweep.process import RunProcess
from rl_train._sweep.runner import LOGS, Runner, Start
from rl_train._sweep.search import Search
from rl_train._sweep.trials import Trial, grid_trials, spelt
from rl_train._training.guards import deferred_signals, raise_for

REPORT = "report.html"
MAX_RUNS = 10_000
_Count = Annotated[int, Interval(ge=1, le=MAX_RUNS)]


@checked
def sweep(
    recipe: Any,
    out: RunPath,
    *,
    grid: Mapping[str, Any] | None = None,
    ranges: Mapping[str, Sequence[Any]] | None = None,
    trials: _Count | None = None,
    seeds: _Count = 1,
    overrides: Mapping[str, Any] | None = None,
    metric: str = "eval/return_mean",
    minimize: bool = False,
    episodes: Annotated[int, Interval(ge=1, le=10**6)] | None = None,
    jobs: Annotated[int, Interval(ge=1, le=1024)] | None = None,
    slurm: Mapping[str, Any] | None = None,
    hooks: Sequence[object] = (),
    quiet: bool = False,
    trust: bool = False,
) -> list[dict[str, Any]]:
    """Train and evaluate each setting with each seed, write a report, and rank the settings.

    Called again with the same `out`, it goes on where it was. A failed run does not stop it. Each
    run has a process of its own, so a script must call this under `if __name__ == "__main__":`.

    Returns a dict for each setting, with each task's best first. It has the `recipe`'s name, the
    `task`, the `settings`, each finished seed's `scores`, their mean as `score` (or None), the
    folders of its `runs`, whether it was `pruned`, and the `errors` of its failed runs by folder.

    Args:
        recipe: What `train` takes, or a list of those.
        out: The folder for the runs and `report.html`.
        grid: The values to try for each key, as in `{"learner.learning_rate": [1e-3, 3e-4]}`.
        ranges: `(low, high)` or `(low, high, "log")` for each key that Optuna is to search. It then
            also picks from `grid`, and prunes poor trials.
        trials: How many settings such a search tries.
        seeds: How many runs each setting gets, from the recipe's seed up.
        overrides: Values that replace the recipe's in every run.
        metric: What to rank by. `eval/...` is from the evaluation at each run's end, and any other
            is the mean over the last tenth of training.
        minimize: Rank the lowest first.
        episodes: Of that evaluation; by default, as for `evaluate`.
        jobs: How many runs go at once; by default, as many as the cores allow, or one on a GPU.
        slurm: Submit each run as a job with these options of `sbatch`, such as
            `{"partition": "gpu"}`. By default, 100 are then queued at once, or 5 in a search.
        hooks: As for `train`. Each run gets copies.
        quiet: Show no progress.
        trust: Let the runs in `out` that you did not train run their code, from now on.
    """
    _refuse_this_process()
    directory, overrides = Path(out).expanduser(), overrides or {}
    bases = [read(x, {}) for x in (recipe if type(recipe) in (list, tuple) else [recipe])]
    bases = [*map(Ledger(directory).as_begun, bases)]
    grid, ranges = {key: _values(key, x) for key, x in (grid or {}).items()}, ranges or {}
    _refuse_clashes(bases, grid, ranges, trials, overrides)
    count = trials or len(bases) * math.prod(map(len, grid.values()))
    if count * seeds > MAX_RUNS:
        raise UsageError(f"that is {count * seeds:,} runs, and a sweep may have {MAX_RUNS:,}")
    search, listed = None, grid_trials(bases, overrides, {} if ranges else grid)
    if ranges:
        search = Search(listed[0], ranges, grid, metric, minimize)
    tables = [search.example] if search else [_planned(trial) for trial in listed]
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    start: Start = RunProcess
    if slurm is None:
        jobs = min(jobs or min(_jobs_that_fit(x, cores) for x in tables), count * seeds)
        threads = min(max(cores // jobs, 1), torch.get_num_threads())
    else:
        jobs, threads = jobs or (5 if search else 100), slurm.get("cpus_per_task", 1)
        start = Cluster(directory.absolute() / LOGS / "slurm", slurm).start

    with contextlib.ExitStack() as stack:
        _claim(directory, stack)
        for info in directory.glob(f"*/{run_folder.INFO}") if trust else ():
            grant(info.parent)
        ledger = Ledger(directory)
        for base in bases:
            ledger.fix(base.name, _shared(base, overrides, hooks, ranges, grid))
        ledger.save()
        count = max(count, len(ledger.trials(bases[0].name))) if search else count
        display = Display(count * seeds, quiet=quiet)
        runner = Runner(
            directory, seeds, metric, episodes, hooks, jobs, threads, search, display, start
        )
        with deferred_signals() as signals, display.bars:
            runner.run(search.trials(count, ledger) if search else iter(listed), signals)
        if signals:
            print("The runs are saved. Start the same sweep again to go on.", file=sys.stderr)
            raise_for(signals[0])
        if folders := [folder for trial in runner.trials for folder in _by_seed(trial.runs)]:
            report(folders, directory / REPORT)
    warn_of_mixed_runs(runner.trials)
    return _ranked(runner.trials, minimize)


def _refuse_this_process() -> None:
    if multiprocessing.current_process().name == PROCESS_NAME:
        raise UsageError(
            "each of a sweep's processes imports the script that started it, so the script must "
            'call sweep under `if __name__ == "__main__":`'
        )
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UsageError("a sweep starts its own processes, and cannot run under torchrun")


def _values(key: str, given: Any) -> list[Any]:
    given = given.tolist() if isinstance(given, np.ndarray) else given
    if isinstance(given, str) or not isinstance(given, Sequence) or not given:
        raise UsageError(f"the grid needs a list of values for {key}, not {given!r}")
    if len(given) > MAX_RUNS:
        raise UsageError(f"{key} has {len(given):,} values, and a sweep may have {MAX_RUNS:,} runs")
    return list(given)


def _refuse_clashes(
    bases: Sequence[Read],
    grid: Mapping[str, Any],
    ranges: Mapping[str, Any],
    trials: int | None,
    overrides: Mapping[str, Any],
) -> None:
    keys = [*grid, *ranges, *overrides]
    for key in (key for key in keys if keys.count(key) > 1):
        raise UsageError(f"{key} is given more than once, among --grid, --range and --set")
    for key in (key for key in grid if secrets.hidden(key, grid[key]) != grid[key]):
        raise UsageError(f"{key} is a secret, and a grid's values become the names of folders")
    if "seed" in grid or "seed" in ranges:
        raise UsageError("give the number of seeds as --seeds, and the first as --set seed=N")
    if bool(ranges) != bool(trials):
        raise UsageError("a search needs both --range, and --trials for how many settings to try")
    if not bases or (ranges and bases[1:]):
        raise UsageError("a search takes one recipe" if ranges else "a sweep needs a recipe")


def _planned(trial: Trial) -> dict[str, Any]:
    try:
        return flat(trial.planned().tables)
    except UsageError as error:
        raise UsageError(f"{trial.name}: {error}") from error


def _jobs_that_fit(recipe: Mapping[str, Any], cores: int) -> int:
    needs = (recipe.get(key, 1) for key in ("threads", "env.num_workers", "collector.num_workers"))
    return max(cores // max(*needs, 1), 1) if recipe["device"] == "cpu" else 1


def _claim(directory: Path, stack: contextlib.ExitStack) -> None:
    if (directory / run_folder.INFO).exists():
        raise UsageError(f"{directory} holds a run; choose another --out")
    with run_folder.reporting_os_errors(f"cannot start a sweep at {directory}"):
        directory.mkdir(parents=True, exist_ok=True)
    refuse_unwritable(directory / REPORT)
    stack.enter_context(run_folder.locked(directory))


def _shared(
    base: Read,
    overrides: Mapping[str, Any],
    hooks: Sequence[object],
    ranges: Mapping[str, Any],
    grid: Mapping[str, Sequence[Any]],
) -> dict[str, Any]:
    """What the names of a recipe's runs leave unsaid."""
    _, tables, origin = read(base, overrides)
    shared, given = objects.record({k: x for k, x in tables.items() if k != "seed"}, origin)
    digests = objects.digests(shared, given)
    for key, values in grid.items():
        named = {f"{key}={spelt(x, base)}": x for x in values}
        digests |= objects.digests(*objects.record(named, origin))
    shared |= {DIGEST + key: x[:8] for key, x in digests.items()}
    shared["hooks"] = [type(hook).__name__ for hook in hooks]
    if ranges:
        shared["--range"] = dict(ranges)
        shared["--grid"] = {key: [spelt(x, base) for x in values] for key, values in grid.items()}
    return shared


def _ranked(trials: Sequence[Trial], minimize: bool) -> list[dict[str, Any]]:
    """A setting with a failed run comes after the whole ones, since its worst may be missing."""
    results: list[dict[str, Any]] = [
        {
            "recipe": trial.base.name,
            "task": trial.task(),
            "settings": trial.settings,
            "score": float(np.mean([*trial.scores.values()])) if trial.scores else None,
            "scores": [trial.scores[x] for x in _by_seed(trial.runs) if x in trial.scores],
            "runs": _by_seed(trial.runs),
            "pruned": trial.pruned,
            "errors": trial.errors,
        }
        for trial in trials
    ]

    def rank(result: Mapping[str, Any]) -> tuple[bool, bool, float]:
        score = result["score"]
        return score is None, bool(result["errors"]), (score or 0) * (1 if minimize else -1)

    by_task = groups.grouped(results, lambda result: result["task"])
    return [result for of_task in by_task.values() for result in sorted(of_task, key=rank)]


def _by_seed(folders: Sequence[Path]) -> list[Path]:
    return sorted(folders, key=lambda folder: (len(folder.name), folder.name))
