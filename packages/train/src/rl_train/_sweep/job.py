"""What runs in the process of one of a sweep's runs."""

import contextlib
import logging
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import cloudpickle
import torch

from rl_core import UsageError
from rl_train._deploy.evaluate import evaluate
from rl_train._recipe import objects
from rl_train._recipe.reading import Read
from rl_train._report.runs import write_evaluation
from rl_train._runs import run_folder
from rl_train._runs.run import Run
from rl_train._training.trainer import Trainer

PROCESS_NAME = "rl-core sweep"


@dataclass
class Job:
    """Training one run to its end, from wherever it has got to, and evaluating it."""

    recipe: Read
    folder: Path
    hooks: Sequence[object]
    episodes: int | None
    threads: int


class Message(NamedTuple):
    """What a job sends. After each but the last, it waits to hear whether to go on."""

    percent: int
    warnings: list[str]
    last: bool = False
    error: str | None = None


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._texts: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self._texts.append(record.getMessage())
        print(f"warning: {self.format(record)}", file=sys.stderr)

    def take(self) -> list[str]:
        texts, self._texts = self._texts, []
        return texts


def serve(pickled: bytes, parent: Connection, log: Path, environment: Mapping[str, str]) -> None:
    if hasattr(os, "setpgrp"):
        os.setpgrp()  # Ctrl-C is the sweep's to act on
    threading.Thread(target=_die_with_the_sweep, daemon=True).start()
    os.environ.clear()
    os.environ.update(environment)  # the fork server has those from when it was started

    def may_go_on(message: Message) -> bool:
        parent.send(message)
        return bool(parent.recv())

    parent.send(work(pickled, log, may_go_on, parent.poll, BaseException))


def pickled(job: Job) -> bytes:
    try:
        return bytes(cloudpickle.dumps(job))
    except (pickle.PicklingError, TypeError) as error:
        raise UsageError(
            f"a sweep sends its recipe and hooks to other processes, and cannot: {error}"
        ) from error


def work(
    pickled: bytes,
    log: Path,
    may_go_on: Callable[[Message], bool],
    is_asked: Callable[[], bool],
    reported: type[BaseException],
) -> Message:
    """Do a job with all output going to `log`, and return its last message.

    It calls `may_go_on` at each percent of the run, and after any batch if it `is_asked`. Errors
    of the `reported` kind go into the message.
    """
    with log.open("ab") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    warnings, error = _Warnings(), None
    logging.root.handlers = [warnings]
    try:
        _run(pickled, lambda percent: may_go_on(Message(percent, warnings.take())), is_asked)
    except reported as cause:
        traceback.print_exc()
        named = isinstance(cause, UsageError)
        error = str(cause) if named else traceback.format_exception_only(cause)[-1].strip()
    return Message(100, warnings.take(), last=True, error=error)


def _run(pickled: bytes, may_go_on: Callable[[int], bool], is_asked: Callable[[], bool]) -> None:
    if not may_go_on(told := 0):
        return
    job: Job = pickle.loads(pickled)
    torch.set_num_threads(job.threads)
    with _trainer(job) as trainer:
        trainer._by_hand = False
        while not trainer.done:
            trainer.step()
            percent = min(int(round(100 * trainer.progress, 9)), 100)
            if (percent > told or is_asked()) and not may_go_on(told := percent):
                return
    scores = evaluate(trainer.run, episodes=job.episodes, device=job.recipe.tables["device"])
    write_evaluation(job.folder, trainer.run.frames, scores)


def _trainer(job: Job) -> Trainer:
    if not (job.folder / run_folder.INFO).exists():
        return Trainer(job.recipe, out=job.folder, hooks=job.hooks, quiet=True)
    _, given = objects.record(job.recipe.tables, job.recipe.origin)
    return Trainer.resume(Run(job.folder, {}, {}, _objects=given), hooks=job.hooks, quiet=True)


def _die_with_the_sweep() -> None:
    """A run that outlived a killed sweep would hold its folder against the next."""
    sweep = multiprocessing.parent_process()
    assert sweep is not None
    sweep.join()
    kill(os.getpid())


def kill(pid: int) -> None:
    """End a run's process, with all that it has started if the system has process groups."""
    with contextlib.suppress(OSError):
        if hasattr(os, "killpg"):
            os.killpg(pid, signal.SIGKILL)
        else:
            os.kill(pid, signal.SIGTERM)  # which no handler hears on Windows
