"""How a user's mistake is reported."""

import difflib
import importlib
import os
from collections.abc import Iterable
from types import ModuleType


def launched(command: str) -> str:
    """A shell command, after whatever `RL_CORE_LAUNCHER` says reaches this environment."""
    return f"{os.environ.get('RL_CORE_LAUNCHER', '')} {command}".lstrip()


class UsageError(ValueError):
    """A mistake that the user can mend. The command line prints it without a traceback."""

    def __str__(self) -> str:
        pip = launched("pip install")
        return super().__str__().replace(pip, "pip install").replace("pip install", pip)


class NonFiniteError(UsageError):
    """A number was NaN or infinite, and training stopped before it reached the weights."""


class WriteError(UsageError):
    """A result could not be written. From any hook it ends the run, since it was asked for."""


def did_you_mean(name: str, candidates: Iterable[str]) -> str:
    """A sentence that names the candidate nearest to `name`, or lists them if none is near."""
    known = {candidate.lower(): candidate for candidate in sorted(candidates)}
    wanted = name.lower()[:200]
    if len(family := [repr(x) for key, x in known.items() if key.startswith(f"{wanted}-")]) > 1:
        return f"Did you mean one of {', '.join(family[:20])}?"
    near = difflib.get_close_matches(wanted, known, n=1) or [
        candidate for candidate in known if len(wanted) > 2 and wanted in candidate
    ]
    if near:
        return f"Did you mean {known[near[0]]!r}?"
    if not known:
        return "There are none to choose from."
    shown = list(known.values())[:20]
    return f"Choose from: {', '.join(shown)}{', ...' if len(known) > len(shown) else '.'}"


def import_extra(module: str, requirement: str) -> ModuleType:
    """Import an optional dependency, or say that `pip install requirement` brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise UsageError(f"{module} is not installed. Run: pip install {requirement}") from error
