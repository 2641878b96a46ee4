"""Timing one row: ours and the peer's forms in turn, so that the machine's drift hits all alike."""

import contextlib
import ctypes
import re
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl_bench._harness.side import Side, sample
from rl_core import UsageError

_PATIENCE = 30  # seconds, after which three rounds will do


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


def measure(row: Row, *, rounds: int, seconds: float, device: str = "cpu") -> dict[str, Any]:
    """Seconds per unit in each of `rounds` samples, each of which lasts at least `seconds`."""
    result: dict[str, Any] = {"unit": row.unit, "target": row.target}
    try:
        peers = dict(row.peer()) if row.peer else {}
    except (ImportError, UsageError) as error:
        peers, result["note"] = {}, f"no peer: {error}"
    answer = row.ours()  # these first calls also warm up
    for side in peers.values():
        theirs = side()
        if row.check:
            row.check(answer, theirs)

    sides, start = [row.ours, *peers.values()], time.perf_counter()
    samples: list[list[float]] = [[] for _ in sides]
    for turn in range(rounds):
        if turn >= 3 and time.perf_counter() - start > _PATIENCE:
            break
        for index in sorted(range(len(sides)), reverse=bool(turn % 2)):
            samples[index].append(sample(sides[index], row.work, seconds, device))
    result |= {"seconds": samples[0], "peak_bytes": peak_bytes(row.ours, device)}
    if peers:
        timed = dict(zip(peers, samples[1:], strict=True))
        fastest = min(timed, key=lambda label: statistics.median(timed[label]))
        ratios = [peer / ours for peer, ours in zip(timed[fastest], samples[0], strict=True)]
        result |= {"peer": fastest, "peer_seconds": timed, "ratio": statistics.median(ratios)}
        if time.perf_counter() - start < _PATIENCE:
            result["peer_peak_bytes"] = peak_bytes(peers[fastest], device)
    return result


def peak_bytes(side: Side, device: str) -> int | None:
    """The most memory that one call adds to this process, on Linux, or to the GPU."""
    if device != "cpu":
        import torch

        torch.accelerator.reset_peak_memory_stats(device)
        before = torch.accelerator.memory_allocated(device)
        side()
        return torch.accelerator.max_memory_allocated(device) - before

    def highest() -> int:
        status = Path("/proc/self/status").read_text()
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])

    with contextlib.suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse memory unseen
    try:
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = highest()
    except (OSError, IndexError):
        return None
    side()
    return max(highest() - before, 0)
