"""Sorting runs into tasks, and each task's into the seeds of one setting."""

import collections
import json
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from rl_core import UsageError, did_you_mean
from rl_train._report.runs import Curve, Logged

# Settings that do not change what is learnt, or how it is scored.
_INCIDENTAL = {"seed", "threads", "checkpoint_seconds", "checkpoint_frames", "keep_checkpoints"}
_INCIDENTAL |= {"eval_frames", "eval_episodes", "logger"}
_TASK_KEYS = [
    f"env.{key}{form}"
    for key in ("id", "scenario", "prompts", "name")
    for form in ("", ".name", ".python", ".python_object")
]
_MOST_KEYS = 3
_Item = TypeVar("_Item")
_Key = TypeVar("_Key", bound=Hashable)


@dataclass
class Variant:
    """The runs that differ only in seed."""

    recipe: dict[str, Any]
    runs: list[Logged]
    label: str = ""
    untuned_label: str = ""
    """The label without the settings that are numbers, which may have been tuned for its task."""
    _parts: list[str] = field(default_factory=list)

    def by_seed(self) -> list[list[Logged]]:
        return list(grouped(self.runs, lambda run: str(run.recipe.get("seed"))).values())

    def curves(self, metric: str) -> list[Curve]:
        """Return the metric's curve for each seed that has it."""
        having = ([x.curves[metric] for x in y if metric in x.curves] for y in self.by_seed())
        return [max(same_seed, key=len) for same_seed in having if same_seed]

    def finals(self, metric: str) -> list[float]:
        """Return the metric's final value for each seed. Runs that share a seed count as one."""
        each = ([x for run in y if (x := run.final(metric)) is not None] for y in self.by_seed())
        return [float(np.mean(values)) for values in each if values]


@dataclass
class Task:
    """The variants whose returns can be compared, with the best first."""

    name: str
    variants: list[Variant]
    score: str
    """The metric that ranks them."""

    @property
    def runs(self) -> list[Logged]:
        return [run for variant in self.variants for run in variant.runs]


def grouped(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def task_name(recipe: Mapping[str, Any], keys: Sequence[str] = ()) -> str:
    """The env's id, scenario or prompts, with the values of any other `keys`."""
    name = next((recipe[x] for x in _TASK_KEYS if isinstance(recipe.get(x), str)), "Runs")
    return ", ".join([name, *(assignment(key, recipe[key]) for key in keys if key in recipe)])


def assignment(key: str, value: object) -> str:
    return f"{key} = {value_text(value)}"


def value_text(value: object) -> str:
    text = f"{value:.4g}" if isinstance(value, float) else str(value)
    text = text.lower() if isinstance(value, bool) else text
    return text if len(text) <= 60 else f"{text[:28]}...{text[-28:]}"


def differences(variants: Sequence[Variant]) -> list[str]:
    keys = dict.fromkeys(key for variant in variants for key in variant.recipe)
    return [key for key in keys if len({str(x.recipe.get(key)) for x in variants}) > 1]


def tasks(runs: Sequence[Logged], keys: Sequence[str] = ()) -> list[Task]:
    known = {key for run in runs for key in run.recipe}
    for key in (key for key in keys if key not in known):
        raise UsageError(f"no run's recipe has the key {key!r}. {did_you_mean(key, known)}")
    one_algorithm = len({_algorithm(run.recipe) for run in runs}) == 1
    found = []
    for name, of_task in grouped(runs, lambda run: task_name(run.recipe, keys)).items():
        alike = grouped(of_task, _setting)
        variants = [Variant(json.loads(recipe), seeds) for recipe, seeds in alike.items()]
        _label(variants, one_algorithm)
        started = [run for run in of_task if run.frames]
        # A pruned or unfinished run may lack an evaluation, and then ranks below the others.
        ended = [run for run in started if run.done >= run.length.total] or started
        evaluated = ended and all("eval/return_mean" in run.evaluation for run in ended)
        score = "eval/return_mean" if evaluated else "return_mean"
        if evaluated and all(map(_is_zero_sum, ended)):
            score = "eval/win_rate"
        variants.sort(key=lambda x: -np.mean(x.finals(score) or -np.inf))
        found.append(Task(name, variants, score))
    return found


def _is_zero_sum(run: Logged) -> bool:
    """Whether its returns in training say nothing, and it has wins to go by."""
    returns = run.curves.get("return_mean")
    return (
        "eval/win_rate" in run.evaluation
        and returns is not None
        and not returns[:, 1].round(6).any()
    )


def _setting(run: Logged) -> str:
    learnt = {key: x for key, x in run.recipe.items() if key.partition(".")[0] not in _INCIDENTAL}
    return json.dumps(learnt, sort_keys=True, default=str)


def _algorithm(recipe: Mapping[str, Any]) -> str:
    return str(recipe.get("algorithm") or recipe.get("loss.name", "runs"))


def _label(variants: list[Variant], one_algorithm: bool) -> None:
    """Label each variant by its algorithm or loss, and by the settings that tell it apart."""
    for name, alike in grouped(variants, lambda x: _algorithm(x.recipe)).items():
        _tell_apart(alike)
        for variant in alike:
            shown = [] if one_algorithm and variant._parts else [name]
            variant.label = ", ".join([*shown, *variant._parts])
            kept = [
                x for x in variant._parts if not _is_number(variant.recipe.get(x.split(" = ")[0]))
            ]
            variant.untuned_label = ", ".join([*shown, *kept]) or name
    for alike in grouped(variants, lambda x: x.label).values():  # their values were rounded or cut
        for number, variant in enumerate(alike if alike[1:] else [], 1):
            variant.label += f" ({number})"


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _tell_apart(variants: list[Variant]) -> None:
    """Another component brings other options and files, so its name alone stands for those."""
    keys = differences(variants)
    settings = [key for key in keys if not key.startswith("digest of ")]
    keys = [key for key in keys if key.endswith(".name")][:1] or (settings or keys)[:_MOST_KEYS]
    for variant in variants:
        variant._parts += [assignment(key, variant.recipe.get(key, "unset")) for key in keys]
    if keys:
        for alike in grouped(variants, lambda x: str([x.recipe.get(key) for key in keys])).values():
            _tell_apart(alike)
