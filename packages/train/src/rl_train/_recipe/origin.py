"""Where the code that a recipe names is found, and by what name a class or function can be."""

import ast
import contextlib
import inspect
import operator
import sys
import traceback
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import rl_core
from rl_core import Sources, UsageError
from rl_train._recipe import imports


@dataclass
class Origin:
    """A run's own code and data, and the script that started it, if it names that."""

    sources: Sources = field(default_factory=Sources)
    preferred: list[Path] = field(default_factory=list)
    """The folders whose modules are meant, even where the import path has others of their names."""
    modules: dict[str, Path] = field(default_factory=dict)
    """The user's own modules that the run used before."""
    script: str | None = None
    fills_plain_options: bool = False
    """Whether a parameter is filled by its name even if it has a plain default."""
    any_none_is_null: bool = False
    """Whether "none" stands for None even in an option of no declared type."""
    tuned: dict[str, dict[str, Any]] = field(default_factory=dict)
    """A new run's defaults for its env, by table."""
    script_names: list[tuple[object, str]] = field(default_factory=list)
    """The script's classes and functions, so that copies in another process keep their names."""
    _known_before: Collection[str] = ()

    def load(self, kind: str, name: str) -> Any:
        """`rl_core.load`, from these sources."""
        with self.sources.in_use():
            return rl_core.load(kind, name)

    def make_importable(self) -> Callable[[], None]:
        """Put the folders on the import path, and let pickles find the script's classes.

        Returns a function that undoes this.
        """
        with contextlib.ExitStack() as undo:
            if self.sources.trusted:
                undo.callback(imports.add_to_path(self.sources.folders, self.preferred))
            else:  # even a library's optional import could find a module there
                undo.callback(imports.add_to_path([*{*self.sources.homes.values()}], ()))
            imports.refuse_shadowed_modules(self.modules)
            self._known_before = set(sys.modules)
            main = vars(sys.modules["__main__"])
            if self.script is not None and "__getattr__" not in main:
                # They were pickled as `__main__.Name`, and now another program may be main.
                main["__getattr__"] = self._from_script
                undo.callback(main.pop, "__getattr__")
            return undo.pop_all().close

    def note_modules(self, names: Collection[str]) -> None:
        """Once all is built, find the user's own modules among a recipe's names and files."""
        with self.sources.in_use():
            for name in (x for x in names if x.endswith(".py") and x not in self.sources.files):
                rl_core.find_file(name)  # a class from it was given as an object
        files = [x for x in self.sources.files.values() if x.suffix == ".py"]
        loaded = [file.resolve().name.replace(".", "_") for file in files]
        found = imports.modules_in_use(
            [*names, *loaded, *["__main__"] * (self.script in names)], self._known_before
        )
        self.modules = {name: x for name, x in found.items() if name not in [*loaded, "__main__"]}

    def _from_script(self, name: str) -> Any:
        with contextlib.suppress(UsageError):
            if not name.startswith("__"):
                return self.load("object", f"{self.script}:{name}")
        raise AttributeError(f"module '__main__' has no attribute {name!r}")

    def name(self, target: object) -> str | None:
        """What `load` would find `target` by in another process, or None. It notes the folder."""
        if not (inspect.isclass(target) or inspect.isfunction(target) or inspect.isbuiltin(target)):
            return None
        for known, name in self.script_names:
            if known is target:
                return name
        module, attribute = sys.modules.get(target.__module__), target.__qualname__
        if module is None or _find(module, attribute) is not target:
            return None  # a lambda, or defined inside a function
        source = module.__name__
        if source == "__main__":
            if not _can_import_main(attribute.partition(".")[0]):
                return None
            source = module.__spec__.name if module.__spec__ else source
        if file := getattr(module, "__file__", None):
            source = self._note_file(source, Path(file).absolute())
        elif source not in sys.builtin_module_names:
            return None
        if module.__name__ == "__main__":
            self.script = source
            self.script_names.append((target, f"{source}:{attribute}"))
            return f"{source}:{attribute}"
        parts = source.split(".")  # the shortest path is the public one, and outlasts a move
        packages = (".".join(parts[:length]) for length in range(1, len(parts)))
        public = (x for x in packages if _find(sys.modules.get(x), attribute) is target)
        return f"{next(public, source)}:{attribute}"

    def _note_file(self, module: str, file: Path) -> str:
        """The module's name if that leads to its file, or else the file's."""
        place = file.parent if file.stem == "__init__" else file.with_suffix("")
        parts = tuple(module.split("."))
        if imports.is_installed(file):
            return module
        by_name = place.parts[-len(parts) :] == parts
        folder, folders = place.parents[len(parts) - 1 if by_name else 0], self.sources.folders
        if folder not in folders:
            folders.append(folder)
        if by_name:
            return module
        first = next(x for x in folders if (x / file.name).is_file() or x == folder)
        return file.name if first == folder else str(file)


def _find(module: ModuleType | None, attribute: str) -> object:
    try:
        return operator.attrgetter(attribute)(module)
    except AttributeError:
        return None


def _can_import_main(name: str) -> bool:
    """Whether importing the running script would define `name` without training all over again.

    That is so if it defines `name` at its top level, and has reached us from under
    `if __name__ == "__main__":`.
    """
    main = sys.modules["__main__"]
    frames = traceback.walk_stack(inspect.currentframe())
    lines = [
        line
        for frame, line in frames
        if frame.f_globals is vars(main) and frame.f_code.co_name == "<module>"
    ]
    file = Path(getattr(main, "__file__", ""))
    if not lines or file.suffix != ".py" or not file.is_file():
        return False
    body = ast.parse(file.read_bytes()).body
    defined = any(isinstance(x, ast.ClassDef | ast.FunctionDef) and x.name == name for x in body)
    return defined and any(
        isinstance(x, ast.If)
        and ast.unparse(x.test) == "__name__ == '__main__'"
        and x.lineno <= lines[-1] <= (x.body[-1].end_lineno or 0)
        for x in body
    )
