"""The keys of a recipe that belong to no component."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

from annotated_types import Interval

from rl_core import UsageError
from rl_train._processes.pool import TIMEOUT, StartMethod, Timeout

DEFAULT_NUM_ENVS = 8
_Frames = Annotated[int, Interval(ge=1, le=10**12)]
UNITS = ("frames", "updates", "passes")
"""A recipe gives its run's length in one of these."""


class Length(NamedTuple):
    """How long a run is, in one of `UNITS`."""

    total: float
    unit: str = "frames"

    @property
    def metric(self) -> str:
        """The metric that counts up to the total."""
        return self.unit if self.unit == "frames" else f"total_{self.unit}"


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A recipe's top-level keys."""

    algorithm: str | None = None
    seed: Annotated[int, Interval(ge=0, lt=2**63)] = 0
    frames: _Frames | None = None
    updates: _Frames | None = None
    passes: Annotated[float, Interval(gt=0, le=10**6)] | None = None
    device: str = "cpu"
    compile: bool | Literal["auto"] = "auto"
    threads: Annotated[int, Interval(ge=1, le=1024)] | None = None
    checkpoint_seconds: Annotated[float, Interval(gt=0)] = 60.0
    checkpoint_frames: _Frames | None = None
    keep_checkpoints: Annotated[int, Interval(ge=1, le=10**6)] = 3
    eval_frames: _Frames | None = None
    eval_episodes: Annotated[int, Interval(ge=1, le=10**6)] = 10
    eval_opponent: str | None = None
    stop_return: float | None = None
    init_from: str | None = None
    init_checkpoint: str | int | None = None

    def __post_init__(self) -> None:
        if self.init_checkpoint is not None and self.init_from is None:
            raise UsageError("init_checkpoint needs init_from, the run that has the checkpoint")
        if len(given := [unit for unit in UNITS if getattr(self, unit)]) > 1:
            raise UsageError(f"a run has one length, so it cannot have {' and '.join(given)}")
        if not given:
            object.__setattr__(self, "frames", 100_000)

    @property
    def length(self) -> Length:
        return next(Length(total, unit) for unit in UNITS if (total := getattr(self, unit)))


@dataclass(frozen=True, kw_only=True)
class Arrangement:
    """The keys of `[env]` that we serve for any env. One that has `num_envs` serves that itself."""

    num_envs: Annotated[int, Interval(ge=1, le=65_536)] = DEFAULT_NUM_ENVS
    transforms: Sequence[Any] = ()
    num_workers: Annotated[int, Interval(ge=0, le=1024)] = 0
    worker_timeout: Timeout = TIMEOUT
    mp_start_method: StartMethod = None
