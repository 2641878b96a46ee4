"""Finding, verifying and reading the checkpoints in `checkpoints/<frames>/`."""

import io
import json
import logging
import os
import pickle
import tomllib
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
import torch
from torch import Tensor, nn

from rl_core import Sources, UsageError, did_you_mean, distributed, load
from rl_train._recipe import tree
from rl_train._recipe.settings import Arrangement
from rl_train._runs import migrations, pieces, plain, run_folder, shards, trust, weights
from rl_train._runs.changes import setup_of

log = logging.getLogger("rl_train")
MANIFEST, WEIGHTS, STATE = "checkpoint.json", "weights.safetensors", "state.pt"
CARRIED = "carried.safetensors"  # what was learnt besides the weights
NEW = ".new"  # the suffix of one that is about to replace another
SIMULATOR, OBJECTS = "simulator", "objects"  # what is pickled: of the envs, and of all else
_UNTRUSTED_SIMULATOR = "its pickled simulator is not your own, and is loaded only with --trust"
_ATTEMPTS = 100  # at reading a checkpoint that its run may be about to drop
# How an env's copies are run and watched, which leaves its task as it is.
_INCIDENTAL = {x.name for x in fields(Arrangement)} - {"transforms"}
_INCIDENTAL |= {"vectorization_mode", "info_keys", "render_mode"}
_T = TypeVar("_T")


class Damaged(Exception):
    """A checkpoint's files are not what was written."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    @property
    def frames(self) -> int:
        return int(self.path.name)

    @property
    def run(self) -> Path:
        return self.path.parents[1]

    def manifest(self) -> dict[str, Any]:
        try:
            manifest = json.loads((self.path / MANIFEST).read_bytes())
            version, _ = int(manifest["format"]), dict(manifest.get("crc32", {}))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise Damaged(f"{MANIFEST} cannot be read") from error
        migrations.refuse_newer(self.path, version, migrations.CHECKPOINT_FORMAT)
        return migrations.upgrade_manifest(manifest, lambda: setup_of(run_folder.read(self.run)))

    def upgrade(self) -> None:
        """Write down what its manifest takes from its run, whose recipe is about to change."""
        file = self.path / MANIFEST
        if self.setup and "setup" not in json.loads(file.read_bytes()):
            run_folder.write_whole(file, json.dumps(self.manifest()) + "\n")

    def verify(self, *files: str) -> None:
        """Raise `Damaged` unless these files, and those that belong with them, are intact."""
        manifest = self.manifest()
        sums = manifest.get("crc32", {})
        wanted = [*files, *(file for file in sums if is_shard_of(file, files))]
        if WEIGHTS in files and CARRIED in sums:
            wanted.append(CARRIED)
        if STATE in files:
            shared = {f"../{pieces.FOLDER}/{file}": x for file, x in manifest["pieces"].items()}
            wanted += [*shared, *(file for file in sums if file.startswith(OBJECTS))]
            sums |= shared
        for file in wanted:
            try:
                if crc32(self.path / file) != sums.get(file):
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
    def setup(self) -> dict[str, Any]:
        """How it was trained; empty if its manifest is damaged."""
        return self.summary("setup") or {}

    @property
    def task(self) -> str | None:
        """What its score was earned in; None if its manifest is damaged."""
        return task_of(setup) if (setup := self.setup) else None

    def added_layers(self) -> dict[str, Any]:
        """How its networks had grown. That may name classes, which are then imported."""
        layers = self.setup.get("layers", {})
        names = {x for key, x in tree.flat(layers).items() if key.endswith(".class") and x}
        try:
            with Sources(trusted=False).in_use():
                for name in names:
                    load("layer", name)
        except UsageError:
            trust.require(json.dumps(layers).encode(), self.run, f"a layer added in {self.path}")
        return layers

    def load_weights(self, module: nn.Module, choose: weights.Choose = dict) -> None:
        try:
            weights.load(module, self.path / WEIGHTS, self._read_extra_state, choose)
        except (RuntimeError, safetensors.SafetensorError) as error:
            raise UsageError(
                f"the weights in {self.path} do not fit the recipe: {error}"
            ) from error

    def _read_extra_state(self, data: bytes) -> dict[str, Any]:
        try:
            with torch.serialization.safe_globals(migrations.SAFE_CLASSES):
                return torch.load(io.BytesIO(data), "cpu", weights_only=True)
        except pickle.UnpicklingError:
            trust.require(data, self.run, f"the module's extra state in {self.path}")
            return plain.unpickled(data)

    def load_carried(self) -> dict[str, Tensor]:
        """Load what was learnt besides the weights. Verifying the weights verifies this too."""
        if CARRIED not in self.manifest().get("crc32", {}):
            return {}
        return safetensors.torch.load_file(self.path / CARRIED)

    def load_states(self, columns: int) -> list[dict[str, Any]]:
        """Each rank's plain state. Under "pickles" are its pickled files that may be loaded.

        A state whose simulator cannot be has the reason under "lost".

        Args:
            columns: How many numbers are kept of an open episode.
        """
        granted, version = trust.is_granted(self.run), self.manifest()["format"]
        folder = self.path.parent / pieces.FOLDER
        try:
            first = _read_state(self.path / STATE, granted)
            if self.manifest()["pieces"]:
                first = pieces.put_back(first, lambda file: _read_state(folder / file, granted))
            states = [first, *first.pop("ranks", [])]
            states = [migrations.upgrade_state(x, version, columns, granted) for x in states]
        except pickle.UnpicklingError as error:
            raise trust.Untrusted(
                f"{self.path / STATE} holds objects that may run code. {trust.ADVICE}."
            ) from error
        except (ImportError, AttributeError) as error:
            raise UsageError(f"{self.path / STATE} needs code that is gone: {error}") from error
        for rank, state in enumerate(states):
            episodes = [state["components"].get(name) for name in ("env", "collector")]
            kinds, state["pickles"], state["lost"] = state["pickles"], {}, None
            if not granted and plain.holds_bytes(episodes):
                state["lost"] = _UNTRUSTED_SIMULATOR
            for kind in kinds:
                try:
                    state["pickles"][kind] = self._read_pickle(pickle_file(kind, rank))
                except (Damaged, trust.Untrusted) as error:
                    if kind != SIMULATOR:
                        raise
                    state["lost"] = str(error) if type(error) is Damaged else _UNTRUSTED_SIMULATOR
        return states

    def _read_pickle(self, file: str) -> bytes:
        self.verify(file)
        trust.require(data := (self.path / file).read_bytes(), self.run, self.path / file)
        return data

    def with_shards(self, state: dict[str, Any], module: nn.Module) -> dict[str, Any]:
        """A rank's state with its sharded tensors, which are whole unless the module has shards."""
        like = next(filter(distributed.is_sharded, module.parameters()), None)
        return shards.put_back(state, (self.path / STATE).with_suffix(""), like)


