"""Progress on stderr: a live bar on a terminal, and plain lines elsewhere."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator, Mapping

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from rl_train._recipe.settings import Length
from rl_train._training.status import Status

Report = Callable[[Mapping[str, float]], None]
_LINE_SECONDS, _LIVE_SECONDS = 5, 0.25


@contextlib.contextmanager
def progress(length: Length, earlier: Mapping[str, float], *, quiet: bool) -> Iterator[Report]:
    """A function to call with each batch's metrics. `earlier` are a resumed run's latest."""
    if quiet:
        yield lambda metrics: None
        return
    with _showing_notices(), _display(length, earlier) as report:
        yield report


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr, flush=True)  # a live bar makes room for it


@contextlib.contextmanager
def _showing_notices() -> Iterator[None]:
    """What explains a wait, such as compiling, is shown with the progress."""
    logger, handler = logging.getLogger("rl_train.progress"), _Notices()
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


@contextlib.contextmanager
def _display(length: Length, earlier: Mapping[str, float]) -> Iterator[Report]:
    status, due = Status(length, earlier), 0.0
    live = Live(console=Console(stderr=True), auto_refresh=False) if sys.stderr.isatty() else None

    def report(metrics: Mapping[str, float]) -> None:
        nonlocal due
        status.add(metrics)
        if metrics["seconds"] < due and metrics[length.metric] < length.total:
            return
        due = metrics["seconds"] + (_LINE_SECONDS if live is None else _LIVE_SECONDS)
        if live is None:
            print(" | ".join(status.lines()), file=sys.stderr, flush=True)
        else:
            pace, *others = map(Text, status.lines())
            first = Table.grid(padding=(0, 2))
            first.add_row(ProgressBar(length.total, metrics[length.metric], width=20), pace)
            live.update(Group(first, *others), refresh=True)

    with live or contextlib.nullcontext():
        yield report
