"""Which runs may run their code, and which pickles may be loaded.

As Jupyter does for notebooks, a list in the user's home has the digests of what this user has
written or has chosen to trust. Nothing inside a run's folder can make it trusted.
"""

import hashlib
import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rl_core import UsageError
from rl_train._recipe import secrets, tree

log = logging.getLogger("rl_train")
ADVICE = "If you trust whoever trained it, open it once with --trust, or trust=True"
# A run's "id" is random, so that nobody can make up a run that passes for one of this user's.
_PLACES = ("id", "directory", "import_path", "preferred", "script", "files", "modules")
_KEYS_OF_CODE = (".id", ".dataset", ".trust_remote_code")  # whose values need have no colon
_unsaved: set[str] = set()  # the digests that could not be added to the list


class Untrusted(UsageError):
    """A pickle is neither this user's own, nor in a run that they have trusted."""


def note_own(content: bytes) -> None:
    """Add what this user's training has written to the list."""
    digest, file = _entry(content)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("a", encoding="ascii") as lines:
            lines.write(f"{digest}\n")
    except OSError as error:
        if not _unsaved:
            log.warning(
                "cannot write %s (%s), so reopening this run may need --trust; RL_CORE_HOME "
                "names another folder",
                file.parent,
                error.strerror,
            )
        _unsaved.add(digest)


def is_own(content: bytes) -> bool:
    digest, file = _entry(content)
    return digest in _unsaved or (os.access(file, os.R_OK) and digest.encode() in file.read_bytes())


def _entry(content: bytes) -> tuple[str, Path]:
    """The digest, and the file that would list it."""
    digest = hashlib.sha256(content).hexdigest()
    home = Path(os.environ.get("RL_CORE_HOME") or os.path.expanduser("~/.rl-core"))  # noqa: PTH111
    return digest, home / "trusted" / digest[:2]


def code_of(recipe: Mapping[str, Any], info: Mapping[str, Any]) -> bytes:
    """All in a run that says which code it runs. The rest of its recipe may be edited freely."""
    places = {key: info.get(key) for key in _PLACES}
    names = sorted(name for name in tree.names(recipe) if ":" in name)
    values = {key: x for key, x in tree.flat(recipe).items() if key.endswith(_KEYS_OF_CODE)}
    found = [places, names, values, sorted(name for _, name in secrets.variables(recipe))]
    return json.dumps(found, sort_keys=True, default=str).encode()


def grant(directory: Path) -> None:
    """Trust all that this folder holds, for as long as its recipe and `run.json` stay the same."""
    if not is_granted(directory):
        note_own(_identity(directory))


def is_granted(directory: Path) -> bool:
    return is_own(_identity(directory))


def _identity(directory: Path) -> bytes:
    texts = ((directory / name).read_bytes() for name in ("run.json", "recipe.toml"))
    return b"\0".join([os.fsencode(directory.resolve()), *texts])


def require(content: bytes, directory: Path, what: object) -> None:
    """Raise `Untrusted` unless this content of a run's folder may run code."""
    if not (is_own(content) or is_granted(directory)):
        raise Untrusted(f"{what} may run code, and you did not train this run. {ADVICE}.")