def pickle_file(kind: str, rank: int) -> str:
    return f"{kind}-{rank}.pkl" if rank else f"{kind}.pkl"


def is_shard_of(shard: str, files: Iterable[str]) -> bool:
    return any(shard.startswith(f"{Path(file).stem}/") for file in files)


def listed(directory: Path) -> list[Checkpoint]:
    """A run's checkpoints, newest first."""
    folders = [x for x in (directory / run_folder.CHECKPOINTS).glob("*") if x.name.isdecimal()]
    return sorted(map(Checkpoint, folders), key=lambda x: x.frames, reverse=True)


def task_of(setup: Mapping[str, Any]) -> str:
    """The options and files of a run's envs, as text. Only scores in the same task compare."""
    recipe = tomllib.loads(setup["recipe"])
    options = tree.flat({x: recipe[x] for x in ("env", "eval_env", "eval_opponent") if x in recipe})
    task = {key: x for key, x in options.items() if key.partition(".")[2] not in _INCIDENTAL}
    files = {name: setup["digests"].get(name) for name in tree.names(task)}
    return json.dumps([task, files], sort_keys=True, default=str)


def by_score(checkpoints: list[Checkpoint], task: str | None) -> list[Checkpoint]:
    """List the checkpoints that have a score in this task, best first."""
    of_task = (x for x in checkpoints if x.task == task)
    scores = {x: score for x in of_task if (score := x.summary("score")) is not None}
    evaluated = [x.setup.get("evaluated") for x in scores]
    # A return of training does not compare with an evaluation's, so the newest one's kind decides.
    alike = [x for x, kind in zip(scores, evaluated, strict=True) if kind == evaluated[0]]
    return sorted(alike, key=scores.__getitem__, reverse=True)  # newest among equals


def best_evaluation(directory: Path, task: str) -> float | None:
    evaluated = [x for x in listed(directory) if x.setup.get("evaluated")]
    return next((x.summary("score") for x in by_score(evaluated, task)), None)


def intact(candidates: list[Checkpoint], *files: str) -> Iterator[Checkpoint]:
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
        except (UsageError, OSError, Damaged):
            if _contents(home) == before and not any(home.glob(f"*{NEW}")):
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
    task = next(filter(None, (x.task for x in every)), None)
    choices = {"last": every, "best": by_score(every, task) or every}
    choices |= {str(x.frames): [x] for x in every}
    name = str(which).lstrip("0") or "0"
    if name not in choices:
        hint = did_you_mean(name, choices) if name.isalpha() else f"It has {', '.join(choices)}."
        raise UsageError(f"{directory} has no checkpoint {which!r}. {hint}")
    return choices[name]


def for_weights(directory: Path, which: str | int) -> Checkpoint:
    """The first of those whose weights are whole."""
    for checkpoint in intact(named(directory, which), WEIGHTS):
        return checkpoint
    raise UsageError(f"{directory} has no checkpoint {which!r} that is whole")


def _read_state(path: Path, trusted: bool) -> dict[str, Any]:
    # Mapped, since a state may be larger than memory; but Windows could not then delete it.
    with torch.serialization.safe_globals(migrations.SAFE_CLASSES):
        return torch.load(path, "cpu", weights_only=not trusted, mmap=os.name != "nt")


def crc32(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            total = zlib.crc32(block, total)
    return total
