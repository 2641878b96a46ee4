"""The `rl-core` command: a shell that hands its arguments to a `command` component."""

import atexit
import gc
import importlib.metadata
import io
import logging
import os
import pkgutil
import sys
from collections.abc import Sequence

from rl_core._errors import UsageError
from rl_core._plugin import COMMANDS
from rl_core._plugins.registry import list_plugins, load
from rl_core._terminal import printable


class _Warnings(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"warning: {printable(super().format(record))}"


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line and return its exit status."""
    if argv is None:
        atexit.register(_skip_the_last_collections)
    handler = logging.StreamHandler()
    handler.setFormatter(_Warnings())
    logging.basicConfig(handlers=[handler])
    if isinstance(sys.stdout, io.TextIOWrapper) and "utf" not in sys.stdout.encoding.lower():
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _dispatch(*(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except UsageError as error:
        print(f"error: {printable(error)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status or 0


def _skip_the_last_collections() -> None:
    """As Python exits, it searches all of torch for garbage several times, which takes a second."""
    if "triton" not in sys.modules:  # which a GPU's torch loads, and which lists what is left
        gc.collect()
        gc.freeze()


def _dispatch(name: str = "--help", *arguments: str) -> int | None:
    if name in ("-h", "--help", "help"):
        print(printable(_help()))
        return 0
    if name == "--version":
        print("rl-core", importlib.metadata.version("rl-core"))
        return 0
    # The core's commands diagnose plugins, so no plugin may shadow or disable them.
    own = {command.name: command.target for command in COMMANDS}
    command = pkgutil.resolve_name(own[name]) if name in own else load("command", name)
    return command(list(arguments))


def _help() -> str:
    offered = [c for plugin in list_plugins() for c in plugin.components if c.kind == "command"]
    summaries = {command.name: command.summary for command in [*offered, *COMMANDS]}
    width = max(map(len, summaries))
    lines = [f"  {name:{width}}  {summary}" for name, summary in sorted(summaries.items())]
    return "\n".join(
        [
            "usage: rl-core COMMAND [ARGUMENT ...]\n\ncommands:",
            *lines,
            "\n`rl-core COMMAND --help` shows a command's arguments.",
        ]
    )
