"""Calls that wait to be sampled."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from rl_envs_llm._calling import Job, settle
from rl_envs_llm._turns.episode import Call

_PATIENCE = 0.02  # the seconds for which an idle sampler waits for one more request


@dataclass(eq=False)
class Request:
    """A call that is yet to be sampled.

    Attributes:
        context: The tokens to show the model.
        max_new_tokens: The most tokens to sample.
        noise: The uniform numbers that pick its tokens in turn; or None, to take the likeliest.
        stop: Strings that end it, as EOS does.
        stop_tokens: Further tokens that end it.
        settings: Any of `temperature`, `top_k` and `top_p`, in place of the model's. A call that
            is sampled so must not be trained on.
        top_log_probs: How many of the likeliest tokens to note at each step, in `alternatives`.
        continued: Cache the sampled tokens too, for later calls that go on from them.
        order: Of the requests that wait, those with the lowest are sampled first.
        on_token: Called in the sampler's thread when `call` has grown.
        call: What has been sampled so far.
        alternatives: For each sampled token, the log-probabilities of the likeliest.
        future: Gives the finished call. Cancel it to stop the sampling.
    """

    context: list[int]
    max_new_tokens: int
    noise: Tensor | None = None
    stop: Sequence[str] = ()
    stop_tokens: Sequence[int] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    top_log_probs: int = 0
    continued: bool = True
    order: int = 0
    on_token: Callable[[], object] | None = None
    call: Call = field(init=False)
    alternatives: list[dict[int, float]] = field(init=False, default_factory=list)
    future: Future[Call] = field(init=False, default_factory=Future)

    def __post_init__(self) -> None:
        self.call = Call(self.context, [], [], [])

    def answer(self, call: Call) -> None:
        """Finish it with this call, unless it has been cancelled."""
        self.call = call
        with contextlib.suppress(InvalidStateError):
            self.future.set_result(call)


class _Chore(NamedTuple):
    order: int
    job: Job
    future: Future[Any]


class RequestQueue:
    """Any thread puts requests in, and a sampler takes those that wait as a batch.

    Args:
        lockstep: Hand out nothing until every caller waits, so that no batch depends on timing.
    """

    def __init__(self, *, lockstep: bool = False) -> None:
        self.lockstep, self._changed = lockstep, threading.Condition()
        self._requests, self._chores = list[Request](), list[_Chore]()
        self._callers, self._latest, self._closed = math.inf, 0.0, False
        self.error: BaseException | None = None

    def put(self, request: Request) -> None:
        """Add a request. If the queue is closed, that cancels it."""
        with self._changed:
            if self._closed:
                request.future.cancel()
                return
            self._requests.append(request)
            self._latest = time.monotonic()
            self._changed.notify()

    def run_in_order(self, order: int, job: Job) -> Future[Any]:
        """In lockstep, have the sampler's thread call a function before its next batch."""
        with self._changed:
            self._chores.append(chore := _Chore(order, job, Future()))
            self._changed.notify()
        return chore.future

    def do_chores(self) -> None:
        """Call the functions that `run_in_order` has been given."""
        with self._changed:
            chores, self._chores = sorted(self._chores, key=lambda chore: chore.order), []
        for chore in chores:
            settle(chore.future, chore.job)

    def expect(self, callers: int) -> None:
        """Say how many callers there are. Once they all wait, their requests are handed out."""
        with self._changed:
            self._callers = callers
            self._changed.notify()

    def close(self, error: BaseException | None = None) -> None:
        """Take no more requests. An error cancels those that wait, and the sampler raises it."""
        with self._changed:
            self._closed, self.error = True, self.error or error
            for request in self._requests if error else ():
                request.future.cancel()
            self._changed.notify()

    def waiting(self) -> int:
        """How many requests could join a running batch. It raises any error of `close`."""
        if self.error:
            raise self.error
        return 0 if self.lockstep else len(self._requests)

    def take(self, most: int | None = None, *, gather: bool = True) -> list[Request]:
        """Wait for requests, and return some. There are none only once the queue is closed.

        Args:
            most: The most to return.
            gather: Wait a moment longer while more keep coming.
        """
        while True:
            with self._changed:
                while (delay := self._delay(gather)) > 0:
                    self._changed.wait(min(delay, 1))
                if not self._chores:
                    return self._pop(most)
            self.do_chores()

    def take_waiting(self, most: int | None) -> list[Request]:
        """Return at most so many of the requests that could join a running batch, at once."""
        with self._changed:
            return self._pop(most) if self.waiting() else []

    def _pop(self, most: int | None) -> list[Request]:
        self._requests.sort(key=lambda request: request.order)
        taken = self._requests[:most]
        del self._requests[:most]
        return taken

    def _delay(self, gather: bool) -> float:
        """The seconds until the requests that wait are to be handed out."""
        if self.error:
            raise self.error
        self._requests = [each for each in self._requests if not each.future.cancelled()]
        count = len(self._requests) + len(self._chores)
        if self._closed or count >= max(self._callers, 1):
            return 0
        if self.lockstep or not count:
            return math.inf
        return self._latest + _PATIENCE - time.monotonic() if gather else 0
