"""Calling users' slow functions side by side."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import os
import queue
import threading
import traceback
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future, InvalidStateError
from typing import Any, TypeVar

import torch

MAX_AT_ONCE = 64
Job = Callable[[], Any]
_T = TypeVar("_T")


def call_all(jobs: Sequence[Job]) -> Any:
    """Each job's result, or the exception that it raised. Async ones overlap."""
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
    try:
        result = None if future.cancelled() else _attempt(job)
    except SystemExit as error:  # as code that a model wrote may raise
        result = _exited(error)
    with contextlib.suppress(InvalidStateError):
        future.set_result(result)


async def outcome(job: Job, submit: Callable[[Job], Future[Any]]) -> Any:
    """What a job returns. An async one runs here, and a plain one where `submit` puts it."""
    result = job() if inspect.iscoroutinefunction(job) else await asyncio.wrap_future(submit(job))
    if isinstance(result, Exception):
        raise result
    try:
        return await result if inspect.isawaitable(result) else result
    except SystemExit as error:  # which would end the loop
        raise _exited(error) from error


def users_line(error: Exception) -> str:
    """Where in the called function an error came from, as a line for a message."""
    frames = traceback.walk_tb(error.__traceback__)
    ours = ("rl_envs_llm.", "rl_agents.")
    theirs = (x for x in frames if not x[0].f_globals.get("__name__", "").startswith(ours))
    first = traceback.StackSummary.extract(theirs, limit=1)
    return "".join(f"\n  at {x.filename}, line {x.lineno}: {x.line}" for x in first)


def _exited(error: SystemExit) -> RuntimeError:
    return RuntimeError(f"it exited with {error.code!r}")


def _attempt(job: Job) -> Any:
    try:
        return job()
    except Exception as error:
        return error


async def _gather(awaitables: list[Any]) -> list[Any]:
    slots = asyncio.Semaphore(MAX_AT_ONCE)

    async def wait(awaitable: Any) -> Any:
        try:
            async with slots:
                return await awaitable
        except Exception as error:
            return error

    return await asyncio.gather(*map(wait, awaitables))


@functools.cache
def _loop(process: int) -> asyncio.AbstractEventLoop:
    """One that lasts, as async clients need, and in its own thread, as a notebook needs."""
    loop = asyncio.new_event_loop()
    run = torch.no_grad()(loop.run_forever)
    threading.Thread(target=run, daemon=True, name="rl-envs-llm").start()
    return loop
