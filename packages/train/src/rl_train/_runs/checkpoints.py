"""Checkpoints on disk: `checkpoints/<frames>/`, each of which appears whole or not at all."""

import json
import logging
import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from rl_core import UsageError, atomic_write, did_you_mean
from rl_train._runs import run_folder

log = logging.getLogger("rl_train")
MANIFEST, WEIGHTS, STATE = "checkpoint.json", "weights.safetensors", "state.pt"
_NEW = ".new"


class Damaged(Exception):
    """A checkpoint's files are not what was written."""


class WriteError(UsageError):
    """A checkpoint could not be written. The earlier ones are as they were."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    @property
    def frames(self) -> int:
        return int(self.path.name)

    def manifest(self) -> dict[str, Any]:
        try:
            manifest = json.loads((self.path / MANIFEST).read_bytes())
            version, _ = int(manifest["format"]), dict(manifest.get("crc32", {}))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise Damaged(f"{MANIFEST} cannot be read") from error
        run_folder.refuse_newer(self.path, version)
        return manifest

    def verify(self, *files: str) -> None:
        sums = self.manifest().get("crc32", {})
        for file in files:
            if not (self.path / file).is_file() or _crc32(self.path / file) != sums.get(file):
                raise Damaged(f"{file} is missing or has changed")

    def summary(self, key: str) -> Any:
        """An entry of the manifest, or None if that is damaged."""
        try:
            return self.manifest().get(key)
        except Damaged:
            return None

    def load_weights(self, module: nn.Module) -> None:
        try:
            with safetensors.safe_open(self.path / WEIGHTS, "pt") as file:
                weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
                # A tensor with several names is stored once; the metadata has its other names.
                weights |= {
                    name: weights[kept]
                    for name, kept in (file.metadata() or {}).items()
                    if kept in weights
                }
            module.load_state_dict(weights)
        except (RuntimeError, safetensors.SafetensorError) as error:
            raise UsageError(
                f"the weights in {self.path} do not fit the recipe: {error}"
            ) from error

    def load_state(self) -> dict[str, Any]:
        try:
            # Mapped, since a state may be larger than memory; but Windows could not then delete it.
            return torch.load(self.path / STATE, "cpu", weights_only=False, mmap=os.name != "nt")
        except (ImportError, AttributeError) as error:
            raise UsageError(f"{self.path / STATE} needs code that is gone: {error}") from error


def listed(directory: Path) -> list[Checkpoint]:
    """A run's checkpoints, newest first."""
    folders = [x for x in (directory / run_folder.CHECKPOINTS).glob("*") if x.name.isdecimal()]
    return sorted(map(Checkpoint, folders), key=lambda x: x.frames, reverse=True)


def _by_score(checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    scored = [x for x in checkpoints if x.summary("score") is not None]
    return sorted(scored, key=lambda x: x.summary("score"), reverse=True)  # newest among equals


def best_score(directory: Path) -> float | None:
    return next((x.summary("score") for x in _by_score(listed(directory))), None)


def _whole(candidates: list[Checkpoint], *files: str) -> Iterator[Checkpoint]:
    for checkpoint in candidates:
        try:
            checkpoint.verify(*files)
        except Damaged as error:
            log.warning("skipping %s, which is damaged: %s", checkpoint.path, error)
        else:
            yield checkpoint


def for_weights(directory: Path, which: str | int) -> Checkpoint:
    """The "last" or the "best" checkpoint that is whole, or the one at a number of frames."""
    every = listed(directory)
    if not every:
        raise UsageError(f"{directory} has no checkpoint yet; rl-core resume trains it")
    choices = {"last": every, "best": _by_score(every) or every}
    choices |= {str(x.frames): [x] for x in every}
    name = str(which).lstrip("0") or "0"
    if name not in choices:
        hint = did_you_mean(name, choices) if name.isalpha() else f"It has {', '.join(choices)}."
        raise UsageError(f"{directory} has no checkpoint {which!r}. {hint}")
    for checkpoint in _whole(choices[name], WEIGHTS):
        return checkpoint
    raise UsageError(f"{directory} has no checkpoint {which!r} that is whole")


def for_resuming(directory: Path) -> Checkpoint | None:
    """The newest whole checkpoint. Newer ones are renamed, since the run will pass them again."""
    _take_up_replacements(directory / run_folder.CHECKPOINTS)
    every = listed(directory)
    candidates = [x for x in every if not x.summary("weights_only")]
    chosen = next(_whole(candidates, WEIGHTS, STATE), None)
    if candidates and chosen is None:
        raise UsageError(
            f"every checkpoint in {directory} is damaged; to start the run again, move "
            f"{directory / run_folder.CHECKPOINTS} away"
        )
    for newer in every[: every.index(chosen) if chosen else None]:
        aside = newer.path.with_suffix(".skipped")
        shutil.rmtree(aside, ignore_errors=True)
        newer.path.rename(aside)
    return chosen


def save(
    directory: Path,
    frames: int,
    module: nn.Module,
    state: dict[str, Any] | None,
    *,
    score: float | None,
    keep: int,
    replace: bool = False,
) -> None:
    """Write a checkpoint, and only then drop those that are neither among the last nor the best.

    One that is already there for these frames is left, unless `replace` is set.
    """
    home = directory / run_folder.CHECKPOINTS
    final = home / f"{frames:012}"
    exists = final.exists()
    if exists and not replace:
        return
    writers: dict[str, Callable[[Path], None]] = {
        WEIGHTS: lambda path: safetensors.torch.save_model(module, str(path))
    }
    if state is not None:
        writers[STATE] = lambda path: _write_state(state, path)
    for left_by_a_kill in home.glob(".partial*"):
        shutil.rmtree(left_by_a_kill, ignore_errors=True)
    try:
        home.mkdir(exist_ok=True)
        with atomic_write(final.with_suffix(_NEW) if exists else final) as draft:
            draft.mkdir()
            for file, write in writers.items():
                write(draft / file)
            manifest = {"format": run_folder.FORMAT, "frames": frames, "score": score}
            sums = {file: _crc32(draft / file) for file in writers}
            text = json.dumps({**manifest, "weights_only": state is None, "crc32": sums})
            (draft / MANIFEST).write_text(text + "\n", encoding="utf-8")
        _take_up_replacements(home)
    except (OSError, UsageError, safetensors.SafetensorError) as error:
        reason = error.__cause__ or error
        raise WriteError(f"cannot write a checkpoint in {home}: {reason}") from error
    if state is not None:
        every = listed(directory)
        for old in set(every[keep:]) - set(_by_score(every)[:1]):
            _discard(old.path)


def _take_up_replacements(home: Path) -> None:
    """A folder cannot replace another in one move, so after a kill this finishes the job."""
    for new in home.glob(f"*{_NEW}"):
        if (old := new.with_suffix("")).exists():
            _discard(old)
        new.rename(old)


def _discard(checkpoint: Path) -> None:
    """It is renamed first, so that it is never half there."""
    aside = checkpoint.with_name(".partial")
    shutil.rmtree(aside, ignore_errors=True)
    shutil.rmtree(checkpoint.rename(aside), ignore_errors=True)


def _write_state(state: dict[str, Any], path: Path) -> None:
    try:
        with path.open("wb") as file:
            torch.save(state, file)
    except RuntimeError as error:  # torch reports a failed write as its own error
        raise error.__context__ or OSError(error) from None


def _crc32(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            total = zlib.crc32(block, total)
    return total
