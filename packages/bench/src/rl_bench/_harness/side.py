"""Finding and timing rows. As a script, this is one side of a comparison.

Another installation's Python runs the script, and its rl-core may be older. So this file imports
only the core's public names, and relies only on what the manual says of a row.
"""

import contextlib
import gc
import inspect
import json
import os
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import rl_core
from rl_core import UsageError

Side = Callable[[], Any]
Rows = dict[str, Callable[[], dict[str, Any]]]
"""What a `benchmark` component returns: for each row, a function that gives its fields."""


def find_rows(device: str, groups: list[str] | None = None) -> Rows:
    """Every plugin's rows, as `group/row`. Where they cannot run, preparing them says why."""
    rows: Rows = {}
    for plugin in rl_core.list_plugins():
        for group in (c.name for c in plugin.components if c.kind == "benchmark"):
            if groups is not None and group not in groups:
                continue
            try:
                make = rl_core.load("benchmark", f"{plugin.name}/{group}")
                portable = "device" in inspect.signature(make).parameters
                found = make(device=device) if portable else make()
                if not portable and device != "cpu":
                    found = dict.fromkeys(found, _refusal("it runs only on a CPU"))
                rows |= {f"{group}/{name}": prepare for name, prepare in found.items()}
            except Exception as error:
                rows[group] = _refusal(str(error))
    return rows


def _refusal(reason: str) -> Callable[[], Any]:
    def prepare() -> None:
        raise UsageError(reason)

    return prepare


def failure(error: Exception) -> dict[str, str]:
    if isinstance(error, ImportError | UsageError):
        return {"status": "skipped", "note": str(error)}
    return {"status": "failed", "note": f"{type(error).__name__}: {error}"}


def sample(side: Side, work: Callable[[Any], float], seconds: float, device: str = "cpu") -> float:
    """Seconds per unit of work, over calls that last at least `seconds`."""
    import torch

    gc.collect(1)  # so that no side pays for the garbage of the one before
    done, start = 0.0, time.perf_counter()
    while True:
        done += work(side())
        if device != "cpu":
            torch.accelerator.synchronize(device)
        elapsed = time.perf_counter() - start
        if elapsed >= seconds:
            return elapsed / done


class _Server:
    def __init__(self, device: str) -> None:
        self.device = device
        self.rows: Rows = {}
        self.row: Mapping[str, Any] = {}

    def find(self, groups: list[str] | None) -> list[str]:
        self.rows = find_rows(self.device, groups)
        return list(self.rows)

    def prepare(self, name: str) -> None:
        self.row = self.rows[name]()
        self.row["ours"]()

    def sample(self, seconds: float) -> float:
        return sample(self.row["ours"], self.row.get("work", lambda _: 1), seconds, self.device)

    def close(self, _: None = None) -> None:
        row, self.row = self.row, {}
        row.get("close", lambda: None)()


def _serve(device: str) -> None:
    """Answer each line of JSON, a method and its argument, with another."""
    import torch

    torch.set_num_threads(1)
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what a row prints is no answer
    with contextlib.closing(_Server(device)) as server:
        for line in sys.stdin:
            method, argument = json.loads(line)
            try:
                answer = {"value": getattr(server, method)(argument)}
            except Exception as error:
                answer = failure(error)
            print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
