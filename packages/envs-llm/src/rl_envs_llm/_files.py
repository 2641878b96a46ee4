"""Finding a user's files."""

import os
import sys
from pathlib import Path


def locate(name: str | os.PathLike[str]) -> Path | None:
    """A file or folder, looked for where a recipe's own modules are.

    That is the current folder and then the import path, to whose end a run adds the folder of
    its recipe and the one in which it was started.
    """
    path = Path(name).expanduser()
    folders = [entry for entry in reversed(sys.path) if not Path(entry).is_relative_to(sys.prefix)]
    places = [path, *(Path(folder, path) for folder in folders)]
    return next((place for place in places if os.path.exists(place)), None)  # noqa: PTH110
