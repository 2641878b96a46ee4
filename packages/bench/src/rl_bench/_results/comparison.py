"""Comparing timings. A row is marked only if its whole interval clears the threshold."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from rl_bench._results.intervals import scatter, student
from rl_bench._results.result_files import Measured, Timing
from rl_bench._results.tables import Table, duration, figure

_MOST_NOISE = 0.2  # or many real changes would hide each other


class Change(NamedTuple):
    """`gain` is the logarithm of the new speed over the base's, give or take `margin`."""

    base: Timing
    new: Timing
    gain: float
    margin: float
    confirmed: bool = True

    def verdict(self, threshold: float) -> str:
        if self.confirmed and self.gain - self.margin > math.log1p(threshold):
            return "improved"
        if self.confirmed and self.gain + self.margin < math.log1p(-threshold):
            return "worsened"
        return ""


def between_files(base: Measured, new: Measured) -> tuple[dict[str, Change], list[str]]:
    """The changes, and reasons to doubt them.

    The rounds of one run share the machine's mood, so their spread alone would be too sure. The
    interval also takes in how much the rows' changes scatter. Where a peer was timed by turns in
    both runs, it stretches to hold the change relative to that peer too.
    """
    names = [name for name in new.timings if name in base.timings]
    raw, noise = _intervals({name: (base.timings[name], new.timings[name]) for name in names})
    relative, _ = _intervals(
        {
            name: (before, new.relative[name][peer])
            for name in names
            for peer, before in base.relative.get(name, {}).items()
            if peer in new.relative.get(name, {})
        }
    )
    changes, doubts = {}, []
    for name, (gain, margin) in raw.items():
        other, its_margin = relative.get(name, (gain, margin))
        towards_zero = math.copysign(1, gain) * (gain - other) + its_margin
        changes[name] = Change(
            base.timings[name], new.timings[name], gain, max(margin, towards_zero)
        )
    if noise > _MOST_NOISE:
        doubts.append(
            f"The changes scatter by {math.expm1(noise):.0%}: either many rows changed, or the "
            "machine is too noisy for two files. Timing the versions by turns can tell."
        )
    if base.machine != new.machine:
        doubts.append(f"The machines differ: {base.machine or '?'} and {new.machine or '?'}.")
    return changes, doubts


def _intervals(
    pairs: Mapping[str, tuple[Timing, Timing]],
) -> tuple[dict[str, tuple[float, float]], float]:
    gains = {name: math.log(base.mean) - math.log(new.mean) for name, (base, new) in pairs.items()}
    noise = 2.576 * scatter(list(gains.values()))  # at 99%, since there are many rows
    allowed = min(noise, _MOST_NOISE)
    return {x: (gains[x], math.hypot(allowed, *map(_margin, pairs[x]))) for x in gains}, noise


def _margin(timing: Timing) -> float:
    if timing.rounds < 2:
        return math.inf
    return student(timing.rounds - 1) * timing.deviation / timing.mean / math.sqrt(timing.rounds)


def table(changes: Mapping[str, Change], threshold: float) -> Table:
    out = Table(["Name", "Max", "Mean", "Ops", "Ops on base", "Change"])
    for name, change in changes.items():
        base, new, verdict = change.base, change.new, change.verdict(threshold)
        cell = _percent(change.gain)
        if math.isfinite(change.margin):
            low, high = (_percent(change.gain + x) for x in (-change.margin, change.margin))
            cell += f" ({low} to {high})"
        else:
            cell += " (one round: cannot judge)"
        times = duration(new.longest), duration(new.mean)
        speeds = figure(1 / new.mean), figure(1 / base.mean)
        out.rows.append([name, *times, *speeds, f"{verdict} {cell}".strip()])
        if verdict:
            out.mark(5, "green" if verdict == "improved" else "red")
    verdicts = [change.verdict(threshold) for change in changes.values()]
    out.title = (
        f"Total Benchmarks: {len(changes)}. Improved: {verdicts.count('improved')}. "
        f"Worsened: {verdicts.count('worsened')}."
    )
    return out


def _percent(gain: float) -> str:
    return f"{math.expm1(min(gain, 50)):+.1%}"
