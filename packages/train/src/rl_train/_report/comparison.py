"""Comparing algorithms over seeds and tasks, as Agarwal et al. 2021 advise (arXiv:2108.13264)."""

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rl_train._report.groups import Task, Variant
from rl_train._report.runs import Curve, thinned
from rl_train._report.statistics import (
    Array,
    Estimate,
    estimate,
    mean_of_tasks,
    probability_of_improvement,
)

MOST_DRAWN = 7
RETURNS = {"eval/return_mean": "evaluation", "return_mean": "training"}  # the preferred one first
_CURVE_POINTS, _THRESHOLDS = 20, np.linspace(0, 1, 41)[:-1]


class Lines(NamedTuple):
    """A chart's data: for each algorithm, an estimate at each of `x`."""

    title: str
    x_label: str
    y_label: str
    x: Array
    by_label: dict[str, Estimate]


class Comparison:
    """An algorithm is a label, so its other settings may differ from task to task.

    If more algorithms are then on every task, labels lose their numbers, and each stands for the
    best of its variants on each task.

    Attributes:
        tasks: Those with two algorithms or more.
        tuned: Whether the labels have lost their numbers.
        left_out: The algorithms that some of those lack.
        scores: For each other algorithm and each task, the seeds' final returns. Over several
            tasks, each task's are scaled from 0 for its worst run to 1 for its best.
    """

    def __init__(self, tasks: Sequence[Task]) -> None:
        scored, untuned = (_by_label(tasks, name) for name in ("label", "untuned_label"))
        self.tuned = len(untuned) > 1 and len(_on_all(untuned)) > len(_on_all(scored))
        scored = untuned if self.tuned else scored
        self.tasks = [task for task, _ in scored]
        self._variants = [variants for _, variants in scored]
        self.several = len(self.tasks) > 1
        every = dict.fromkeys(label for variants in self._variants for label in variants)
        labels = _on_all(scored)
        self.left_out = [label for label in every if label not in labels]
        self.scores: dict[str, list[Array]] = {label: [] for label in labels}
        for task, variants in scored if labels else ():
            finals = [np.array(variants[label].finals(task.score)) for label in labels]
            for label, each in zip(
                labels, _scaled(finals) if self.several else finals, strict=True
            ):
                self.scores[label].append(each)
        self.seeds = [len(x) for by_task in self.scores.values() for x in by_task]

    def __bool__(self) -> bool:
        """Whether there is anything to compare."""
        return len(self.scores) > 1 and (self.several or max(self.seeds) > 1)

    @cached_property
    def ranking(self) -> dict[str, Estimate]:
        """Each algorithm's interquartile mean, with the best first."""
        found = {label: estimate(by_task) for label, by_task in self.scores.items()}
        return dict(sorted(found.items(), key=lambda item: -item[1].value))

    @cached_property
    def improvements(self) -> dict[tuple[str, str], Estimate]:
        """The chance that a run of the first beats one of the second, on a random task."""
        return {
            (x, y): estimate([*self.scores[x], *self.scores[y]], probability_of_improvement)
            for x, y in itertools.combinations(self._best, 2)
        }

    @cached_property
    def charts(self) -> dict[str, Lines]:
        """The charts over all tasks, by file name. A single task has its own curves already."""
        if not self.several:
            return {}
        found = {"learning-curves": self._learning_curves(), "profiles": self._profiles()}
        return {name: lines for name, lines in found.items() if lines}

    @property
    def _best(self) -> list[str]:
        return list(self.ranking)[:MOST_DRAWN]

    def _profiles(self) -> Lines:
        above = {
            label: estimate([x > _THRESHOLDS[:, None] for x in self.scores[label]], mean_of_tasks)
            for label in self._best
        }
        axes = "scaled final return", "share of runs above it"
        return Lines("Performance profiles", *axes, _THRESHOLDS, above)

    def _learning_curves(self) -> Lines | None:
        """Frames are a share of the task's longest run. A shorter run keeps its last return."""
        compared = [[variants[label] for label in self._best] for variants in self._variants]
        runs = [run for variants in compared for x in variants for run in x.runs if run.frames]
        metric = next((x for x in RETURNS if all(x in run.curves for run in runs)), None)
        if metric is None:
            return None
        curves = [_by_share([_curves(x, metric) for x in variants]) for variants in compared]
        start = max(curve[0, 0] for task in curves for seeds in task for curve in seeds)
        shares = np.linspace(start, 1, _CURVE_POINTS)
        by_task = [
            _scaled([np.array([np.interp(shares, *x.T) for x in seeds]).T for seeds in task])
            for task in curves
        ]
        found = {label: estimate([x[i] for x in by_task]) for i, label in enumerate(self._best)}
        axes = "share of the task's frames", f"scaled return in {RETURNS[metric]}"
        return Lines("Learning curves over all tasks", *axes, shares, found)


def _by_label(tasks: Sequence[Task], attribute: str) -> list[tuple[Task, dict[str, Variant]]]:
    """The tasks that have several labels, with each label's best variant."""
    scored = []
    for task in tasks:
        variants: dict[str, Variant] = {}
        for variant in (x for x in task.variants if x.finals(task.score)):
            variants.setdefault(getattr(variant, attribute), variant)
        scored += [(task, variants)] * (len(variants) > 1)
    return scored


def _on_all(scored: Sequence[tuple[Task, dict[str, Variant]]]) -> list[str]:
    first = scored[0][1] if scored else ()
    return [label for label in first if all(label in variants for _, variants in scored)]


def _curves(variant: Variant, metric: str) -> list[Curve]:
    return [thinned(curve, 2 * _CURVE_POINTS) for curve in variant.curves(metric)]


def _by_share(curves: list[list[Curve]]) -> list[list[Array]]:
    longest = max(curve[-1, 0] for seeds in curves for curve in seeds)
    return [[curve[:, :2] / [longest, 1] for curve in seeds] for seeds in curves]


def _scaled(arrays: list[Array]) -> list[Array]:
    """Scale the arrays together, from 0 for their least value to 1 for their greatest."""
    pooled = np.concatenate(arrays, axis=None)
    low, span = pooled.min(), np.ptp(pooled)
    return [(x - low) / span if span else np.full_like(x, 0.5) for x in arrays]
