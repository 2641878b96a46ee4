"""The run folder: claiming it, opening it, and its metrics."""

import contextlib
import datetime
import importlib.metadata
import itertools
import json
import math
import os
import platform
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import filelock
import tomli_w

import rl_core
from rl_core import UsageError
from rl_train._recipe import files as _toml

FORMAT = 1
INFO, RECIPE, METRICS, CHECKPOINTS = "run.json", "recipe.toml", "metrics.jsonl", "checkpoints"
RunPath = str | os.PathLike[str]


@dataclass
class Run:
    """A training run: what hooks are given, and what `train` and `resume` return."""

    directory: Path
    recipe: Mapping[str, Any] = field(repr=False)
    components: Mapping[str, Any] = field(repr=False)
    frames: int = 0
    metrics: Mapping[str, float] = field(default_factory=dict, repr=False)
    """The latest value of each metric."""

    def __fspath__(self) -> str:
        return str(self.directory)


def refuse_taken(directory: Path) -> None:
    if (directory / INFO).exists():
        raise UsageError(
            f"{directory} already holds a run; choose another --out, or go on with rl-core resume"
        )
    if directory.exists() and not directory.is_dir():
        raise UsageError(f"{directory} is a file; --out must be a folder")
    for name in (RECIPE, METRICS, CHECKPOINTS):
        if (directory / name).exists():
            raise UsageError(f"a run would overwrite {directory / name}; choose another --out")


def create(directory: Path | None, name: str, recipe: Mapping[str, Any], path: list[str]) -> Path:
    """Claim a folder, by default a new one in `runs`. It appears whole, ready to be resumed."""
    versions = {plugin.name: plugin.version for plugin in rl_core.list_plugins() if plugin.manager}
    versions |= {x: importlib.metadata.version(x) for x in ("torch", "tensordict", "numpy")}
    info = {
        "format": FORMAT,
        "versions": {"python": platform.python_version(), **versions},
        "import_path": path,
    }
    files = {RECIPE: recipe_text(recipe), INFO: json.dumps(info, indent=2) + "\n"}
    first = directory or Path("runs", f"{name}-{datetime.datetime.now():%Y%m%d-%H%M%S}")
    try:
        first.parent.mkdir(parents=True, exist_ok=True)
        for attempt in itertools.count(1):
            folder = first if attempt == 1 else first.with_name(f"{first.name}-{attempt}")
            if _appear(folder, files):
                break
            if directory is not None:  # the user's own folder, or another process came first
                with locked(directory):
                    refuse_taken(directory)
                    for file, text in files.items():
                        write_whole(directory / file, text)
                break
    except OSError as error:
        raise UsageError(f"cannot start a run at {first}: {error.strerror}") from error
    return folder


def _appear(folder: Path, files: Mapping[str, str]) -> bool:
    if folder.exists():
        return False
    with tempfile.TemporaryDirectory(prefix=".starting-", dir=folder.parent) as scratch:
        draft = Path(scratch, "run")
        draft.mkdir()
        for file, text in files.items():
            write_whole(draft / file, text)
        try:
            draft.rename(folder)
        except OSError:
            if not folder.exists():
                raise
            return False
    return True


def discard_if_empty(directory: Path) -> None:
    """Remove our files of a run that has no result, and the folder if nothing else is in it."""
    with contextlib.suppress(OSError, UsageError):
        with locked(directory):
            if (directory / CHECKPOINTS).exists() or any(read_metrics(directory)):
                return
            for name in (INFO, RECIPE, METRICS):
                (directory / name).unlink(missing_ok=True)
        (directory / ".lock").unlink(missing_ok=True)
        directory.rmdir()


def recipe_text(recipe: Mapping[str, Any]) -> str:
    try:
        return tomli_w.dumps(recipe)
    except TypeError as error:
        raise UsageError(f"a recipe can hold only what TOML can: {error}") from error


def write_whole(path: Path, text: str) -> None:
    """Replace a file so that a reader, or a crash, finds the old one or the new one."""
    draft = path.with_name(f".{path.name}.partial")
    try:
        draft.write_text(text, encoding="utf-8")
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of files, is on the disk."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def locked(directory: Path) -> Iterator[None]:
    """Be the run's one writer. The system drops the lock when its process dies."""
    lock = filelock.FileLock(directory / ".lock", blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise UsageError(f"another process is writing the run in {directory}") from None
    except OSError as error:
        raise UsageError(f"cannot write in {directory}: {error.strerror}") from error
    try:
        yield
    finally:
        lock.release()


def read(directory: Path) -> tuple[dict[str, Any], list[str]]:
    """A run's recipe, and the folders in which to look for the user's code that it names."""
    if not (directory / INFO).is_file():
        inside = sorted(directory.glob(f"*/{INFO}"), key=os.path.getmtime)
        hint = f" Did you mean {inside[-1].parent}?" if inside else ""
        raise UsageError(f"{directory} is not a run folder: it has no {INFO}.{hint}")
    try:
        info = json.loads((directory / INFO).read_bytes())
        refuse_newer(directory, info["format"])
    except UsageError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{directory / INFO} is damaged: {error!r}") from error
    return _toml.read(directory / RECIPE), [*info.get("import_path", []), str(Path.cwd())]


def refuse_newer(path: Path, version: int) -> None:
    if version > FORMAT:
        raise UsageError(
            f"{path} has format {version}, and this rl-train reads up to {FORMAT}; "
            "upgrade rl-train to open it"
        )


def metrics_line(metrics: Mapping[str, float]) -> bytes:
    """One row of `metrics.jsonl`. JSON has no NaN or infinity, so those become null."""
    row = {key: value if math.isfinite(value) else None for key, value in metrics.items()}
    return json.dumps(row, default=float).encode() + b"\n"


def read_metrics(directory: Path) -> Iterator[dict[str, Any]]:
    """The rows, less a last one that is still being written or was cut short."""
    path = directory / METRICS
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                row = json.loads(line)
                int(row["frames"])
            except (ValueError, KeyError, TypeError):
                if line.endswith(b"\n") and line.strip():
                    raise UsageError(f"{path} is damaged at line {number}") from None
            else:
                yield row


def keep_metrics(directory: Path, rows: int) -> None:
    """Drop the rows that follow a checkpoint, since resuming from it writes them again."""
    with (directory / METRICS).open("a+b") as file:
        file.seek(0)
        file.truncate(sum(len(x) for x in itertools.islice(file, rows) if x.endswith(b"\n")))
