"""The run folder: claiming it, and opening it again."""

import contextlib
import datetime
import importlib.metadata
import itertools
import json
import os
import platform
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import tomli_w

import rl_core
from rl_core import UsageError, atomic_write
from rl_train._recipe.files import read as read_recipe
from rl_train._runs import migrations, trust
from rl_train._runs.metrics import METRICS, read_metrics

INFO, RECIPE, CHECKPOINTS = "run.json", "recipe.toml", "checkpoints"
INPUTS = "from-runs"  # what the run uses of other runs' results
INIT = "init"  # among the checkpoints, a copy of the weights that `init_from` gave
_MAX_RECIPE_BYTES = 2**30  # one from Python may hold all its prompts
RunPath = str | os.PathLike[str]


class Stored(NamedTuple):
    """What a run's folder says of how to build it again."""

    recipe: dict[str, Any]
    info: dict[str, Any]
    """Its `run.json`: a record of provenance, and under "hooks" the names of its `hooks=`, with
    whether training would differ without each."""


@contextlib.contextmanager
def reporting_os_errors(failure: str) -> Iterator[None]:
    """Turn an `OSError` into a `UsageError` that gives `failure`, and the system's reason."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"{failure}: {error.strerror}") from error


@contextlib.contextmanager
def parsing(file: Path, *, dispensable: bool = False) -> Iterator[Any]:
    """Yield a JSON file's contents. If the block finds them malformed, the error names the file."""
    try:
        yield json.loads(file.read_bytes())
    except UsageError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        advice = ", and may be deleted" if dispensable else ""
        raise UsageError(f"{file} is damaged{advice}: {error!r}") from error


def refuse_taken(directory: Path) -> None:
    if (directory / INFO).exists():
        raise UsageError(
            f"{directory} already holds a run; choose another --out, or go on with rl-core resume"
        )
    if directory.exists() and not directory.is_dir():
        raise UsageError(f"{directory} is a file; --out must be a folder")
    for name in (RECIPE, METRICS, CHECKPOINTS, INPUTS):
        if (directory / name).exists():
            raise UsageError(f"a run would overwrite {directory / name}; choose another --out")


def create(directory: Path | None, name: str, stored: Stored) -> Path:
    """Claim a folder, by default a new one in `runs`. It appears whole, ready to be resumed."""
    versions = {plugin.name: plugin.version for plugin in rl_core.list_plugins() if plugin.manager}
    versions |= {x: importlib.metadata.version(x) for x in ("torch", "tensordict", "numpy")}
    info = {
        "format": migrations.RUN_FORMAT,
        "versions": {"python": platform.python_version(), **versions},
    }
    first = directory or Path("runs", f"{name}-{datetime.datetime.now():%Y%m%d-%H%M%S}")
    with reporting_os_errors(f"cannot start a run at {first}"):
        first.parent.mkdir(parents=True, exist_ok=True)
        for attempt in itertools.count(1):
            folder = first if attempt == 1 else first.with_name(f"{first.name}-{attempt}")
            files = _texts(folder, Stored(stored.recipe, info | stored.info), trusted=True)
            if _appear(folder, files):
                break
            if directory is not None:  # the user's own folder, or another process came first
                with locked(directory):
                    refuse_taken(directory)
                    for file, text in files.items():
                        write_whole(directory / file, text)
                break
    return folder


def _texts(directory: Path, stored: Stored, *, trusted: bool) -> dict[str, str]:
    info = {"id": uuid.uuid4().hex} | stored.info | {"directory": str(directory.resolve())}
    if trusted:
        trust.note_own(trust.code_of(stored.recipe, info))
    return {RECIPE: tomli_w.dumps(stored.recipe), INFO: json.dumps(info, indent=2) + "\n"}


def _appear(folder: Path, files: Mapping[str, str]) -> bool:
    if folder.exists():
        return False
    try:
        with atomic_write(folder) as draft:
            draft.mkdir()
            for file, text in files.items():
                (draft / file).write_text(text, encoding="utf-8")
    except UsageError:
        if not folder.exists():
            raise
        return False
    return True


def discard_if_empty(directory: Path) -> None:
    """Remove our files of a run that has no result, and the folder if nothing else is in it."""
    with contextlib.suppress(OSError, UsageError):
        with locked(directory):
            kept = (x for x in (directory / CHECKPOINTS).glob("*") if x.name != INIT)
            if any(kept) or any(read_metrics(directory)):
                return
            for folder in (CHECKPOINTS, INPUTS):
                shutil.rmtree(directory / folder, ignore_errors=True)
            for name in (INFO, RECIPE, METRICS):
                (directory / name).unlink(missing_ok=True)
        (directory / ".lock").unlink(missing_ok=True)
        directory.rmdir()


def write_whole(path: Path, text: str) -> None:
    with atomic_write(path) as draft:
        draft.write_text(text, encoding="utf-8")


def update(directory: Path, before: Stored, now: Stored, *, trusted: bool) -> None:
    """Record how a resumed run goes on. A recipe that is the same keeps its user's comments."""
    granted, texts = trust.is_granted(directory), _texts(directory, now, trusted=trusted)
    if trusted:  # a kill may come between the two files
        trust.note_own(trust.code_of(before.recipe, json.loads(texts[INFO])))
    write_whole(directory / INFO, texts[INFO])
    if now.recipe != before.recipe:
        write_whole(directory / RECIPE, texts[RECIPE])
    if granted:
        trust.grant(directory)


@contextlib.contextmanager
def locked(directory: Path) -> Iterator[None]:
    """Be the run's one writer. The system drops the lock when its process dies."""
    lock = filelock.FileLock(directory / ".lock", blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise UsageError(f"another process is writing in {directory}") from None
    except OSError as error:
        raise UsageError(f"cannot write in {directory}: {error.strerror}") from error
    try:
        yield
    finally:
        lock.release()


def read(directory: Path) -> Stored:
    if not (directory / INFO).is_file():
        inside = sorted(directory.glob(f"*/{INFO}"), key=os.path.getmtime)
        hint = f" Did you mean {inside[-1].parent}?" if inside else ""
        raise UsageError(f"{directory} is not a run folder: it has no {INFO}.{hint}")
    with parsing(directory / INFO) as saved:
        info = migrations.upgrade_run(saved, directory)
    return Stored(read_recipe(directory / RECIPE, _MAX_RECIPE_BYTES), info)
