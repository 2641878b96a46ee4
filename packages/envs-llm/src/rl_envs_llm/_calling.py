"""Calling users' slow functions side by side."""

import asyncio
import concurrent.futures
import contextlib
import functools
import inspect
import os
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Any

MAX_AT_ONCE = 64
Call = Callable[[], Any]


def call_all(calls: Sequence[Call], *, threads: bool = False, timeout: float | None = None) -> Any:
    """Each call's result, or the exception that it raised. Async ones overlap.

    Args:
        calls: Functions that take no argument.
        threads: Let plain functions overlap too, each in a thread. Otherwise they run here, in
            order, so that they draw random numbers repeatably.
        timeout: The seconds after which an overlapping call gives a `TimeoutError`. A thread
            cannot be stopped, and is left behind.
    """
    results = [_in_thread(call) if threads else _attempt(call) for call in calls]
    waiting = [row for row, result in enumerate(results) if inspect.isawaitable(result)]
    if waiting:
        work = _gather([results[row] for row in waiting], timeout)
        future = asyncio.run_coroutine_threadsafe(work, _loop(os.getpid()))
        try:
            for row, result in zip(waiting, future.result(), strict=True):
                results[row] = result
        finally:
            future.cancel()
    return results


def users_line(error: Exception) -> str:
    """Where in the called function an error came from, as a line for a message."""
    frames = [x for x in traceback.extract_tb(error.__traceback__) if x.filename != __file__]
    return "".join(f"\n  at {x.filename}, line {x.lineno}: {x.line}" for x in frames[:1])


def _attempt(call: Call) -> Any:
    try:
        return call()
    except Exception as error:
        return error


async def _in_thread(call: Call) -> Any:
    """In a daemon thread, since one of an executor's that hangs would keep Python from exiting."""
    future = concurrent.futures.Future[Any]()

    def run() -> None:
        try:
            result = _attempt(call)
        except SystemExit as error:  # as code that a model wrote may raise
            result = RuntimeError(f"it exited with {error.code!r}")
        with contextlib.suppress(concurrent.futures.InvalidStateError):  # it has timed out
            future.set_result(result)

    threading.Thread(target=run, daemon=True).start()
    result = await asyncio.wrap_future(future)
    return await result if inspect.isawaitable(result) else result


async def _gather(awaitables: list[Any], timeout: float | None) -> list[Any]:
    slots = asyncio.Semaphore(MAX_AT_ONCE)

    async def wait(awaitable: Any) -> Any:
        try:
            async with slots, asyncio.timeout(timeout):
                return await awaitable
        except Exception as error:
            return error

    return await asyncio.gather(*map(wait, awaitables))


@functools.cache
def _loop(process: int) -> asyncio.AbstractEventLoop:
    """One that lasts, as async clients need, and in its own thread, as a notebook needs."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True, name="rl-envs-llm").start()
    return loop
