"""An episode while it is played."""

import contextlib
import functools
import heapq
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from rl_core import UsageError
from rl_envs_llm._calling import Job, Worker, outcome, users_line
from rl_envs_llm._turns.chat import Conversation
from rl_envs_llm._turns.episode import Call, Episode
from rl_envs_llm._turns.messages import Prompt
from rl_envs_llm._turns.requests import Request, RequestQueue


class EpisodeError(Exception):
    """The user's code has failed in one episode, and the others can go on."""


class Clock:
    """How long an episode has gone without waiting for the model or a tool."""

    def __init__(self) -> None:
        self._waits, self._since = set[object](), time.monotonic()

    @property
    def seconds(self) -> float:
        return 0.0 if self._waits else time.monotonic() - self._since

    def pause(self, reason: object) -> None:
        self._waits.add(reason)

    def restart(self, reason: object = None) -> None:
        self._since = time.monotonic()
        self._waits.discard(reason)

    def pause_until(self, future: Future[Any]) -> Future[Any]:
        self.pause(future)
        future.add_done_callback(self.restart)
        return future

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self.pause(reason := object())
        try:
            yield
        finally:
            self.restart(reason)


@dataclass
class Game:
    """An episode while it is played. `context` is that of its next call, or None once it ends."""

    prompt: Prompt
    conversation: Conversation
    context: list[int] | None
    episode: Episode
    noise: Tensor | None = None
    environment: Any = None
    text: str = ""
    """What the model said in its latest turn."""
    result: Any = None
    """What its agent returned."""
    tool_calls: int = 0
    tool_errors: int = 0
    number: int = 0
    queue: RequestQueue = field(default_factory=RequestQueue)
    clock: Clock = field(default_factory=Clock)
    worker: Worker = field(default_factory=Worker)

    @property
    def sampled(self) -> int:
        return sum(len(call.tokens) for call in self.episode.calls)

    def ask(self, request: Request) -> Future[Call]:
        request.order = self.number
        self.clock.pause_until(request.future)
        self.queue.put(request)
        return request.future

    async def run(self, name: str, job: Job) -> Any:
        """Call the user's code. If that raises an exception, the episode fails."""
        self.clock.restart()
        try:
            return await outcome(job, self._submit)
        except Exception as error:
            fault = f"{name} raised {error!r} for {self.prompt.place}{users_line(error)}"
            raise EpisodeError(fault) from error

    def _submit(self, job: Job) -> Future[Any]:
        if self.queue.lockstep:
            return self.clock.pause_until(self.queue.run_in_order(self.number, job))
        return self.worker.submit(job)


class Caller:
    """How one episode's agent calls the model. Any thread may use it.

    Attributes:
        is_cut: Whether its latest call was refused, for being past a limit of the env.
    """

    def __init__(
        self, game: Game, max_calls: int, new_tokens: int, max_length: float, max_steps: float
    ) -> None:
        self._game, self._max_calls, self._new_tokens = game, max_calls, new_tokens
        self._max_length, self._max_steps = max_length, max_steps
        self._lock, self._free = threading.RLock(), list(range(max_calls))
        self._heard: dict[Request, int] = {}  # how many of each one's tokens the agent has had
        self.is_cut = self._is_over = False

    def submit(
        self, context: list[int], max_new_tokens: int | None, count: int = 1, **options: Any
    ) -> list[Request]:
        """Start so many calls, within the env's limits. `options` are those of `Request`."""
        with self._lock:
            if self._is_over:
                raise UsageError("this episode is over")
            room, steps = self._max_length - len(context), sum(self._heard.values())
            self.is_cut = room < 1 or count > len(self._free) or steps >= self._max_steps
            if self.is_cut:
                raise UsageError(self._describe_limit(len(context), steps))
            most = min(max_new_tokens or self._new_tokens, self._new_tokens)
            limit, noise, requests = int(min(most, room, self._max_steps - steps)), None, []
            for turn in [heapq.heappop(self._free) for _ in range(count)]:
                if self._game.noise is not None:
                    noise = self._game.noise[turn * self._new_tokens :][:limit]
                requests.append(request := Request(context, limit, noise, **options))
                self._heard[request] = 0
                request.future.add_done_callback(functools.partial(self._free_turn, request, turn))
                self._game.ask(request)
            return requests

    def record(self, request: Request, tokens: int) -> None:
        """The agent is about to be sent a call's first tokens, which are then its episode's."""
        with self._lock:
            if request in self._heard:
                self._heard[request] = tokens

    def end(self, finish: Callable[[Request, Call], Call]) -> Sequence[Call]:
        """Cancel what is still being sampled, and return the calls that the agent was sent."""
        with self._lock:
            heard, self._heard, self._is_over = self._heard, {}, True
        calls = []
        for request, count in heard.items():
            request.future.cancel()
            whole = request.call
            if count:
                scores, values = (x and x[:count] for x in (whole.log_probs, whole.values))
                part = Call(whole.context, whole.tokens[:count], scores, values)
                calls.append(finish(request, part))
        return calls

    def _free_turn(self, request: Request, turn: int, future: Future[Call]) -> None:
        """A call whose connection was lost before any answer does not count."""
        with self._lock:
            if future.cancelled() and self._heard.get(request) == 0:
                del self._heard[request]
                heapq.heappush(self._free, turn)

    def _describe_limit(self, length: int, steps: int) -> str:
        if length >= self._max_length:
            return (
                f"the maximum context length is {self._max_length:,} tokens, and these messages "
                f"have {length:,}"
            )
        if steps >= self._max_steps:
            return f"this episode has sampled its {self._max_steps:,} tokens"
        return f"this episode may make {self._max_calls} calls, which is env.max_turns"

    async def run(self, name: str, job: Job) -> Any:
        """Call the agent: in the episode's thread, unless it is async. It may raise anything."""
        return await self._game.run(name, job)
