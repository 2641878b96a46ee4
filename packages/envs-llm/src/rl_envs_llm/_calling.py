"""Calling users' functions: with the arguments that they name, and side by side."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import os
import queue
import threading
import traceback
from collections.abc import Awaitable, Callable, Collection, Coroutine, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from typing import Any, TypeVar

import torch

from rl_core import UsageError, did_you_mean

MAX_AT_ONCE = 64
Job = Callable[[], Any]
_T = TypeVar("_T")


class Parameters:
    """The parameters of a user's function, which asks by their names for what it needs.

    Args:
        function: The function.
        title: What to call it in an error.
        is_unbound: Whether its first parameter is `self`.

    Attributes:
        names: Those of all its parameters but `*args` and `**kwargs`.
        takes_all: Whether it has `**kwargs`.
    """

    def __init__(self, function: Callable[..., Any], title: str, is_unbound: bool = False) -> None:
        parameters = [*inspect.signature(function).parameters.values()][is_unbound:]
        named = [x for x in parameters if x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL)]
        self.title, self.names = title, {x.name for x in named}
        self.takes_all = any(x.kind is x.VAR_KEYWORD for x in parameters)
        self._required = [x.name for x in named if x.default is x.empty]

    def check(self, offered: Collection[str], where: str) -> None:
        """Refuse the function if it needs a name that is not offered."""
        for name in self._required:
            if name not in offered:
                raise UsageError(
                    f"{self.title} asks for {name!r}, which {where} does not have. "
                    f"{did_you_mean(name, offered)}"
                )

    def select(
        self, values: Mapping[str, Any], extras: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """The function's arguments. An extra is passed only to a parameter of its name."""
        named = {name: value for name, value in (extras or {}).items() if name in self.names}
        return named | {k: x for k, x in values.items() if self.takes_all or k in self.names}


def call_all(jobs: Sequence[Job]) -> list[Any]:
    """Each job's result, or the exception that it raised. Async jobs run side by side."""
    results = [*map(_attempt, jobs)]
    waiting = [row for row, result in enumerate(results) if inspect.isawaitable(result)]
    if waiting:
        future = in_background(_gather([results[row] for row in waiting]))
        try:
            for row, result in zip(waiting, future.result(), strict=True):
                results[row] = result
        finally:
            future.cancel()
    return results


def in_background(work: Coroutine[Any, Any, _T]) -> Future[_T]:
    """Start a coroutine in the event loop that this package keeps in a thread."""
    return asyncio.run_coroutine_threadsafe(work, _loop(os.getpid()))


class Worker:
    """Runs plain functions one after another in one thread, as a database connection needs.

    The thread is a daemon, since one of an executor's that hangs would keep Python from exiting.
    """

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Job | None] | None = None

    def submit(self, job: Job) -> Future[Any]:
        if self._jobs is None:
            self._jobs = queue.SimpleQueue()
            arguments = (self._work, self._jobs)
            context = contextvars.copy_context()
            threading.Thread(target=context.run, args=arguments, daemon=True).start()
        future = Future[Any]()
        future.add_done_callback(self._leave_if_cancelled)
        self._jobs.put(functools.partial(settle, future, job))
        return future

    def close(self) -> None:
        """The thread ends after its present job. A later job gets a new one."""
        if self._jobs is not None:
            self._jobs.put(None)
        self._jobs = None

    def _leave_if_cancelled(self, future: Future[Any]) -> None:
        if future.cancelled():  # its job may hang
            self.close()

    @staticmethod
    @torch.no_grad()
    def _work(jobs: queue.SimpleQueue[Job | None]) -> None:
        for job in iter(jobs.get, None):
            job()


def settle(future: Future[Any], job: Job) -> None:
    """Make a job's result, or its exception, the result of a future that may be cancelled."""
    result = None if future.cancelled() else _attempt(job)
    with contextlib.suppress(InvalidStateError):
        future.set_result(result)


async def outcome(job: Job, submit: Callable[[Job], Future[Any]]) -> Any:
    """What a job returns. An async one runs here, and a plain one where `submit` puts it."""
    result = job() if inspect.iscoroutinefunction(job) else await asyncio.wrap_future(submit(job))
    if inspect.isawaitable(result):
        result = await _attempt_awaiting(result)
    if isinstance(result, Exception):
        raise result
    return result


def users_line(error: Exception) -> str:
    """The place in the user's function that an error came from, as a line for a message."""
    frames = traceback.walk_tb(error.__traceback__)
    ours = ("rl_envs_llm.", "rl_agents.")
    theirs = (x for x in frames if not x[0].f_globals.get("__name__", "").startswith(ours))
    first = traceback.StackSummary.extract(theirs, limit=1)
    return "".join(f"\n  at {x.filename}, line {x.lineno}: {x.line}" for x in first)


def _attempt(job: Job) -> Any:
    """A job's result, or its exception. Not even code that a model wrote may end the process."""
    try:
        return job()
    except Exception as error:
        return error
    except (SystemExit, asyncio.CancelledError) as error:
        return _as_exception(error)


async def _attempt_awaiting(awaitable: Awaitable[Any]) -> Any:
    try:
        return await awaitable
    except Exception as error:
        return error
    except SystemExit as error:
        return _as_exception(error)


def _as_exception(error: BaseException) -> Exception:
    return RuntimeError(repr(error)).with_traceback(error.__traceback__)


async def _gather(awaitables: list[Awaitable[Any]]) -> list[Any]:
    slots = asyncio.Semaphore(MAX_AT_ONCE)

    async def wait(awaitable: Awaitable[Any]) -> Any:
        async with slots:
            return await _attempt_awaiting(awaitable)

    return await asyncio.gather(*map(wait, awaitables))


@functools.cache
def _loop(process: int) -> asyncio.AbstractEventLoop:
    """The process's loop. It lasts, as async clients need, and has a thread, as notebooks need."""
    loop = asyncio.new_event_loop()

    @torch.no_grad()
    def run() -> None:
        while True:
            # A task that exits also stops its loop. Whoever awaits that task gets the error.
            with contextlib.suppress(SystemExit):
                loop.run_forever()

    threading.Thread(target=run, daemon=True, name="rl-envs-llm").start()
    return loop
