"""Finding and reading the files that users name."""

import codecs
import os
import re
import sys
from pathlib import Path

from rl_core._errors import UsageError

_MARKS = {  # UTF-32's marks start with UTF-16's, so they come first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def find_file(name: str | os.PathLike[str]) -> Path | None:
    """A file or folder that a recipe names, wherever the run is resumed from; or None.

    It is looked for in the current folder and then on the import path, to whose end a run adds
    the folder of its recipe and the one in which it was started.
    """
    path = Path(name).expanduser()
    folders = [entry for entry in reversed(sys.path) if not Path(entry).is_relative_to(sys.prefix)]
    places = [path, *(Path(folder, path) for folder in folders)]
    return next((place for place in places if os.path.exists(place)), None)  # noqa: PTH110


def read_text(path: str | os.PathLike[str], *, max_bytes: int) -> str:
    """A text file, in whichever encoding an editor saved it, with line feeds to end its lines."""
    try:
        with Path(path).open("rb") as file:
            too_large = os.fstat(file.fileno()).st_size > max_bytes
            data = b"" if too_large else file.read(max_bytes + 1)  # a pipe has no size
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    if too_large or len(data) > max_bytes:
        raise UsageError(f"{path} is larger than {max_bytes:,} bytes, which is the limit")
    text = re.sub("\r+\n?", "\n", _decode(data, path)).rstrip("\x1a\0")
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n")  # joined files keep their marks


def _decode(data: bytes, name: object) -> str:
    encoding = next((found for mark, found in _MARKS.items() if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and b"\0" in data[:2]:  # UTF-16 with no mark, starting in ASCII
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        # What Windows calls ANSI. In its other code pages, whole words lie outside ASCII.
        western = not re.search(b"[\x80-\xff]{4}|[\x81\x8d\x8f\x90\x9d]", data)
        if encoding == "utf-8" and western and data.decode(errors="ignore").isascii():
            return data.decode("cp1252")
        line = data[: error.start].decode(encoding, "ignore").count("\n") + 1
        raise UsageError(
            f"line {line} of {name} is not valid {encoding}; save the file as UTF-8"
        ) from None
