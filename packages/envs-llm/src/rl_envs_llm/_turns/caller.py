"""The calls that one episode's agent makes, within the env's limits."""

import functools
import heapq
import threading
from concurrent.futures import Future
from typing import Any

from rl_core import UsageError
from rl_envs_llm._turns.episode import Call
from rl_envs_llm._turns.game import Game
from rl_envs_llm._turns.requests import Request


class Caller:
    """How one episode's agent calls the model. Any thread may use it.

    Args:
        game: The episode.
        max_calls: How many calls it may make. Each has its own share of the episode's noise.
        new_tokens: The most tokens to sample in a call.
        max_length: The most tokens in a call, with its context.
        max_steps: The most tokens to sample in all.

    Attributes:
        is_cut: Whether its latest call was refused, for being past one of those limits.
    """

    def __init__(
        self, game: Game, max_calls: int, new_tokens: int, max_length: float, max_steps: float
    ) -> None:
        self._game, self._max_calls, self._new_tokens = game, max_calls, new_tokens
        self._max_length, self._max_steps = max_length, max_steps
        self._lock, self._free_turns = threading.RLock(), list(range(max_calls))
        self._sent: dict[Request, int] = {}  # how many of each call's tokens the agent has had
        self.is_cut = self._is_over = False

    def submit(
        self, context: list[int], max_new_tokens: int | None, count: int = 1, **options: Any
    ) -> list[Request]:
        """Start so many calls, within the env's limits. `options` are those of `Request`."""
        with self._lock:
            if self._is_over:
                raise UsageError("this episode is over")
            room, steps = self._max_length - len(context), sum(self._sent.values())
            self.is_cut = room < 1 or count > len(self._free_turns) or steps >= self._max_steps
            if self.is_cut:
                raise UsageError(self._describe_limit(len(context), steps))
            most = min(max_new_tokens or self._new_tokens, self._new_tokens)
            limit, noise, requests = int(min(most, room, self._max_steps - steps)), None, []
            for turn in [heapq.heappop(self._free_turns) for _ in range(count)]:
                if self._game.noise is not None:
                    noise = self._game.noise[turn * self._new_tokens :][:limit]
                requests.append(request := Request(context, limit, noise, **options))
                self._sent[request] = 0
                request.future.add_done_callback(functools.partial(self._free_turn, request, turn))
                self._game.ask(request)
            return requests

    def record(self, request: Request, tokens: int) -> None:
        """Make a call's first `tokens` part of the episode, before they are sent to the agent."""
        with self._lock:
            if request in self._sent:
                self._sent[request] = tokens

    def end(self) -> dict[Request, int]:
        """Cancel what is still being sampled, and say how many tokens of each call were sent."""
        with self._lock:
            sent, self._sent, self._is_over = self._sent, {}, True
        for request in sent:
            request.future.cancel()
        return {request: tokens for request, tokens in sent.items() if tokens}

    def _free_turn(self, request: Request, turn: int, future: Future[Call]) -> None:
        """A call whose connection was lost before any answer does not count."""
        with self._lock:
            if future.cancelled() and self._sent.get(request) == 0:
                del self._sent[request]
                heapq.heappush(self._free_turns, turn)

    def _describe_limit(self, length: int, steps: int) -> str:
        if length >= self._max_length:
            return (
                f"the maximum context length is {self._max_length:,} tokens, and these messages "
                f"have {length:,}"
            )
        if steps >= self._max_steps:
            return f"this episode has sampled its {self._max_steps:,} tokens"
        return f"this episode may make {self._max_calls} calls, which is env.max_turns"
