"""Components in a user's own file or module, named as `file.py:Name` or `module:Name`."""

import importlib
import operator
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from rl_core._errors import UsageError, did_you_mean
from rl_core._sources import find_file


def load_user_code(name: str) -> Any:
    source, _, attribute = name.rpartition(":")
    file = Path(source).expanduser()
    if source.endswith(".py"):
        file = find_file(file) or file
    if source.endswith(".py") and not file.is_file():
        near = [str(other) for other in file.parent.glob("*.py")]
        hint = f" {did_you_mean(source, near)}" if near else ""
        raise UsageError(f"there is no file {source}.{hint}")
    try:
        module = _import_file(file) if source.endswith(".py") else importlib.import_module(source)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {x.lineno}" for x in frames if Path(x.filename) == file.resolve()]
        raise UsageError(
            f"cannot import {source}{''.join(lines[-1:])}: {type(error).__name__}: {error}"
        ) from error
    try:
        return operator.attrgetter(attribute)(module)
    except AttributeError:
        own = [
            k for k, x in vars(module).items() if getattr(x, "__module__", "") == module.__name__
        ]
        raise UsageError(f"{source} has no {attribute!r}. {did_you_mean(attribute, own)}") from None


def _import_file(file: Path) -> ModuleType:
    """Import `env.py` as `env_py`, which shadows no module and stays the same for a checkpoint."""
    file = file.resolve()
    name, origin = file.name.replace(".", "_"), (file, file.read_bytes())
    if getattr(sys.modules.get(name), "__origin__", None) != origin:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(file)
        prefixes = (sys.prefix, sys.base_prefix)
        installed = [index for index, entry in enumerate(sys.path) if entry.startswith(prefixes)]
        # The files beside it come after what is installed, and before a run's other folders.
        sys.path.insert(installed[-1] + 1, beside := str(file.parent))
        try:
            exec(compile(origin[1], file, "exec"), vars(module))
        finally:
            sys.path[:] = [entry for entry in sys.path if entry is not beside]
        vars(module)["__origin__"] = origin
    return sys.modules[name]
