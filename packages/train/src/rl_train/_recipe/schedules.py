"""The table `[schedule]`: options whose values follow a run's progress."""

import inspect
import itertools
import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from annotated_types import Interval

from rl_core import Options, UsageError, did_you_mean
from rl_train._recipe.checked_table import CheckedTable
from rl_train._recipe.settings import Length

_Curve = Callable[[float], float]
"""A curve gives an option's value, from the share of the run that is over."""
_SHAPES: dict[str, Callable[[float, float, float], float]] = {
    "linear": lambda start, end, x: start + (end - start) * x,
    "cosine": lambda start, end, x: end + (start - end) * (1 + math.cos(math.pi * x)) / 2,
    "exponential": lambda start, end, x: start * (end / start) ** x,
}
_FORMS = "a table such as { end = 0.0 }, a list of [frames, value] pairs, or a function"


@dataclass(frozen=True)
class Schedule:
    """The values of one option of one table."""

    table: str
    option: str
    curve: _Curve
    check: Callable[[float], float]
    """Gives a value in the option's type, or refuses it."""

    def at(self, progress: float) -> float:
        value = self.curve(progress)
        if not isinstance(value, numbers.Real) or not math.isfinite(value):
            raise UsageError(f"the schedule of {self.key} gives {value!r}, not a finite number")
        return self.check(value)

    @property
    def key(self) -> str:
        return f"{self.table}.{self.option}"


