"""Checkpoints on disk: `checkpoints/<frames>/`, each of which appears whole or not at all."""

import json
import logging
import os
import pickle
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import safetensors.torch
import torch
from torch import Tensor, nn

from rl_core import UsageError, WriteError, atomic_write, did_you_mean, distributed
from rl_train._runs import pieces, run_folder, shards, weights

log = logging.getLogger("rl_train")
MANIFEST, WEIGHTS, STATE = "checkpoint.json", "weights.safetensors", "state.pt"
CARRIED = "carried.safetensors"  # what a run that starts from the weights takes with them
_NEW, _STAGED = ".new", ".shards"
_SHARDED_FORMAT = 2  # beside either file, a folder of its name may hold sharded tensors
_PIECES_FORMAT = 3  # its state may also name files in the folder of pieces
_ATTEMPTS = 100  # at reading a checkpoint that its run may be about to drop
_T = TypeVar("_T")


class Damaged(Exception):
    """A checkpoint's files are not what was written."""


class Unpicklable(Exception):
    """Some component's state cannot be written."""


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
        run_folder.refuse_newer(self.path, version, _PIECES_FORMAT)
        return manifest

    def verify(self, *files: str) -> None:
        sums = self.manifest().get("crc32", {})
        shared = self.manifest().get("pieces", {}) if STATE in files else {}
        shared = {f"../{pieces.FOLDER}/{file}": x for file, x in shared.items()}
        sums |= shared
        for file in [*files, *(x for x in sums if _belongs(x, files)), *shared]:
            try:
                if _crc32(self.path / file) != sums.get(file):
                    raise Damaged(f"{file} has changed")
            except OSError as error:
                raise Damaged(f"{file} cannot be read: {error.strerror}") from error

    def summary(self, key: str) -> Any:
        """An entry of the manifest, or None if that is damaged."""
        try:
            return self.manifest().get(key)
        except Damaged:
            return None

    @property
    def evaluated(self) -> bool | None:
        """Whether its score is an evaluation's or training's. Version 0.1.0 did not say."""
        return (self.summary("setup") or {}).get("evaluated")

    def note_setup(self, setup: dict[str, Any]) -> None:
        """For one that version 0.1.0 took, which did not say how it was trained."""
        text = json.dumps(self.manifest() | {"setup": setup})
        run_folder.write_whole(self.path / MANIFEST, text + "\n")

    def load_weights(
        self, module: nn.Module, *, unpickle: bool = False, choose: weights.Choose = dict
    ) -> None:
        try:
            weights.load(module, self.path / WEIGHTS, unpickle=unpickle, choose=choose)
        except (RuntimeError, safetensors.SafetensorError) as error:
            raise UsageError(
                f"the weights in {self.path} do not fit the recipe: {error}"
            ) from error

    def load_carried(self) -> dict[str, Tensor]:
        if CARRIED not in self.manifest().get("crc32", {}):
            return {}
        self.verify(CARRIED)
        return safetensors.torch.load_file(self.path / CARRIED)

    def load_state(self) -> dict[str, Any]:
        folder = self.path.parent / pieces.FOLDER
        try:
            state = _read_state(self.path / STATE)
            if self.summary("pieces"):
                state = pieces.put_back(state, lambda file: _read_state(folder / file))
            return state
        except (ImportError, AttributeError) as error:
            raise UsageError(f"{self.path / STATE} needs code that is gone: {error}") from error

    def with_shards(self, state: dict[str, Any], module: nn.Module) -> dict[str, Any]:
        """A rank's state with its sharded tensors, which are whole unless the module has shards."""
        if distributed.on_rank_zero(lambda: self.summary("format")) < _SHARDED_FORMAT:
            return state
        like = next(filter(distributed.is_sharded, module.parameters()), None)
        return shards.put_back(state, (self.path / STATE).with_suffix(""), like)


def _belongs(shard: str, files: Iterable[str]) -> bool:
    return any(shard.startswith(f"{Path(file).stem}/") for file in files)


def listed(directory: Path) -> list[Checkpoint]:
    """A run's checkpoints, newest first."""
    folders = [x for x in (directory / run_folder.CHECKPOINTS).glob("*") if x.name.isdecimal()]
    return sorted(map(Checkpoint, folders), key=lambda x: x.frames, reverse=True)


