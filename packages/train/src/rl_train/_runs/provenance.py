"""The files, modules and plugins that a run used: recording them, and finding them again."""

import hashlib
import itertools
import logging
import operator
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import rl_core
from rl_core import Sources, UsageError
from rl_train._recipe.imports import outdated_source, root_folder
from rl_train._recipe.origin import Origin
from rl_train._runs import trust
from rl_train._runs.run_folder import Stored

log = logging.getLogger("rl_train")
_BLOCK, _BLOCKS, _MOST_FILES = 2**20, 64, 256


def record(origin: Origin) -> dict[str, Any]:
    """Entries for `run.json`."""
    sources = origin.sources

    def listed(places: Mapping[str, Path]) -> dict[str, dict[str, str]]:
        return {
            name: {"path": os.path.normpath(place), "sha256": sha256}
            for name, place in sorted(places.items())
            if (sha256 := digest(place))
        }

    modules = listed(origin.modules)
    for name, entry in modules.items():
        if (source := outdated_source(name)) is not None:
            entry["sha256"] = hashlib.sha256(source).hexdigest()
            log.warning(
                "%s has been edited since this program imported it, so the old code runs; "
                "reload it or start the program again",
                entry["path"],
            )
    return {
        "import_path": [*map(str, sources.folders)],
        "preferred": [],
        "script": origin.script,
        "files": listed(sources.files),
        "modules": modules,
        "plugins": dict(sorted(sources.plugins.items())),
        "remembered": sources.remembered,
        "defaults": sources.defaults,
    }


def digests(info: Mapping[str, Any]) -> dict[str, str]:
    """Return the digest of each file and module in a record, by name."""
    entries = {**info["modules"], **info["files"]}
    return {name: entry["sha256"] for name, entry in entries.items()}


def changed(before: Mapping[str, str], info: Mapping[str, Any]) -> list[str]:
    """The paths of the files in a record that had other digests before."""
    entries = {**info["modules"], **info["files"]}.items()
    return [x["path"] for name, x in entries if before.get(name, x["sha256"]) != x["sha256"]]


def digest(place: Path) -> str | None:
    """The SHA-256 of a file, or of a folder's names and files; None for a pipe or what is gone.

    A model or a dataset is only sampled: 64 MiB of each file, and a folder's first 256 files.
    """
    if not (place.is_file() or place.is_dir()):
        return None
    total = hashlib.sha256()
    try:
        if place.is_file():
            return _file_digest(place)
        for file in itertools.islice(_files_under(place), _MOST_FILES):
            total.update(os.fsencode(f"{file.relative_to(place).as_posix()} {_file_digest(file)}"))
    except OSError:  # whoever needs it will say so
        return None
    return total.hexdigest()


