"""A pickle names the module of each class in it, so a module that has moved must still import."""

import importlib
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType


def keep_old_paths(package: str, moved: Mapping[str, str]) -> None:
    """Let old pickles and checkpoints load after a package's modules have moved.

    Call it from the package's `__init__`. It imports nothing until an old path is asked for.

    Args:
        package: The package's name.
        moved: Each old module's new name, both relative to the package. For a module that was
            split, give the new names with spaces between them.
    """
    sys.meta_path.append(_OldPaths(package, moved))


class _OldPaths:
    """An import finder and loader, whose modules hold the contents of their successors."""

    def __init__(self, package: str, moved: Mapping[str, str]) -> None:
        self.homes = {
            f"{package}.{old}": [f"{package}.{name}" for name in new.split()]
            for old, new in moved.items()
        }

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in self.homes else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        for home in self.homes[module.__name__]:
            for name, value in vars(importlib.import_module(home)).items():
                if not name.startswith("__"):
                    setattr(module, name, value)
