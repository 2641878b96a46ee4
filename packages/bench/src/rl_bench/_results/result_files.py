"""Files of results: ours, and pytest-benchmark's."""

import collections
import contextlib
import datetime
import importlib.metadata
import json
import math
import os
import platform
import statistics
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import rl_core
from rl_core import UsageError

FORMAT = 1
MAX_BYTES = 200_000_000
_CONTENTS = {"rows", "learning", "defaults", "benchmarks"}
_FOREIGN = (  # other peers may be our own code
    *("TorchRL", "Stable-Baselines3", "SBX", "Rejax", "RLtools", "JaxMARL", "rsl_rl"),
    *("TRL", "transformers", "Gymnasium"),
)
_LIBRARIES = (
    *("torch", "tensordict", "numpy", "numba", "transformers", "jax"),
    *("gymnasium", "mujoco", "ale-py", "vmas", "pettingzoo", "gymnax"),
    *("torchrl", "stable-baselines3", "sb3-contrib", "sbx-rl", "trl"),
    *("rejax", "rltools", "jaxmarl", "rsl-rl-lib"),
)


class Timing(NamedTuple):
    """Of the seconds that a unit of work took."""

    mean: float
    deviation: float
    longest: float
    rounds: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Timing":
        deviation = statistics.stdev(samples) if len(samples) > 1 else 0.0
        return cls(statistics.fmean(samples), deviation, max(samples), len(samples))


class Measured(NamedTuple):
    """A file's timings by row; the same in units of a peer's time; and why others are missing."""

    timings: dict[str, Timing]
    relative: dict[str, dict[str, Timing]]
    failures: dict[str, str]
    machine: str

    def why_not(self, name: str) -> str:
        """A group that cannot be loaded stands for all its rows."""
        return self.failures.get(name) or self.failures.get(name.partition("/")[0], "absent")


def check_writable(path: Path) -> None:
    """So that a long run is not lost at its end."""
    if path.is_dir():
        raise UsageError(f"cannot write {path}: it is a folder")
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error


def write(path: Path, device: str, **contents: Any) -> None:
    """Whole or not at all."""
    report = {"format": FORMAT, **_machine(device), **contents}
    with rl_core.atomic_write(path) as draft:
        draft.write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")


def read(path: Path) -> dict[str, Any]:
    text = rl_core.read_text(path, max_bytes=MAX_BYTES)
    try:
        report = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(report, dict) or not report.keys() & _CONTENTS:
        raise UsageError(f"{path} holds no results of `rl-core bench` or of pytest-benchmark")
    with understood(path):
        if "benchmarks" not in report and int(report["format"]) > FORMAT:
            raise UsageError(
                f"{path} has format {report['format']}, and this rl-bench reads up to {FORMAT}; "
                "upgrade it"
            )
    return report


@contextlib.contextmanager
def understood(source: object) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else error
        raise UsageError(f"cannot read the results in {source}: {reason}") from None


def read_timings(path: Path) -> Measured:
    report = read(path)
    with understood(path):
        hardware = report.get("hardware") or report.get("machine_info", {}).get("cpu") or {}
        named = (hardware.get(key) for key in ("processor", "brand_raw", "vectors", "device"))
        found = Measured({}, {}, {}, ", ".join(filter(None, named)))
        if "benchmarks" in report:
            found.timings.update(_pytest_timings(report["benchmarks"]))
        for row in report.get("rows", ()):
            name = str(row["name"])
            if "seconds" not in row:
                found.failures[name] = f"{row['status']}: {row['note']}"
                continue
            found.timings[name] = Timing.of(row["seconds"])
            found.relative[name] = {
                peer: Timing.of([a / b for a, b in zip(row["seconds"], seconds, strict=True)])
                for peer, seconds in row.get("peer_seconds", {}).items()
                if peer == row["peer"] and peer.startswith(_FOREIGN)
            }
        for name, timing in found.timings.items():
            if not (timing.mean > 0 and all(0 <= x < math.inf for x in timing)):
                raise ValueError(f"the times of {name!r} are not positive numbers")
    if not found.timings and not found.failures:
        raise UsageError(f"{path} holds no timings")
    return found


def _pytest_timings(entries: Sequence[Mapping[str, Any]]) -> dict[str, Timing]:
    uses = collections.Counter(entry["name"] for entry in entries)
    return {
        str(entry["name" if uses[entry["name"]] == 1 else "fullname"]): Timing._make(
            float(entry["stats"][key]) for key in ("mean", "stddev", "max", "rounds")
        )
        for entry in entries
    }


def _machine(device: str) -> dict[str, Any]:
    import torch

    versions = {"python": platform.python_version()}
    versions |= {plugin.name: plugin.version for plugin in rl_core.list_plugins()}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    capabilities: Any = getattr(torch.cpu, "get_capabilities", dict)()
    hardware = {
        "processor": capabilities.get("cpu_name", platform.processor()),
        "vectors": torch.backends.cpu.get_cpu_capability(),
        "cores": os.cpu_count(),
        "system": platform.system(),
        "device": torch.cuda.get_device_name(device) if device.startswith("cuda") else device,
    }
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    return {"date": now, "versions": versions, "hardware": hardware}
