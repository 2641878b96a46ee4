"""`metrics.jsonl`, with a row of JSON for each batch; and `samples.jsonl`, with some episodes."""

import codecs
import contextlib
import json
import logging
import math
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from pydantic_core import from_json, to_json

from rl_core import UsageError, WriteError, distributed

log = logging.getLogger("rl_train")
METRICS, SAMPLES = "metrics.jsonl", "samples.jsonl"
_CLOCK = ("frames", "seconds")


class MetricsLog:
    """Writes a run's rows on rank 0, with the numbers that users log.

    Args:
        directory: The run's folder.
        rows: How many rows there were at the checkpoint from which the run resumes.
        frames: That checkpoint's. Any later rows are dropped, and will be written again.
    """

    def __init__(self, directory: Path, rows: int = 0, frames: int = 0) -> None:
        self.path = directory.absolute() / METRICS
        self._row: dict[str, float] | None = None  # the latest, once it has been written
        self._logged: dict[str, float] = {}
        self._start = 0  # where the latest row starts in the file
        self.rows = distributed.on_rank_zero(lambda: self._go_back(rows, frames))

    def begin_row(self) -> None:
        """What is logged from now on belongs to the next row."""
        if self._row is not None:
            self._row, self._logged = None, {}

    def log(self, name: str, value: float) -> bool:
        """Add to the present row, and say whether that had been written already."""
        self._refuse_taken(
            name, _CLOCK if self._row is None else self._row.keys() - self._logged.keys()
        )
        self._logged[name] = value
        if self._row is not None:
            self._row[name] = value
            if not distributed.rank():
                self._write(self._row, again=True)
        return self._row is not None

    def add_row(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Write `metrics`, with the mean over the ranks of what has been logged for them."""
        self._logged = mean_over_ranks(self._logged)
        for name in self._logged:
            self._refuse_taken(name, metrics)
        row = {**metrics, **self._logged}
        distributed.on_rank_zero(lambda: self._write(row, again=False))
        self._row, self.rows = row, self.rows + 1
        return row

    def add_samples(self, frames: int, samples: Sequence[Mapping[str, object]]) -> None:
        """Append rank 0's sample episodes to `samples.jsonl`."""

        def write() -> None:
            if samples:
                lines = (json.dumps({"frames": frames, **x}, ensure_ascii=False) for x in samples)
                with self._open("ab", SAMPLES) as file:
                    file.writelines(f"{line}\n".encode(errors="replace") for line in lines)

        distributed.on_rank_zero(write)

    def sync(self) -> None:
        """Wait until the rows are on the disk."""
        with self._open("ab") as file:
            os.fsync(file.fileno())

    def _refuse_taken(self, name: str, taken: Collection[str]) -> None:
        if name in taken:
            raise UsageError(f"run.log cannot replace the run's own metric {name!r}")

    def _write(self, row: Mapping[str, float], *, again: bool) -> None:
        line = to_json(row, inf_nan_mode="null", fallback=float)  # JSON has no NaN or infinity
        with self._open("r+b" if again else "ab") as file:
            self._start = file.seek(self._start) if again else file.tell()
            file.write(line + b"\n")
            if again:
                file.truncate()

    def _go_back(self, rows: int, frames: int) -> int:
        """Returns how many rows are left."""
        if self.path.with_name(SAMPLES).exists():
            self._truncate(SAMPLES, math.inf, frames)
        if (kept := self._truncate(METRICS, rows, frames)) < rows:
            log.warning(
                "%s lacks %d of the %d rows of its checkpoint", self.path, rows - kept, rows
            )
        return kept

    def _truncate(self, name: str, rows: float, frames: int) -> int:
        """Cut a file after so many rows or frames, and return how many rows are left."""
        with self._open("a+b", name) as file:
            file.seek(0)
            kept = size = 0
            for line in file:
                reached = _frames_of(line)
                cut_short = reached is None and not line.endswith(b"\n")
                if cut_short or kept == rows or (reached or 0) > frames:
                    break
                kept, size = kept + (reached is not None), size + len(line)
                ended = line.endswith(b"\n")
            file.truncate(size)
            if size and not ended:  # as some editors save it
                file.write(b"\n")
        return kept

    @contextlib.contextmanager
    def _open(self, mode: str, name: str = METRICS) -> Iterator[IO[bytes]]:
        path = self.path if name == METRICS else self.path.with_name(name)
        try:
            with path.open(mode) as file:
                yield file
        except OSError as error:
            raise WriteError(
                f"cannot write {path}: {error.strerror}. Once that is mended, rl-core resume "
                "goes on from the last checkpoint."
            ) from error


def mean_over_ranks(values: Mapping[str, float]) -> dict[str, float]:
    """Average each value over the ranks that have its name."""
    every = distributed.all_gather(dict(values))
    found = {name: [x[name] for x in every if name in x] for own in every for name in own}
    return {name: sum(x) / len(x) if x[1:] else x[0] for name, x in found.items()}


def _frames_of(line: bytes) -> int | None:
    try:
        return int(json.loads(line)["frames"])
    except (ValueError, KeyError, TypeError, OverflowError):
        return None


def read_metrics(directory: Path, name: str = METRICS) -> Iterator[dict[str, Any]]:
    """The rows, less a last one that is still being written or was cut short."""
    path = directory / name
    if not path.exists():
        return
    try:
        file = path.open("rb")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    with file:
        for number, line in enumerate(file, 1):
            try:
                row = from_json(line.removeprefix(codecs.BOM_UTF8))  # much faster than `json`
                int(row["frames"])
            except (ValueError, KeyError, TypeError):
                if line.endswith(b"\n") and line.strip():
                    raise UsageError(f"{path} is damaged at line {number}") from None
            else:
                yield row
