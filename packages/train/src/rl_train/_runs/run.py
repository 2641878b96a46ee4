"""A run, as hooks and callers see it."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, SupportsFloat

import torch

from rl_core import UsageError
from rl_train._runs.env_changes import EnvChanges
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
    failed: bool = field(default=False, repr=False, kw_only=True)
    """Whether an error has ended it."""

    # For rl-train itself. With the objects and the hooks, this run can be reopened as it is.
    _objects: Mapping[str, Any] | None = field(default=None, repr=False)
    _hooks: Sequence[object] = field(default=(), repr=False)
    _metrics_log: MetricsLog | None = field(default=None, repr=False)
    _envs: EnvChanges | None = field(default=None, repr=False)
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

    def set_env_attr(self, name: str, value: object) -> None:
        """Set an attribute of every training env to a copy of `value`, as a curriculum does.

        It reaches through wrappers, transforms, workers and ranks, and a resumed run sets it
        again. Evaluation's envs are left as they are.
        """
        self._open_envs(name).set_attr(name, value)

    def env_method(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of every training env, and return the results of this rank's."""
        return self._open_envs(name).env_method(name, *args, **kwargs)

    def _open_envs(self, name: str) -> EnvChanges:
        if self._envs is None:
            raise UsageError(f"cannot reach {name!r} of the envs: the run is over")
        return self._envs


def objects_of(run: object) -> Mapping[str, Any]:
    """The objects that a `Run` still has, by dotted key; none, for the path of its folder."""
    return (run._objects or {}) if isinstance(run, Run) else {}
