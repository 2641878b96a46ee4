"""A run as a report sees it: its settings, and a curve for each metric."""

import collections
import json
import math
import re
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rl_train._recipe import secrets
from rl_train._recipe.settings import UNITS, Length
from rl_train._recipe.tree import flat
from rl_train._runs import checkpoints, provenance, run_folder
from rl_train._runs.metrics import SAMPLES, read_metrics

Curve = NDArray[np.float64]
"""Rows of `(frames, value, weight)`. A mean over episodes weighs as many as it is over."""
EVALUATION = "evaluation.json"
_MOST_POINTS, _DEEPEST = 1000, 4
_OVER_EPISODES = re.compile(r"(?!eval/)([^/]+/)?((team_)?return_mean|length_mean|info(_sum)?/.+)")


@dataclass
class Logged:
    """One run, as its files describe it."""

    path: Path
    recipe: dict[str, Any]
    """Its settings by dotted key, with its hooks and the digests of its files."""
    frames: int
    curves: dict[str, Curve]
    """A long one holds the means of neighbouring rows."""
    evaluation: dict[str, float]
    """The last, as metrics: a sweep's final one, or else the last during training."""
    length: Length
    """How long the recipe says that it is."""
    done: float
    """How much of that length it has."""

    @property
    def frames_wanted(self) -> float:
        """Its length in frames; an estimate, if the recipe has that in another unit."""
        return self.length.total * self.frames / self.done if self.done else math.inf

    def named(self, metric: str) -> list[str]:
        """The metric's own curve, or its curve for each team."""
        if metric in self.curves:
            return [metric]
        return [
            x for x in self.curves if x.partition("/")[2] == metric and not x.startswith("eval/")
        ]

    def final(self, name: str) -> float | None:
        """The last evaluation's value; for any other metric, its mean over the last tenth."""
        if name.startswith("eval/") or name not in self.curves:
            return self.evaluation.get(name)
        curve = self.curves[name]
        return mean(curve[curve[:, 0] >= min(0.9 * self.frames + 0.5, curve[-1, 0])])


def find(paths: Iterable[run_folder.RunPath]) -> list[Path]:
    """Each run in these folders, once. A path that leads to none stays, for `read` to name."""
    folders: dict[Path, Path] = {}
    for path in (Path(path).expanduser() for path in paths):
        folders |= {x.resolve(): x for x in [*_runs_in(path, _DEEPEST)] or [path]}
    return list(folders.values())


def _runs_in(folder: Path, depth: int) -> Iterator[Path]:
    if (folder / run_folder.INFO).exists():
        yield folder
    elif depth:
        for inner in sorted(folder.glob("[!.]*/")):
            yield from _runs_in(inner, depth - 1)


def read(folder: Path) -> Logged:
    stored = run_folder.read(folder)
    recipe = flat({key: secrets.hidden(key, value) for key, value in stored.recipe.items()})
    # The running script is often edited between seeds, if only to change the seed.
    digests = (provenance.digests(stored.info) | stored.info.get("objects", {})).items()
    recipe |= {f"digest of {k}": x[:8] for k, x in digests if k != stored.info["script"]}
    if hooks := stored.info["hooks"]:
        recipe["hooks"] = " + ".join(hooks)
    length = next((Length(recipe[unit], unit) for unit in UNITS if unit in recipe), Length(0))
    frames, done, curves, evaluation = 0, 0.0, {}, {}
    for name, curve in _curves(folder):
        frames, curves[name] = max(frames, int(curve[-1, 0])), thinned(curve, _MOST_POINTS)
        if name.startswith("eval/"):
            evaluation[name] = float(curve[-1, 1])
        elif name == length.metric:
            done = float(curve[-1, 1])
    tasks = [x for checkpoint in checkpoints.listed(folder) if (x := checkpoint.task)]
    if len(set(tasks)) > 1 and checkpoints.best_evaluation(folder, tasks[0]) is None:
        evaluation = {}  # the env has changed since then
    evaluation |= final_evaluation(folder, frames)
    return Logged(folder, recipe, frames, curves, evaluation, length, done)


def mean(curve: Curve) -> float:
    return float(np.average(curve[:, 1], weights=curve[:, 2]))


def thinned(curve: Curve, points: int) -> Curve:
    if len(curve) <= points:
        return curve
    starts = np.arange(points) * len(curve) // points
    frames, totals, weights = (
        np.add.reduceat(x, starts) for x in (curve[:, 0], curve[:, 1] * curve[:, 2], curve[:, 2])
    )
    return np.column_stack([frames / np.diff(starts, append=len(curve)), totals / weights, weights])


def samples(run: Logged) -> list[dict[str, Any]]:
    """Return the sample episodes of a few batches, spread from the run's first to its last."""
    batches = sorted({row["frames"] for row in read_metrics(run.path, SAMPLES)})
    chosen = {batches[(len(batches) - 1) * part // 3] for part in range(4) if batches}
    return [row for row in read_metrics(run.path, SAMPLES) if row["frames"] in chosen]


def write_evaluation(folder: Path, frames: int, scores: dict[str, float]) -> None:
    finite = {key: value for key, value in scores.items() if math.isfinite(value)}
    text = json.dumps({"frames": frames, "scores": finite}, default=float, indent=2)
    run_folder.write_whole(folder / EVALUATION, text + "\n")


def final_evaluation(folder: Path, frames: int) -> dict[str, float]:
    """Return a sweep's final scores for a run, or nothing if it has been trained further since."""
    file = folder / EVALUATION
    if not file.exists():
        return {}
    with run_folder.parsing(file, dispensable=True) as saved:
        scores = {f"eval/{key}": float(value) for key, value in saved["scores"].items()}
        return scores if saved["frames"] == frames else {}


def _curves(folder: Path) -> Iterator[tuple[str, Curve]]:
    """Rows that have the same keys go into one packed table, since there may be millions."""
    tables: dict[tuple[str, ...], array[float]] = collections.defaultdict(lambda: array("d"))
    for row in read_metrics(folder):
        values = list(row.values())
        try:
            tables[tuple(row)].fromlist(values)
        except TypeError:
            numbers = [x if isinstance(x, int | float) else math.nan for x in values]
            tables[tuple(row)].fromlist(numbers)
    columns = collections.defaultdict(list)
    for keys, packed in tables.items():
        table = np.frombuffer(packed).reshape(-1, len(keys))
        own, ones = dict(zip(keys, table.T, strict=True)), np.ones(len(table))
        episodes = np.fmax(own.get("episodes", ones), 1)
        for key, column in own.items():
            weights = episodes if _OVER_EPISODES.fullmatch(key) else ones
            columns[key].append((own["frames"], column, weights))
    for key, parts in columns.items():
        curve = np.concatenate([np.column_stack(part) for part in parts])
        curve = curve[np.isfinite(curve).all(1)]
        if len(curve):
            yield key, curve[np.argsort(curve[:, 0], kind="stable")]
