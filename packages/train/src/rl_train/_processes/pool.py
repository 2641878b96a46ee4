"""Supervising worker processes: whatever one does, the caller hears of it and none is left."""

import atexit
import contextlib
import functools
import multiprocessing
import os
import pickle
import select
import signal
import socket
import sys
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, NoReturn

import cloudpickle
import torch
from annotated_types import Interval

from rl_core import UsageError
from rl_train._processes import serve
from rl_train._processes.channel import Channel
from rl_train._processes.randomness import derive_seed
from rl_train._processes.shared_memory import Shared

Count = Annotated[int, Interval(ge=1, le=1024)]
Timeout = Annotated[float, Interval(gt=0, le=10**6)]
StartMethod = Literal["fork", "spawn"] | None
TIMEOUT = 300.0
_POLL_SECONDS = 0.2  # between looks at a silent worker
_CLOSE_SECONDS = 3.0  # for all of them to close


class WorkerError(UsageError, RuntimeError):
    """A worker raised, died or hung. All have been stopped."""


class Workers:
    """A process for each of `makers`, which holds what that makes until `close`."""

    def __init__(
        self, makers: Sequence[Callable[[], Any]], timeout: float, start_method: StartMethod
    ) -> None:
        if os.name != "posix":
            raise UsageError("worker processes need Linux or macOS")
        start_method = start_method or ("fork" if sys.platform == "linux" else "spawn")
        context: Any = multiprocessing.get_context(start_method)
        self._members: list[_Member] = []
        self._stop = weakref.finalize(self, _stop, self._members, os.getpid())
        try:
            for index, make in enumerate(makers):
                payload = make if start_method == "fork" else cloudpickle.dumps(make)
                self._members.append(_Member(context, payload, index, max(timeout, TIMEOUT)))
            atexit.register(self._stop)  # to come before multiprocessing, which would wait for them
            for index, member in enumerate(self._members):
                self.receive(index)
                member.timeout = timeout
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise WorkerError(
                    f"cannot start {len(makers)} workers: {error.strerror}; lower num_workers, or "
                    "see the limits in ulimit -a"
                ) from error
            raise

    def __len__(self) -> int:
        return len(self._members)

    def send(self, index: int, method: str, *arguments: object) -> None:
        """Start a call. `receive` must follow before this worker's next."""
        self._exchange(index, _Member.ask, pickle.dumps((method, arguments)))

    def receive(self, index: int) -> Any:
        return self._exchange(index, _Member.answer)

    def call(self, method: str, *arguments: object) -> list[Any]:
        """Call a method in all the workers at once, and return their results."""
        request = pickle.dumps((method, arguments))
        for index in range(len(self)):
            self._exchange(index, _Member.ask, request)
        return [self._exchange(index, _Member.answer) for index in range(len(self))]

    def share(self, index: int, method: str, shared: Shared) -> Any:
        """Call a method with the worker's view of `shared`."""
        self._exchange(index, _Member.ask, pickle.dumps((method, serve.SHARED)), shared)
        return self.receive(index)

    def first_ready(self, indices: Sequence[int]) -> int:
        """The first of these workers to have a result, or to have failed."""
        return self._exchange(indices[0], _Member.first_ready, [self._members[i] for i in indices])

    def close(self) -> None:
        self._stop()
        atexit.unregister(self._stop)

    def _exchange(self, index: int, action: Callable[..., Any], *arguments: object) -> Any:
        if not self._stop.alive:
            raise WorkerError("the workers have been closed")
        member = self._members[index]
        member.silence = 0.0
        try:
            try:
                return action(member, *arguments)
            except (EOFError, ConnectionError):
                member.died()
        except BaseException:  # even Ctrl-C: half a message may be on its way
            self.close()
            raise


class _Member:
    def __init__(
        self, context: Any, make: Callable[[], object] | bytes, index: int, timeout: float
    ) -> None:
        self.index, self.timeout, self.silence, self.busy = index, timeout, 0.0, True
        (end, far_end), (self.log, far_log) = socket.socketpair(), context.Pipe(duplex=False)
        seed = derive_seed(torch.initial_seed(), f"worker {index}")
        arguments = (make, far_end, far_log, seed, os.getpid())
        self.process = context.Process(target=serve.serve, args=arguments)
        with far_end, far_log:
            self.process.start()
        end.settimeout(_POLL_SECONDS)
        self.channel = Channel(end, functools.partial(_Member.check_alive, weakref.proxy(self)))

    def ask(self, request: bytes, shared: Shared | None = None) -> None:
        self.busy = True
        self.channel.send_pickled(request)
        if shared is not None:
            self.channel.send_shared(shared)

    def answer(self) -> Any:
        succeeded, result = self.channel.receive()
        self.busy = False
        if not succeeded:
            raise WorkerError(f"worker {self.index} failed{result}")
        return result

    def first_ready(self, members: Sequence["_Member"]) -> int:
        poll = select.poll()
        for member in members:
            poll.register(member.channel.end, select.POLLIN)
        while not (ready := dict(poll.poll(_POLL_SECONDS * 1000))):
            self.check_alive()
        return next(member.index for member in members if member.channel.end.fileno() in ready)

    def check_alive(self) -> None:
        """Silence is counted in polls, so that a suspended run does not wake to a timeout."""
        if not self.process.is_alive() and not select.select([self.channel.end], [], [], 0)[0]:
            self.died()
        self.silence += _POLL_SECONDS
        if self.silence >= self.timeout:
            os.kill(self.process.pid, signal.SIGUSR1)
            raise WorkerError(
                f"worker {self.index} gave no answer in {self.timeout:g} s; if its work takes "
                f"that long, raise worker_timeout.{self._stack()}"
            )

    def died(self) -> NoReturn:
        self.process.join(_CLOSE_SECONDS)
        code = self.process.exitcode
        cause = f" ({signal.Signals(-code).name})" if code and -code in list(signal.Signals) else ""
        hint = "; the system does that when memory runs out" if code == -signal.SIGKILL else ""
        raise WorkerError(
            f"worker {self.index} died with exit code {code}{cause}{hint}.{self._stack()}"
        ) from None

    def _stack(self) -> str:
        """Where the worker was when it crashed or was asked, as its faulthandler wrote."""
        text = b""
        while self.log.poll(_POLL_SECONDS) and (part := os.read(self.log.fileno(), 65_536)):
            text += part
        own = text.decode(errors="replace").partition(f'  File "{serve.__file__}"')[0].strip()
        return own and f"\n{own}"

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            os.killpg(self.process.pid, signal.SIGKILL)  # with whatever its env has started
        self.process.kill()
        self.process.join()
        self.channel.end.close()
        self.log.close()


def _stop(members: list[_Member], owner: int) -> None:
    """Let the idle workers close their envs, then kill what is left."""
    if os.getpid() != owner:
        return
    with contextlib.ExitStack() as stack:
        for member in members:
            stack.callback(member.kill)
        for member in members:
            with contextlib.suppress(OSError, WorkerError):
                if not member.busy:
                    member.channel.send(None)
        deadline = time.monotonic() + _CLOSE_SECONDS
        for member in members:
            if not member.busy:
                member.process.join(max(deadline - time.monotonic(), 0))
