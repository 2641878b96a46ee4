"""Writing and dropping checkpoints, each of which appears whole or not at all."""

import functools
import json
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from rl_core import UsageError, WriteError, atomic_write, distributed
from rl_train._runs import pieces, run_folder, shards, trust, weights
from rl_train._runs.checkpoints import (
    CARRIED,
    MANIFEST,
    NEW,
    STATE,
    WEIGHTS,
    Checkpoint,
    by_score,
    crc32,
    intact,
    is_shard_of,
    listed,
    pickle_file,
)
from rl_train._runs.migrations import CHECKPOINT_FORMAT

_STAGED = ".shards"


def for_resuming(directory: Path) -> Checkpoint | None:
    """The newest whole checkpoint."""
    _take_up_replacements(directory / run_folder.CHECKPOINTS)
    candidates = [x for x in listed(directory) if not x.summary("weights_only")]
    chosen = next(intact(candidates, WEIGHTS, STATE), None)
    if candidates and chosen is None:
        raise UsageError(
            f"every checkpoint in {directory} is damaged; to start the run again, move "
            f"{directory / run_folder.CHECKPOINTS} away"
        )
    return chosen


def set_aside_later(directory: Path, frames: int | None) -> None:
    """Rename the checkpoints after a resumed one, or all, since the run will pass them again."""
    for newer in (x for x in listed(directory) if frames is None or x.frames > frames):
        aside = newer.path.with_suffix(".skipped")
        shutil.rmtree(aside, ignore_errors=True)
        newer.path.rename(aside)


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
    sums = {x.relative_to(folder).as_posix(): crc32(x) for x in mine}
    return {name: x for own in distributed.all_gather(sums) for name, x in own.items()}


def save(
    directory: Path,
    frames: int,
    module: nn.Module,
    states: list[dict[str, Any]],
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
    """Write a checkpoint, and then drop those that are neither among the last nor a task's best.

    One that is already there for these frames is left, unless `replace` is set. After a
    `WriteError`, the earlier ones are as they were. One with a `name` is apart from all others.
    `states` has each rank's, as `Checkpoint.load_states` gives them, or none for the weights alone.
    `named` has their pieces by file, with None for those that are stored already.
    """
    home = directory / run_folder.CHECKPOINTS
    final = home / (name or f"{frames:012}")
    exists = final.exists()
    if exists and not replace:
        shutil.rmtree(home / _STAGED, ignore_errors=True)
        return
    writers: dict[str, Callable[[Path], None]] = {WEIGHTS: lambda path: weights.write(module, path)}
    for rank, state in enumerate(states):
        for kind, data in state["pickles"].items():
            writers[pickle_file(kind, rank)] = functools.partial(_write_pickle, data)
    if states:
        first, *others = (state | {"pickles": [*state["pickles"]]} for state in states)
        writers[STATE] = functools.partial(_write_state, first | {"ranks": others})
    if setup["layers"]:
        trust.note_own(json.dumps(setup["layers"]).encode())
    if carried:
        writers[CARRIED] = lambda path: safetensors.torch.save_file(carried, path)
    for left_by_a_kill in [*home.glob(".partial*"), *home.glob(f"{pieces.FOLDER}/.partial*")]:
        shutil.rmtree(left_by_a_kill, ignore_errors=True)
    try:
        home.mkdir(exist_ok=True)
        shared = _write_pieces(directory, named) if named else {}
        with atomic_write(final.with_suffix(NEW) if exists else final) as draft:
            draft.mkdir()
            for file, write in writers.items():
                write(draft / file)
            sums = {shard: x for shard, x in staged.items() if is_shard_of(shard, writers)}
            for folder in {Path(shard).parent for shard in sums}:
                (home / _STAGED / folder).rename(draft / folder)
            shutil.rmtree(home / _STAGED, ignore_errors=True)
            sums |= {file: crc32(draft / file) for file in writers}
            summary = {"frames": frames, "score": score, "weights_only": not states}
            files = {"crc32": sums, "pieces": shared}
            text = json.dumps({"format": CHECKPOINT_FORMAT, **summary, **files, "setup": setup})
            (draft / MANIFEST).write_text(text + "\n", encoding="utf-8")
        _take_up_replacements(home)
    except (OSError, UsageError, safetensors.SafetensorError) as error:
        _drop_unused_pieces(directory)
        reason = error.__cause__ or error
        raise WriteError(f"cannot write a checkpoint in {home}: {reason}") from error
    if states:
        every = listed(directory)
        tasks = {x.task for x in every}
        best = {x for task in tasks for x in by_score(every, task)[:1]}
        for old in set(every[keep:]) - best:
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
                sums[file] = crc32(draft)
    return {file: sums[file] for file in named}


def _drop_unused_pieces(directory: Path) -> None:
    home = directory / run_folder.CHECKPOINTS
    if any(home.glob(f"*{NEW}")):  # it is yet to be taken up, and may need them
        return
    used = stored_pieces(directory)
    for file in (home / pieces.FOLDER).glob("*.pt"):
        if file.name not in used:
            file.unlink()


def _take_up_replacements(home: Path) -> None:
    """A folder cannot replace another in one move, so after a kill this finishes the job."""
    for new in home.glob(f"*{NEW}"):
        if (old := new.with_suffix("")).exists():
            _discard(old)
        new.rename(old)


def _discard(checkpoint: Path) -> None:
    """Delete a checkpoint. It is renamed first, so that it is never half there."""
    aside = checkpoint.with_name(".partial")
    shutil.rmtree(aside, ignore_errors=True)
    shutil.rmtree(checkpoint.rename(aside), ignore_errors=True)


def _write_pickle(data: bytes, path: Path) -> None:
    path.write_bytes(data)
    trust.note_own(data)


def _write_state(state: dict[str, Any], path: Path) -> None:
    try:
        with path.open("wb") as file:
            torch.save(state, file)
    except RuntimeError as error:  # torch reports a failed write as its own error
        raise error.__context__ or OSError(error) from None
