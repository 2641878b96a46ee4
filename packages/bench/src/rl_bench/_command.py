"""The command `bench`."""

import argparse
import contextlib
import importlib.metadata
import json
import os
import platform
import re
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

import rl_core
from rl_bench._measure import Row, Rows, measure
from rl_core import UsageError, did_you_mean

FORMAT = 1
_LIBRARIES = (
    *("torch", "tensordict", "numba", "gymnasium", "transformers"),
    *("torchrl", "stable-baselines3", "trl"),
)


def main(argv: list[str]) -> int:
    """Time rl-core against its peers, side by side on one thread."""
    parser = argparse.ArgumentParser("rl-core bench", description=main.__doc__)
    run = parser.add_subparsers(dest="action", required=True).add_parser("run", help=main.__doc__)
    run.add_argument(
        "--filter", "-k", default="", metavar="REGEX", help="only the rows whose name matches"
    )
    run.add_argument("--quick", action="store_true", help="take fewer and shorter samples")
    run.add_argument("--out", type=Path, metavar="FILE", help="also write the results as JSON")
    args = parser.parse_args(argv)
    if args.out and (args.out.is_dir() or not args.out.parent.is_dir()):
        raise UsageError(f"cannot write {args.out}: name a file in a folder that exists")

    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        results = list(_run(args.filter, args.quick))
    finally:
        torch.set_num_threads(threads)
    _print(results)
    if args.out:
        report = {"format": FORMAT, **_machine(), "quick": args.quick, "rows": results}
        args.out.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
    return int(any(result["status"] == "failed" for result in results))


def _run(pattern: str, quick: bool) -> Iterator[dict[str, Any]]:
    try:
        wanted = re.compile(pattern, re.IGNORECASE)
    except re.error as error:
        raise UsageError(f"--filter {pattern!r} is not a regular expression: {error}") from None
    rows: Rows = {}
    unloadable = {}
    for plugin in rl_core.list_plugins():
        for name in (c.name for c in plugin.components if c.kind == "benchmark"):
            try:
                found = rl_core.make("benchmark", f"{plugin.name}/{name}")
                rows |= {f"{name}/{row}": prepare for row, prepare in found.items()}
            except UsageError as error:
                unloadable[name] = str(error)
    names = [name for name in [*rows, *unloadable] if wanted.search(name)]
    if not names:
        raise UsageError(f"no row matches {pattern!r}. {did_you_mean(pattern, rows)}")
    for number, name in enumerate(names, 1):
        print(f"[{number}/{len(names)}] {name}", file=sys.stderr, flush=True)
        if name in unloadable:
            yield {"name": name, "status": "skipped", "note": unloadable[name]}
            continue
        try:
            with contextlib.closing(Row(**rows[name]())) as row:
                timing = measure(row, rounds=2 if quick else 9, seconds=0.02 if quick else 0.1)
            yield {"name": name, "status": "ok", **timing}
        except (ImportError, UsageError) as error:
            yield {"name": name, "status": "skipped", "note": str(error)}
        except Exception as error:
            yield {"name": name, "status": "failed", "note": f"{type(error).__name__}: {error}"}


def _print(results: list[dict[str, Any]]) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 160
    table = Table("Row", box=None, pad_edge=False)
    for heading in ("Ours", "Peer's", "Ratio", "Target"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("Peer")
    for result in results:
        cells = [result["name"], "", "", "", "", result.get("peer", result["status"])]
        if "seconds" in result:
            cells[1] = _speed(result["seconds"], result["unit"])
        if "ratio" in result:
            cells[2] = _speed(result["peer_seconds"][result["peer"]], result["unit"])
            cells[3] = f"{result['ratio']:.3g}x"
            if target := result["target"]:
                cells[4] = f"{'missed ' if result['ratio'] < target else ''}{target:g}x"
        table.add_row(*cells)
    console.print(table)
    for result in results:
        if "note" in result:
            console.print(f"{result['name']}: {result['note']}")


def _speed(samples: list[float], unit: str) -> str:
    seconds = statistics.median(samples)
    if unit != "call":
        return f"{1 / seconds:,.0f} {unit}s/s"
    scale, suffix = (1e6, "us") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{seconds * scale:.3g} {suffix}"


def _machine() -> dict[str, Any]:
    import torch

    versions = {"python": platform.python_version()}
    versions |= {plugin.name: plugin.version for plugin in rl_core.list_plugins()}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    capabilities: Any = getattr(torch.cpu, "get_capabilities", dict)()
    processor = capabilities.get("cpu_name", platform.processor())
    hardware = {"processor": processor, "cores": os.cpu_count(), "system": platform.system()}
    return {"versions": versions, "hardware": hardware}
