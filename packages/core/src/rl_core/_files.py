"""Reading the files that users name, and writing files whole."""

import contextlib
import json
import os
import re
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rl_core._errors import UsageError, WriteError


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
    encoding = json.detect_encoding(data)  # UTF-8, -16 or -32, with or without a byte order mark
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        # Windows-1252 decodes almost anything. Damaged UTF-8 must not pass for it, and nor must
        # other code pages, in which whole words lie outside ASCII.
        western = not re.search(b"[\x80-\xff]{4}|[\x81\x8d\x8f\x90\x9d]", data)
        if encoding == "utf-8" and western and data.decode(errors="ignore").isascii():
            return data.decode("cp1252")
        line = data[: error.start].decode(encoding, "ignore").count("\n") + 1
        raise UsageError(
            f"line {line} of {name} is not valid {encoding}; save the file as UTF-8"
        ) from None


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a path at which to write a file or a folder, and then move that to `path`.

    A reader, or whoever comes after a crash, finds what was there before or all of the new. A
    file is replaced, but a folder only if it is empty. An `OSError` becomes a `WriteError`.
    Files get the permissions that the umask gives, whichever library writes them.
    """
    path = Path(path)
    try:
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            draft.touch()
            usual = stat.S_IMODE(draft.stat().st_mode)
            draft.unlink()
            yield draft
            for written in [*draft.rglob("*"), draft]:
                if (mode := written.stat().st_mode) & usual != usual:  # safetensors makes 0600
                    written.chmod(mode | usual)
                _sync(written)
            draft.replace(path)
        _sync(path.parent)
    except OSError as error:
        raise WriteError(f"cannot write {path}: {error.strerror or error}") from error


def _sync(path: Path) -> None:
    """Wait until a file, or a folder's list of files, is on the disk."""
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder
        return
    writable = path.is_file() and os.access(path, os.W_OK)  # Windows syncs only such a file
    descriptor = os.open(path, os.O_RDWR if writable else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