def _files_under(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(x for x in folders if not x.startswith((".", "__pycache__")))
        paths = (Path(parent, x) for x in sorted(files) if not x.startswith("."))
        yield from (x for x in paths if x.is_file())


def _file_digest(path: Path) -> str:
    size = path.stat().st_size
    with path.open("rb") as file:
        if size <= _BLOCK * _BLOCKS:
            return hashlib.file_digest(file, "sha256").hexdigest()
        total = hashlib.sha256(str(size).encode())
        for index in range(_BLOCKS):
            file.seek(index * (size - _BLOCK) // (_BLOCKS - 1))
            total.update(file.read(_BLOCK))
        return total.hexdigest()


def origin_of(
    directory: Path, stored: Stored, decide: Callable[[Any], bool] = operator.call
) -> Origin:
    """What a record stands for, now that its run is in `directory`.

    `decide` calls a function that says whether the run is trusted, perhaps on one rank for all.
    """
    try:
        origin = _origin_of(directory.resolve(), stored.info)
    except (AttributeError, KeyError, TypeError) as error:
        raise UsageError(f"the run.json in {directory} is damaged: {error!r}") from error
    origin.sources.trusted = decide(lambda: trust.is_granted(directory) or _is_own(stored, origin))
    if not origin.sources.trusted:
        origin.modules = {}
    return origin


def _origin_of(directory: Path, info: Mapping[str, Any]) -> Origin:
    move = _Move(
        Path(info["directory"]), directory, [*{**info["files"], **info["modules"]}.values()]
    )
    files = {name: move.find(name, **entry) for name, entry in info["files"].items()}
    modules = {name: move.find(None, **entry) for name, entry in info["modules"].items()}
    modules = {name: file for name, file in modules.items() if file.is_file()}
    roots = (root_folder(name, file) for name, file in modules.items())
    sources = Sources(
        folders=[move.folder(Path(folder)) for folder in info["import_path"]],
        files=files,
        plugins={**_plugins_at_the_time(info), **info["plugins"]},
        remembered=dict(info["remembered"]),
        defaults=dict(info["defaults"]),
        tolerated=set() if info.get("tolerates_faults") else None,
    )
    return Origin(
        sources,
        preferred=list(dict.fromkeys([*map(Path, info.get("preferred", ())), *roots])),
        modules=modules,
        script=info["script"],
        fills_plain_options=info.get("fills_plain_options", False),
        any_none_is_null=info.get("any_none_is_null", False),
    )


def _is_own(stored: Stored, origin: Origin) -> bool:
    """Whether this user trained it, and any code that has moved with it is what it was."""
    recorded = stored.info["files"] | stored.info["modules"]
    places = (origin.sources.files | origin.modules).items()
    moved = {
        name: x for name, x in places if str(x) != recorded[name]["path"] and x.suffix == ".py"
    }
    if not trust.is_own(trust.code_of(*stored)):
        return False
    edited = [place for name, place in moved.items() if digest(place) != recorded[name]["sha256"]]
    for place in edited[:1]:
        log.warning(
            "%s has moved with the run and changed, so the run is taken for another's", place
        )
    return not edited


def _plugins_at_the_time(info: Mapping[str, Any]) -> dict[str, str]:
    """Where several plugins offer a name now, find the one that offered it when the run began."""
    offers = [(f"{x.kind} {x.name}", p.name) for p in rl_core.list_plugins() for x in p.components]
    earlier = [(key, plugin) for key, plugin in offers if plugin in info.get("versions", {})]
    now, then = Counter(key for key, _ in offers), Counter(key for key, _ in earlier)
    return {key: plugin for key, plugin in earlier if now[key] > then[key] == 1}


class _Move:
    """A run's folder that may have been moved or copied, alone or with its project."""

    def __init__(self, old: Path, new: Path, files: list[dict[str, str]]) -> None:
        self.old, self.new = old, new
        self._came_along: list[Path] = []
        # A copy of a project is made to be edited, but a run that moved away left its files. That
        # is decided for all of them at once, since one file imports those beside it.
        self._left_its_files = not old.exists() and any(
            len(there := self._places(Path(x["path"]))) > 1 and digest(there[0]) != x["sha256"]
            for x in files
        )

    def find(self, name: str | None, path: str, sha256: str) -> Path:
        """A recorded file's place now, or its old one if it is nowhere to be found."""
        old = Path(path)
        alongside = self._alongside(old)
        there = self._places(old)
        if self._left_its_files:
            there.reverse()
        if len(there) > 1 and digest(old) != digest(alongside):
            log.warning("the run was in %s; it now uses %s and not %s", self.old, *there)
        if not there and name is not None and digest(Path(name)) == sha256:
            return Path(name).absolute()
        if there[:1] == [alongside]:
            self._came_along.append(old)
        return there[0] if there else old

    def folder(self, old: Path) -> Path:
        """Return a folder's place now. It follows its files, so `find` those first."""
        came_along = not old.exists() or any(x.is_relative_to(old) for x in self._came_along)
        return self._alongside(old) if came_along else old

    def _places(self, old: Path) -> list[Path]:
        return [place for place in dict.fromkeys([self._alongside(old), old]) if place.exists()]

    def _alongside(self, old: Path) -> Path:
        if old.anchor != self.old.anchor:  # another drive, or a path from another system
            return old
        return Path(os.path.normpath(self.new / os.path.relpath(old, self.old)))
