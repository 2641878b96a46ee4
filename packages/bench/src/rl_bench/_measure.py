"""Timing one row: ours and the peer's forms in turn, so that the machine's drift hits all alike."""

import gc
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

Side = Callable[[], Any]
Rows = dict[str, Callable[[], dict[str, Any]]]
"""What a `benchmark` component returns: for each row, a function that gives `Row`'s fields."""


@dataclass(frozen=True, kw_only=True)
class Row:
    """One workload.

    Args:
        ours: Does the work once, and returns its answer.
        peer: Imports the peer and returns its forms by label. The fastest counts.
        check: Given our answer and a peer's, raises `AssertionError` if they differ.
        target: The least ratio of our speed to the peer's that is wanted.
        work: How many units an answer stands for, where calls differ in that.
        unit: What is counted.
        close: Releases what the sides hold, such as worker processes.
    """

    ours: Side
    peer: Callable[[], Mapping[str, Side]] | None = None
    check: Callable[[Any, Any], None] | None = None
    target: float | None = None
    work: Callable[[Any], float] = lambda answer: 1
    unit: str = "call"
    close: Callable[[], object] = lambda: None


def measure(row: Row, *, rounds: int, seconds: float) -> dict[str, Any]:
    """Seconds per unit in each of `rounds` samples, each of which lasts at least `seconds`."""
    result: dict[str, Any] = {"unit": row.unit, "target": row.target}
    try:
        peers = dict(row.peer()) if row.peer else {}
    except ImportError as error:
        peers, result["note"] = {}, f"no peer: {error}"
    answer = row.ours()  # these first calls also warm up
    for side in peers.values():
        theirs = side()
        if row.check:
            row.check(answer, theirs)

    sides = [row.ours, *peers.values()]
    samples: list[list[float]] = [[] for _ in sides]
    for turn in range(rounds):
        for index in sorted(range(len(sides)), reverse=bool(turn % 2)):
            samples[index].append(_sample(sides[index], row.work, seconds))
    result["seconds"] = samples[0]
    if peers:
        timed = dict(zip(peers, samples[1:], strict=True))
        fastest = min(timed, key=lambda label: statistics.median(timed[label]))
        ratios = [peer / ours for peer, ours in zip(timed[fastest], samples[0], strict=True)]
        result |= {"peer": fastest, "peer_seconds": timed, "ratio": statistics.median(ratios)}
    return result


def _sample(side: Side, work: Callable[[Any], float], seconds: float) -> float:
    gc.collect(1)  # so that no side pays for the garbage of the one before
    done, start = 0.0, time.perf_counter()
    while True:
        done += work(side())
        elapsed = time.perf_counter() - start
        if elapsed >= seconds:
            return elapsed / done
