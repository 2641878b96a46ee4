"""Keeping other people's text and prints from spoiling a command's output."""

import contextlib
import ctypes
import os
import re
import sys
from collections.abc import Iterator

from rl_core._errors import UsageError

# Control codes but for tab and line feed, the marks that reorder text, and undecodable bytes.
_UNPRINTABLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """`text` with whatever would drive a terminal spelt out, as in `\\x1b[2J`."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], str(text))


@contextlib.contextmanager
def running_user_code(*, prints_to_stderr: bool) -> Iterator[None]:
    """Wrap a command's work, so that a `sys.exit(0)` in an env or a plugin does not pass for done.

    Args:
        prints_to_stderr: Keep stdout for the command's result, which is printed afterwards. This
            holds for C libraries and child processes too.
    """
    try:
        with _stdout_to_stderr() if prints_to_stderr else contextlib.nullcontext():
            yield
    except SystemExit as stop:
        if stop.code:
            raise
        raise UsageError("the work was not finished: its code called sys.exit") from stop


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    _flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        _flush()
        os.dup2(stdout, 1)
        os.close(stdout)


def _flush() -> None:
    sys.stdout.flush()
    if os.name == "posix":  # C's stdout has a buffer of its own
        ctypes.CDLL(None).fflush(None)