def nested(table: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Sort the schedules by table and option, whether their dotted keys were quoted or not."""
    result: dict[str, dict[str, Any]] = {}
    for key, value in table.items():
        name, _, option = key.partition(".")
        if not option and not isinstance(value, Mapping):
            raise UsageError(f"schedule.{key} needs a table's name, as schedule.loss.{key} has")
        for each, form in ({option: value} if option else value).items():
            earlier = result.setdefault(name, {}).get(each)
            both = isinstance(earlier, dict) and isinstance(form, dict)
            result[name][each] = {**(earlier or {}), **form} if both else form
    return result


def refuse_overridden(recipe: Mapping[str, Any], changes: Mapping[str, Any]) -> None:
    """A change to an option whose schedule does not start from its value would do nothing."""
    table = recipe.get("schedule")
    forms = nested(table) if isinstance(table, Mapping) and "name" not in table else {}
    for name, option in (key.partition(".")[::2] for key in changes):
        form = forms.get(name, {}).get(option)
        from_value = isinstance(form, Mapping) and "start" not in form and "python" not in form
        if form not in (None, "none") and not from_value:
            raise UsageError(
                f"{name}.{option} would have no effect in training, since schedule.{name}.{option} "
                'gives its values; change that, or set it to "none"'
            )


def checked_schedules(
    table: Mapping[str, Mapping[str, Any]], parts: Mapping[str, CheckedTable], length: Length
) -> Iterator[Schedule]:
    for name, forms in table.items():
        for option, form in forms.items():
            if form is not None and not (isinstance(form, str) and form.lower() == "none"):
                _refuse_unreachable(name, option, parts)
                yield _schedule(name, option, form, parts[name], length)


def _refuse_unreachable(table: str, option: str, parts: Mapping[str, CheckedTable]) -> None:
    key, tables = f"schedule.{table}.{option}", parts.keys() - {"optimizer", "eval_env"}
    if table not in tables:
        hint = did_you_mean(table, tables)
        if table == "optimizer":
            hint = "The learning rate has optimizer.schedule, or schedule.learner.learning_rate."
        raise UsageError(f"{key}: no table [{table}] of this recipe can be scheduled. {hint}")
    optimizer = parts["optimizer"].options_in_effect() if "optimizer" in parts else {}
    if key == "schedule.learner.learning_rate" and (
        optimizer.get("schedule", "constant") != "constant" or optimizer.get("warmup_ratio")
    ):
        raise UsageError(
            f"{key} would be multiplied by the optimiser's own; set "
            'optimizer.schedule = "constant" and optimizer.warmup_ratio = 0'
        )


def _schedule(table: str, option: str, form: Any, part: CheckedTable, length: Length) -> Schedule:
    key, declared = f"schedule.{table}.{option}", part.options.get(option)
    first = part.options_in_effect().get(option)
    if part.built and table != "env":
        first = getattr(part.target, option, None)
    if table != "env":  # an env's attribute need not be one of its options
        if declared is None and not part.built and option not in part.values:
            hint = did_you_mean(option, part.options.keys() - {*part.needs})
            raise UsageError(f"{key}: the {table} {part.label!r} has no such option. {hint}")
        # A size or a count is built into its part, where a later change would not reach it.
        fractional = type(first) is float or float in part.choices(option)
        if not (fractional and isinstance(first, int | float)):
            raise UsageError(
                f"{key}: only a coefficient that is one number can be scheduled, and "
                f"{table}.{option} is {first!r}"
            )
    curve, knots, given = _curve(key, form, first, length)
    whole = table == "env" and bool(given) and all(type(x) is int for x in [*given, first or 0])

    def check(value: float) -> float:
        value = round(value) if whole else value if type(value) is int else float(value)
        return declared.check(value, key) if declared else value

    schedule = Schedule(table, option, curve, check)
    last = 1 - (1e-9 if length.unit == "passes" else 1 / length.total)
    for progress in knots:  # no batch starts at the end, so the value there is never used
        schedule.at(min(progress, last))
    return schedule


def _curve(
    key: str, form: Any, first: object, length: Length
) -> tuple[_Curve, list[float], list[Any]]:
    """Return the curve, the shares of the run where it is most extreme, and its given values."""
    if callable(form):
        try:
            inspect.signature(form).bind(0.0)
        except TypeError:
            raise UsageError(f"{key} must take one argument, the progress from 0 to 1") from None
        return form, [], []
    if isinstance(form, Mapping):
        ramp = _Ramp(**Options(_Ramp).check(form, owner="a schedule", prefix=f"{key}."))
        start = first if ramp.start is None else ramp.start
        if not isinstance(start, int | float):
            raise UsageError(f"{key} needs a start, since the recipe gives that option no number")
        end = start if ramp.end is None else ramp.end
        return ramp.curve(key, start, end), [0, ramp.warmup_ratio, 1], [start, end]
    if not isinstance(form, list | tuple) or not form:
        raise UsageError(f"{key} = {form!r}: should be {_FORMS}")
    total, unit = length
    points = Options(_points)["points"].check(form, key)
    places, values = [x / total for x, _ in points], [value for _, value in points]
    if unit != "passes" and (any(x % 1 for x, _ in points) or points[-1][0] == 1):
        raise UsageError(f"{key}: a pair starts with a number of {unit}, not with a share of them")
    if any(later < earlier for earlier, later in itertools.pairwise(places)):
        raise UsageError(f"{key}: the {unit} of its pairs must rise")
    return lambda progress: np.interp(progress, places, values), places, values


def _points(points: Sequence[tuple[Annotated[float, Interval(ge=0)], int | float]]) -> None:
    """Straight lines join them, so two at the same frames make a step."""


@dataclass(frozen=True, kw_only=True)
class _Ramp:
    """A value rises from 0 to `start` in the warm-up, and reaches `end` at `end_fraction`."""

    start: int | float | None = None
    end: int | float | None = None
    end_fraction: Annotated[float, Interval(gt=0, le=1)] = 1.0
    shape: Literal["linear", "cosine", "exponential"] = "linear"
    warmup_ratio: Annotated[float, Interval(ge=0, lt=1)] = 0.0

    def curve(self, key: str, start: float, end: float) -> _Curve:
        warmup, span = self.warmup_ratio, self.end_fraction - self.warmup_ratio
        if self.end is None and not warmup:
            raise UsageError(f"{key} needs an end, or a warmup_ratio")
        if span <= 0:
            raise UsageError(f"{key}: end_fraction must come after warmup_ratio")
        if self.shape == "exponential" and start * end <= 0:
            raise UsageError(f"{key}: an exponential cannot go from {start} to {end}")

        def value(progress: float) -> float:
            if progress < warmup:
                return start * progress / warmup
            if progress >= self.end_fraction:
                return end
            return _SHAPES[self.shape](start, end, (progress - warmup) / span)

        return value
