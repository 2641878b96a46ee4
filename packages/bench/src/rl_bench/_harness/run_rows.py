"""Running rows against their peers, and the table of that."""

import contextlib
import re
import statistics
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from rl_bench._harness.side import failure, find_rows
from rl_bench._harness.timing import Row, measure
from rl_bench._results.tables import Table, duration, figure
from rl_core import UsageError, did_you_mean


def select(pattern: str, names: Collection[str]) -> list[str]:
    try:
        wanted = re.compile(pattern, re.IGNORECASE)
    except re.error as error:
        raise UsageError(f"--filter {pattern!r} is not a regular expression: {error}") from None
    chosen = [name for name in names if wanted.search(name)]
    if not chosen:
        raise UsageError(f"no row matches {pattern!r}. {did_you_mean(pattern, names)}")
    return chosen


def check_device(name: str) -> str:
    import torch

    try:
        device = torch.device(name)
    except RuntimeError:
        raise UsageError(f"--device {name!r}: should be cpu, cuda, cuda:N or mps") from None
    if device.type == "cpu":
        return "cpu"
    found = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count()
    if found is None or found.type != device.type or (device.index or 0) >= count:
        raise UsageError(f"--device {name!r}: torch finds no such device on this machine")
    return name


def run(pattern: str, *, quick: bool, device: str) -> Iterator[dict[str, Any]]:
    import torch

    rows, threads = find_rows(device), torch.get_num_threads()
    names = select(pattern, rows)
    rounds, seconds = (3, 0.02) if quick else (9, 0.1)
    torch.set_num_threads(1)
    try:
        for number, name in enumerate(names, 1):
            print(f"[{number}/{len(names)}] {name}", file=sys.stderr, flush=True)
            try:
                with (
                    contextlib.redirect_stdout(sys.stderr),
                    contextlib.closing(Row(**rows[name]())) as row,
                ):
                    timing = measure(row, rounds=rounds, seconds=seconds, device=device)
            except Exception as error:
                timing = failure(error)
            yield {"name": name, "status": "ok", **timing}
    finally:
        torch.set_num_threads(threads)


def missed(result: Mapping[str, Any]) -> bool:
    return bool("ratio" in result and result.get("target") and result["ratio"] < result["target"])


def table(results: Sequence[Mapping[str, Any]]) -> Table:
    out = Table(["Row", "Ours", "Peer's", "Ratio", "Target", "Peak MB", "Peer's", "Peer"], {0, 7})
    for result in results:
        cells = [result["name"], *[""] * 6, result.get("peer", "")]
        if result["status"] != "ok":
            cells[1] = result["status"]
        if "seconds" in result:
            cells[1] = _speed(result["seconds"], result["unit"])
        if "ratio" in result:
            cells[2] = _speed(result["peer_seconds"][result["peer"]], result["unit"])
            cells[3] = f"{figure(result['ratio'])}x"
            if target := result["target"]:
                cells[4] = f"{'missed ' * missed(result)}{target:g}x"
        peaks = (result.get(key) for key in ("peak_bytes", "peer_peak_bytes"))
        cells[5:7] = ("" if peak is None else f"{peak / 1e6:,.1f}" for peak in peaks)
        out.rows.append(cells)
        if missed(result):
            out.mark(4, "red")
        if "note" in result:
            out.notes.append(f"{result['name']}: {result['note']}")
    aimed = sum(bool("ratio" in result and result.get("target")) for result in results)
    idle = sum(result["status"] != "ok" for result in results)
    met = aimed - sum(map(missed, results))
    out.title = f"Rows: {len(results)}. Not run: {idle}. Targets met: {met} of {aimed}."
    return out


def _speed(samples: list[float], unit: str) -> str:
    seconds = statistics.median(samples)
    return duration(seconds) if unit == "call" else f"{figure(1 / seconds)} {unit}s/s"
