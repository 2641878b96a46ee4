"""A sweep's progress on stderr: a line as each run ends, and on a terminal, live bars."""

import logging
import sys
import time
from pathlib import Path

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskID,
    TaskProgressColumn,
    TextColumn,
    TimeRemainingColumn,
)

from rl_core import printable

_LINE_SECONDS = 30


class Display:
    """Enter `bars` to show them."""

    def __init__(self, total: int, *, quiet: bool) -> None:
        self._total, self._quiet, self._ended = total, quiet, 0
        self.bars = Progress(
            BarColumn(20),
            TaskProgressColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.description}", markup=False),
            console=Console(stderr=True, quiet=quiet or not sys.stderr.isatty()),
            transient=True,
            refresh_per_second=4,
            disable=quiet or not sys.stderr.isatty(),
        )
        self._all = self.bars.add_task("the sweep", total=100 * total)
        self._going: dict[Path, tuple[TaskID, int]] = {}
        self._due = time.monotonic() + _LINE_SECONDS

    def advance(self, folder: Path, percent: int) -> None:
        bar = self._going[folder][0] if folder in self._going else self.bars.add_task(folder.name)
        self._going[folder] = bar, percent
        self.bars.update(bar, completed=percent)
        self._update()
        if self.bars.disable and time.monotonic() >= self._due:
            self._print("  ".join(f"{x.name} {now}%" for x, (_, now) in self._going.items()))

    def end(self, folder: Path, outcome: str, count: int = 1) -> None:
        """`count` includes the runs that will now never start."""
        if folder in self._going:
            self.bars.remove_task(self._going.pop(folder)[0])
        self._ended += count
        self._update()
        self._print(f"{folder.name}: {outcome}")

    def warn(self, text: str) -> None:
        self.bars.stop()  # a log's handler would write into their last line
        logging.getLogger("rl_train").warning("%s", text)
        self.bars.start()

    def _update(self) -> None:
        going = sum(percent for _, percent in self._going.values())
        self.bars.update(self._all, completed=100 * self._ended + going)

    def _print(self, text: str) -> None:
        self._due = time.monotonic() + _LINE_SECONDS
        if not self._quiet:
            print(f"[{self._ended}/{self._total}] {printable(text)}", file=sys.stderr, flush=True)
