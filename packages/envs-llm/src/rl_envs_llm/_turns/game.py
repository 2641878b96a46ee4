"""An episode while it is played."""

import asyncio
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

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

    def restart(self, ended: object = None) -> None:
        """Count from now. `ended` is a future that is no longer waited for."""
        self._since = time.monotonic()
        self._waits.discard(ended)

    def pause_until(self, future: Future[Any] | asyncio.Future[Any]) -> None:
        self._waits.add(future)
        future.add_done_callback(self.restart)


@dataclass
class Game:
    """An episode while it is played.

    Attributes:
        prompt: The row that it is played from.
        conversation: The messages so far.
        context: That of its next call, or None once it has ended.
        episode: What has been recorded of it.
        noise: The uniform numbers that pick its tokens in turn; or None, to take the likeliest.
        environment: Its instance of the user's class.
        text: What the model said in its latest turn.
        result: What its agent returned.
        gave_up: Whether its agent raised an exception at a limit, and so returned nothing.
        number: Its place among the games that run together, in which order they are served.
        worker: The thread for the user's plain functions.
    """

    prompt: Prompt
    conversation: Conversation
    context: list[int] | None
    episode: Episode
    noise: Tensor | None = None
    environment: Any = None
    text: str = ""
    result: Any = None
    gave_up: bool = False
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
        """Have a call sampled."""
        request.order = self.number
        self.clock.pause_until(request.future)
        self.queue.put(request)
        return request.future

    async def run(self, name: str, job: Job) -> Any:
        """Call the user's code. If that raises an exception, the episode fails."""
        self.clock.restart()
        try:
            return await outcome(job, self.submit)
        except Exception as error:
            fault = f"{name} raised {error!r} for {self.prompt.place}{users_line(error)}"
            raise EpisodeError(fault) from error

    def submit(self, job: Job) -> Future[Any]:
        """Start a plain function in the episode's thread; or in lockstep, in the sampler's."""
        if not self.queue.lockstep:
            return self.worker.submit(job)
        future = self.queue.run_in_order(self.number, job)
        self.clock.pause_until(future)
        return future
