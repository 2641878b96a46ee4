"""Timing two installations by turns, so that the machine's drift hits both alike.

A process can be steadily faster or slower than another of the same code. So a first pair only
picks out the rows that seem to have changed. Those are timed again in several fresh pairs, and the
interval is over these pairs alone.
"""

import contextlib
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator

from rl_bench._harness.installations import Installation, Process, RowError, started
from rl_bench._harness.run_rows import select
from rl_bench._results.comparison import Change
from rl_bench._results.intervals import interval
from rl_bench._results.result_files import Timing

Rounds = list[tuple[float, float]]  # the base's seconds and the new
EFFORT = {True: (8, 0.02, 4), False: (16, 0.04, 6)}  # if quick or not: rounds, seconds, pairs
_PATIENCE = 10  # seconds, after which two rounds will do


def alternate(
    sides: list[Installation],
    pattern: str,
    threshold: float,
    changes: dict[str, Change],
    missing: list[dict[str, str]],
    *,
    quick: bool,
    device: str,
) -> None:
    """Fill in the changes, and for each side the reason for each row that it has no time for.

    Both are filled row by row, so that they hold what is known however this ends.
    """
    rounds, seconds, pairs = EFFORT[quick]

    @contextlib.contextmanager
    def pair() -> Iterator[list[Process]]:
        with started(sides[0], device) as base, started(sides[1], device) as new:
            yield [base, new]

    def time_rows(
        processes: list[Process], names: list[str], label: str
    ) -> Iterator[tuple[str, Rounds]]:
        for number, name in enumerate(names, 1):
            print(f"[{label}{number}/{len(names)}] {name}", file=sys.stderr, flush=True)

            def ask(side: int, method: str, argument: object, name: str = name) -> float:
                try:
                    return processes[side].ask(method, argument)
                except RowError as error:
                    missing[side][name] = str(error)
                    raise

            with contextlib.suppress(RowError):
                yield name, _time_row(ask, name, rounds, seconds)
            for side in (0, 1):
                with contextlib.suppress(RowError):
                    ask(side, "close", None)

    with pair() as processes:
        offered = [process.ask("find") for process in processes]
        names = select(pattern, dict.fromkeys([*offered[1], *offered[0]]))
        for side, own in enumerate(offered):
            missing[side] = {x: _why_not(processes[side], own, x) for x in names if x not in own}
        names = [name for name in names if all(name in own for own in offered)]
        for name, rows in time_rows(processes, names, ""):
            changes[name] = _change([rows], confirmed=False)

    again: dict[str, list[Rounds]] = {
        name: [] for name, x in changes.items() if abs(math.expm1(x.gain)) > threshold
    }
    for launch in range(pairs if again else 0):
        with pair() as processes:
            for process in processes:
                process.ask("find", [name.partition("/")[0] for name in again])
            for name, rows in time_rows(processes, [*again], f"check {launch + 1}, "):
                again[name].append(rows)
                changes[name] = _change(again[name], confirmed=len(again[name]) > 1)


def _why_not(process: Process, offered: list[str], name: str) -> str:
    """A group that cannot be loaded stands for all its rows. A broken plugin offers none."""
    group = name.partition("/")[0]
    if group in offered:
        try:
            process.ask("prepare", group)
        except RowError as error:
            return str(error)
    known = any(row.partition("/")[0] == group for row in offered)
    return "absent" if known else "absent, with its whole group"


def _time_row(ask: Callable[..., float], name: str, rounds: int, seconds: float) -> Rounds:
    for side in (0, 1):
        ask(side, "prepare", name)
    found: Rounds = []
    start = time.perf_counter()
    while len(found) < rounds and (len(found) < 2 or time.perf_counter() - start < _PATIENCE):
        times = {x: ask(x, "sample", seconds) for x in ((1, 0) if len(found) % 2 else (0, 1))}
        found.append((times[0], times[1]))
    return found


def _change(launches: list[Rounds], *, confirmed: bool) -> Change:
    gains = [[math.log(base / new) for base, new in rounds] for rounds in launches]
    if confirmed:
        gain, margin = interval([statistics.median(own) for own in gains])
    else:
        gain, margin = statistics.median(gains[0]), interval(gains[0])[1]
    base, new = zip(*(times for rounds in launches for times in rounds), strict=True)
    return Change(Timing.of(base), Timing.of(new), gain, margin, confirmed)