def _by_score(checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    scores = {x: score for x in checkpoints if (score := x.summary("score")) is not None}
    kinds = {None, *[x.evaluated for x in scores][:1]}  # only scores like the newest one compare
    alike = [x for x in scores if x.evaluated in kinds]
    return sorted(alike, key=scores.__getitem__, reverse=True)  # newest among equals


def best_evaluation(directory: Path) -> float | None:
    evaluated = [x for x in listed(directory) if x.evaluated is not False]
    return next((x.summary("score") for x in _by_score(evaluated)), None)


def _whole(candidates: list[Checkpoint], *files: str) -> Iterator[Checkpoint]:
    for checkpoint in candidates:
        try:
            checkpoint.verify(*files)
        except Damaged as error:
            if not checkpoint.path.exists():  # its run has a newer one now
                return
            log.warning("skipping %s, which is damaged: %s", checkpoint.path, error)
        else:
            yield checkpoint


def reading(directory: Path, read: Callable[[], _T]) -> _T:
    """`read()`, again if it failed while a run that is training replaced its checkpoints."""
    home = directory / run_folder.CHECKPOINTS
    for _ in range(_ATTEMPTS - 1):
        before = _contents(home)
        try:
            return read()
        except (UsageError, OSError):
            if _contents(home) == before and not any(home.glob(f"*{_NEW}")):
                raise
    return read()


def _contents(home: Path) -> set[tuple[str, int]]:
    try:
        with os.scandir(home) as entries:
            return {(entry.name, entry.inode()) for entry in entries}
    except OSError:
        return set()


def named(directory: Path, which: str | int) -> list[Checkpoint]:
    """The checkpoints that may serve as "last", as "best" or as a number of frames, in order."""
    every = listed(directory)
    if not every:
        raise UsageError(f"{directory} has no checkpoint yet; rl-core resume trains it")
    choices = {"last": every, "best": _by_score(every) or every}
    choices |= {str(x.frames): [x] for x in every}
    name = str(which).lstrip("0") or "0"
    if name not in choices:
        hint = did_you_mean(name, choices) if name.isalpha() else f"It has {', '.join(choices)}."
        raise UsageError(f"{directory} has no checkpoint {which!r}. {hint}")
    return choices[name]


def for_weights(directory: Path, which: str | int) -> Checkpoint:
    """The first of those whose weights are whole."""
    for checkpoint in _whole(named(directory, which), WEIGHTS):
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


def stored_pieces(directory: Path) -> dict[str, int]:
    """The files of the pieces that a run's checkpoints hold, with their checksums."""
    folder = directory / run_folder.CHECKPOINTS / pieces.FOLDER
    held = (x.summary("pieces") or {} for x in listed(directory)[::-1] if folder.exists())
    return {file: x for own in held for file, x in own.items() if (folder / file).is_file()}


def stage_shards(directory: Path, tensors: Mapping[str, Mapping[str, Tensor]]) -> dict[str, int]:
    """Every rank writes its part of the sharded tensors, by file, for `save` to take in.

    Returns the checksums, which the ranks share the work of.
    """
    folder = directory / run_folder.CHECKPOINTS / _STAGED
    distributed.on_rank_zero(lambda: shutil.rmtree(folder, ignore_errors=True))
    try:
        for file, own in tensors.items():
            if own:
                shards.write(own, folder / Path(file).stem)
    except OSError as error:
        distributed.on_rank_zero(lambda: shutil.rmtree(folder, ignore_errors=True))
        raise WriteError(f"cannot write a checkpoint in {folder.parent}: {error}") from error
    files = distributed.on_rank_zero(lambda: sorted(folder.glob("*/*")))
    mine = files[distributed.rank() :: distributed.world_size()]
    sums = {x.relative_to(folder).as_posix(): _crc32(x) for x in mine}
    return {name: x for own in distributed.all_gather(sums) for name, x in own.items()}


def save(
    directory: Path,
    frames: int,
    module: nn.Module,
    state: dict[str, Any] | None,
    *,
    score: float | None,
    setup: dict[str, Any],
    keep: int,
    staged: Mapping[str, int],
    carried: dict[str, Tensor],
    replace: bool = False,
    name: str | None = None,
    named: Mapping[str, Any] | None = None,
) -> None:
    """Write a checkpoint, and only then drop those that are neither among the last nor the best.

    One that is already there for these frames is left, unless `replace` is set. After a
    `WriteError`, the earlier ones are as they were. One with a `name` is apart from all others.
    `named` has the state's pieces by file, with None for those that are stored already.
    """
    home = directory / run_folder.CHECKPOINTS
    final = home / (name or f"{frames:012}")
    exists = final.exists()
    if exists and not replace:
        shutil.rmtree(home / _STAGED, ignore_errors=True)
        return
    writers: dict[str, Callable[[Path], None]] = {WEIGHTS: lambda path: weights.write(module, path)}
    if state is not None:
        writers[STATE] = lambda path: _write_state(state, path)
    if carried:
        writers[CARRIED] = lambda path: safetensors.torch.save_file(carried, path)
    for left_by_a_kill in [*home.glob(".partial*"), *home.glob(f"{pieces.FOLDER}/.partial*")]:
        shutil.rmtree(left_by_a_kill, ignore_errors=True)
    try:
        home.mkdir(exist_ok=True)
        shared = _write_pieces(directory, named) if named else {}
        with atomic_write(final.with_suffix(_NEW) if exists else final) as draft:
            draft.mkdir()
            for file, write in writers.items():
                write(draft / file)
            sums = {shard: x for shard, x in staged.items() if _belongs(shard, writers)}
            version = _SHARDED_FORMAT if sums else run_folder.FORMAT
            for folder in {Path(shard).parent for shard in sums}:
                (home / _STAGED / folder).rename(draft / folder)
            shutil.rmtree(home / _STAGED, ignore_errors=True)
            manifest: dict[str, Any] = {"format": version, "frames": frames, "score": score}
            manifest |= {"format": _PIECES_FORMAT, "pieces": shared} if shared else {}
            sums |= {file: _crc32(draft / file) for file in writers}
            text = json.dumps(
                {**manifest, "weights_only": state is None, "crc32": sums, "setup": setup}
            )
            (draft / MANIFEST).write_text(text + "\n", encoding="utf-8")
        _take_up_replacements(home)
    except (OSError, UsageError, safetensors.SafetensorError) as error:
        _drop_unused_pieces(directory)
        reason = error.__cause__ or error
        raise WriteError(f"cannot write a checkpoint in {home}: {reason}") from error
    if state is not None:
        every = listed(directory)
        for old in set(every[keep:]) - set(_by_score(every)[:1]):
            _discard(old.path)
        _drop_unused_pieces(directory)


def _write_pieces(directory: Path, named: Mapping[str, Any]) -> dict[str, int]:
    """Returns the checksums of all, new or not."""
    folder, sums = directory / run_folder.CHECKPOINTS / pieces.FOLDER, stored_pieces(directory)
    folder.mkdir(exist_ok=True)
    for file, piece in named.items():
        if piece is not None:
            with atomic_write(folder / file) as draft:
                _write_state(piece, draft)
                sums[file] = _crc32(draft)
    return {file: sums[file] for file in named}


def _drop_unused_pieces(directory: Path) -> None:
    home = directory / run_folder.CHECKPOINTS
    if any(home.glob(f"*{_NEW}")):  # it is yet to be taken up, and may need them
        return
    used = stored_pieces(directory)
    for file in (home / pieces.FOLDER).glob("*.pt"):
        if file.name not in used:
            file.unlink()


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


def _read_state(path: Path) -> dict[str, Any]:
    # Mapped, since a state may be larger than memory; but Windows could not then delete it.
    return torch.load(path, "cpu", weights_only=False, mmap=os.name != "nt")


def _write_state(state: dict[str, Any], path: Path, pickle_module: Any = pickle) -> None:
    try:
        with path.open("wb") as file:
            torch.save(state, file, pickle_module)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        if pickle_module is cloudpickle:
            raise Unpicklable(error) from error
        _write_state(state, path, cloudpickle)  # a lambda or a local class has no name to go by
    except RuntimeError as error:  # torch reports a failed write as its own error
        raise error.__context__ or OSError(error) from None


def _crc32(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            total = zlib.crc32(block, total)
    return total
