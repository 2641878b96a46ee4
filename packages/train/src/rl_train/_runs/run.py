"""A run, as hooks and callers see it."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, SupportsFloat

import torch

from rl_core import UsageError
from rl_train._runs.metrics import MetricsLog


@dataclass
class Run:
    """A training run: what hooks are given, and what `train` and `resume` return."""

    directory: Path
    recipe: Mapping[str, Any] = field(repr=False)
    components: Mapping[str, Any] = field(repr=False)
    frames: int = 0
    metrics: Mapping[str, float] = field(default_factory=dict, repr=False)
    """The latest value of each metric."""

    # For rl-train itself. With the objects and the hooks, this run can be reopened as it is.
    _objects: Mapping[str, Any] | None = field(default=None, repr=False)
    _hooks: Sequence[object] = field(default=(), repr=False)
    _metrics_log: MetricsLog | None = field(default=None, repr=False)
    _home: Path = field(default=Path(), repr=False)  # `directory`, from any current folder
    _stopping: bool = field(default=False, repr=False)

    def __fspath__(self) -> str:
        return str(self.directory)

    def stop(self) -> None:
        """End the run normally after this batch. It is checkpointed, and can be resumed."""
        self._stopping = True

    def log(self, name: str, value: SupportsFloat) -> None:
        """Add a number to this batch's row of metrics; before the first batch, to its row."""
        if self._metrics_log is None:
            raise UsageError(f"cannot log {name!r}: the run is over")
        try:
            number = float(value.detach() if isinstance(value, torch.Tensor) else value)
        except (TypeError, ValueError, RuntimeError):
            number = None
        if number is None or isinstance(value, str) or not isinstance(name, str):
            raise UsageError(
                f"run.log takes a name and one number, not {name!r} and {reprlib.repr(value)}"
            )
        if self._metrics_log.log(name, number):
            self.metrics = {**self.metrics, name: number}


def objects_of(run: object) -> Mapping[str, Any]:
    """The objects that a `Run` still has, by dotted key; none, for the path of its folder."""
    return (run._objects or {}) if isinstance(run, Run) else {}
