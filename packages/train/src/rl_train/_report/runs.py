"""Runs as a report sees them: curves, gathered into the seeds of one recipe."""

import collections
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rl_train._runs import run_folder
from rl_train._runs.metrics import SAMPLES, read_metrics

# Settings that do not change what is learnt.
_INCIDENTAL = ("seed", "threads", "checkpoint_", "keep_checkpoints", "eval_", "logger.")


@dataclass
class Logged:
    """One run. Each curve is an array of `(frames, value)` rows."""

    path: Path
    recipe: dict[str, Any]
    curves: dict[str, Any]

    def named(self, metric: str) -> list[str]:
        """The metric's own curve, or its curve for each team."""
        if metric in self.curves:
            return [metric]
        return [
            x for x in self.curves if x.partition("/")[2] == metric and not x.startswith("eval/")
        ]

    def lately(self, name: str) -> float | None:
        """The mean of the last tenth of a curve."""
        values = self.curves.get(name)
        return None if values is None else float(values[-max(len(values) // 10, 1) :, 1].mean())


@dataclass
class Variant:
    """The runs of one recipe."""

    label: str
    recipe: dict[str, Any]
    runs: list[Logged]


def load(paths: Iterable[run_folder.RunPath]) -> list[Variant]:
    """Read run folders, or folders of them."""
    folders: dict[Path, Path] = {}
    for path in (Path(path).expanduser() for path in paths):
        inside = (
            [] if (path / run_folder.INFO).exists() else sorted(path.glob(f"*/{run_folder.INFO}"))
        )
        folders |= {x.resolve(): x for x in [file.parent for file in inside] or [path]}
    alike = collections.defaultdict(list)
    for folder in folders.values():
        run = Logged(folder, _flat(run_folder.read(folder).recipe), _curves(folder))
        learnt = {key: x for key, x in run.recipe.items() if not key.startswith(_INCIDENTAL)}
        alike[json.dumps(learnt, sort_keys=True, default=str)].append(run)
    variants = [Variant("", json.loads(recipe), runs) for recipe, runs in alike.items()]
    keys = differences(variants)
    for number, variant in enumerate(variants, 1):
        names = [run.path.resolve().name for run in variant.runs]
        stem = os.path.commonprefix(names) if len(names) > 1 else names[0]  # noqa: RUF071
        stem = stem.rstrip("0123456789-_ ") if len(names) > 1 else stem
        variant.label = stem or f"recipe {number}"
        if 0 < len(keys) <= 2:
            variant.label = ", ".join(f"{key} = {variant.recipe.get(key, 'unset')}" for key in keys)
    labels = [variant.label for variant in variants]
    for number, variant in enumerate(variants, 1):
        variant.label += f" ({number})" * (labels.count(variant.label) > 1)
    return variants


def samples(run: Logged) -> list[dict[str, Any]]:
    """Those of a few batches, spread from the first to the last."""
    batches = sorted({row["frames"] for row in read_metrics(run.path, SAMPLES)})
    chosen = {batches[(len(batches) - 1) * part // 3] for part in range(4) if batches}
    return [row for row in read_metrics(run.path, SAMPLES) if row["frames"] in chosen]


def differences(variants: list[Variant]) -> list[str]:
    keys = dict.fromkeys(key for variant in variants for key in variant.recipe)
    return [key for key in keys if len({str(x.recipe.get(key)) for x in variants}) > 1]


def _flat(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= (
            _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat


def _curves(folder: Path) -> dict[str, Any]:
    points = collections.defaultdict(list)
    for row in read_metrics(folder):
        for key, value in row.items():
            if isinstance(value, int | float) and np.isfinite(value):
                points[key].append((row["frames"], value))
    return {key: np.array(rows, float) for key, rows in points.items()}
