"""Which files and plugins the names in a recipe stand for."""

import contextlib
import contextvars
import logging
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from rl_core._errors import UsageError

_T = TypeVar("_T")
_IN_USE = contextvars.ContextVar["Sources"]("sources")


@dataclass(kw_only=True)
class Sources:
    """What `find_file`, `load` and `remember` answer in one run. A runner stores and restores it.

    Each answer is noted the first time that it is given, and holds from then on.

    Args:
        folders: Where to look for a file, in order.
        homes: For some names, a folder to look in before those.
        files: The file or folder that each name stands for.
        plugins: The plugin that each component comes from, under "kind name".
        remembered: The values that were given to `remember`.
        defaults: The run's own for some classes, under `name_of` each: those that were tuned for
            its env, or that held when it began. `checked` gives them to the constructor.
        tolerated: The kinds of fault that `refuse` has warned of; or None, if it is to raise them.
        trusted: Whether the recipe may run code. If not, only the names in `homes` may, since the
            user typed those.
    """

    folders: list[Path] = field(default_factory=list)
    homes: dict[str, Path] = field(default_factory=dict)
    files: dict[str, Path] = field(default_factory=dict)
    plugins: dict[str, str] = field(default_factory=dict)
    remembered: dict[str, Any] = field(default_factory=dict)
    defaults: dict[str, dict[str, Any]] = field(default_factory=dict)
    tolerated: set[str] | None = None
    trusted: bool = True

    @staticmethod
    def name_of(definition: Any) -> str:
        """A class's name as "package.Class", given itself or one of its methods."""
        names = definition.__module__, definition.__qualname__
        return ".".join(name.partition(".")[0] for name in names)

    @staticmethod
    def current() -> "Sources":
        """Return the run's. Outside a run, they look in the current folder and keep nothing."""
        return _IN_USE.get(None) or Sources(folders=[Path()])

    def locate(self, name: str) -> Path | None:
        """Look for a file or folder as a new run does, without noting the answer."""
        home = [self.homes[name]] if name in self.homes else []
        folders = *home, *self.folders, *_script_folder()
        places = (folder / Path(name).expanduser() for folder in folders)
        return next(filter(os.path.exists, places), None)  # `Path.exists` raises on a long name

    def defaults_of(self, definition: Any) -> dict[str, Any]:
        """Return the run's own defaults for a class, given itself or one of its methods."""
        return self.defaults.get(self.name_of(definition), {})

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Answer from these sources inside the block."""
        token = _IN_USE.set(self)
        try:
            yield
        finally:
            _IN_USE.reset(token)


def run_defaults(definition: Any) -> dict[str, Any]:
    """`defaults_of` in the present run, if there is one."""
    return sources.defaults_of(definition) if (sources := _IN_USE.get(None)) else {}


def find_file(name: str | os.PathLike[str]) -> Path | None:
    """A file or folder that a recipe names; or None. The run records it, with a digest.

    A new run looks beside its recipe, in the current folder, and beside the running script. One
    that is reopened, from wherever, takes the same file again.
    """
    sources, key = Sources.current(), os.fspath(name)
    if key not in sources.files:
        place = sources.locate(key)
        return place and sources.files.setdefault(key, place)
    if not sources.files[key].exists():
        raise UsageError(f"this run uses {sources.files[key]}, which is no longer there")
    return sources.files[key]


def _script_folder() -> list[Path]:
    main = sys.modules["__main__"]
    file = getattr(main, "__file__", None)
    if file is None or main.__spec__ is not None or Path(file).is_relative_to(sys.prefix):
        return []  # a notebook, `python -m`, or an installed command
    return [Path(file).parent]


def require_trust(name: str) -> None:
    """Raise `UsageError` if the recipe that has this name for some code is someone else's run.

    `load` calls it for a user's file or module. Call it before you import such a name yourself.
    """
    sources = Sources.current()
    if not sources.trusted and name not in sources.homes:
        raise UsageError(
            f"this run needs {name!r}, and can run no code or read no variables, since you did not "
            "train it. If you trust whoever did, open it once with --trust, or trust=True."
        )


def remember(name: str, value: _T) -> _T:
    """The value that `name` was first given in this run, however often that is reopened.

    It is for a choice that a component makes from its data when it is built, and must keep to if
    the data changes. The value must be one that JSON gives back. Outside a run, it is returned.
    """
    return Sources.current().remembered.setdefault(name, value)


def refuse(fault: str) -> None:
    """Raise `UsageError` for a fault with which a run would learn the wrong thing.

    A stored run from before such faults were refused must still open and go on. It gets a warning.
    """
    tolerated = Sources.current().tolerated
    if tolerated is None:
        raise UsageError(fault)
    kind = re.sub(r"\d+", "", fault)  # so that a fault in every row of a file is told once
    if kind not in tolerated:
        tolerated.add(kind)
        logging.getLogger("rl_core").warning("%s. A new run would be refused for this.", fault)
