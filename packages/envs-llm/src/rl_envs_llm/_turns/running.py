"""Running episodes side by side, so that none waits for another and one may fail alone."""

import asyncio
import collections
import logging
import threading
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from rl_core import UsageError
from rl_envs_llm._calling import in_background
from rl_envs_llm._turns.episode import Call
from rl_envs_llm._turns.game import Clock, EpisodeError, Game
from rl_envs_llm._turns.requests import RequestQueue
from rl_envs_llm._turns.sampler import Sampler

log = logging.getLogger("rl_envs_llm")
Stage = Callable[[Game], Coroutine[Any, Any, None]]
_RECENT = 64  # the latest episodes, of which most must not fail
_MOST_WARNINGS = 10
_GRACE = 10.0  # the seconds for which a run that is stopping waits for episodes to close


class Runner:
    """Runs episodes as tasks of an event loop, while the calling thread samples their calls.

    Args:
        concurrency: The most episodes at once.
        timeout: The seconds for which one may go without calling the model.
        lockstep: Whether all wait for each other, and plain methods run in the calling thread.
        failure_reward: The reward of a failed episode; or None, to leave it out.
    """

    def __init__(
        self, concurrency: int, timeout: float, lockstep: bool, failure_reward: float | None
    ) -> None:
        self._concurrency, self._timeout, self._lockstep = concurrency, timeout, lockstep
        self.failure_reward = failure_reward
        self._left_out, self._warnings = collections.deque[bool](), 0

    def run(
        self, sampler: Sampler, games: Sequence[Game], play: Stage | None, close: Stage | None
    ) -> None:
        """Take each game through these stages. It is closed whatever happens in play."""
        queue, ended = RequestQueue(lockstep=self._lockstep), threading.Event()
        for number, game in enumerate(games):
            game.number, game.queue = number, queue
        running = in_background(self._run_all(games, queue, ended, play, close))
        try:
            sampler.serve(queue)
        except BaseException as error:
            running.cancel()
            queue.close(error)
            deadline = time.monotonic() + _GRACE
            while not ended.wait(0.01) and time.monotonic() < deadline:
                queue.do_chores()
            raise
        if (fault := running.result()) is not None:
            raise fault

    def count_failures(self, games: Sequence[Game], filler: int) -> None:
        """Reward the failed episodes or leave them out, and stop the run if most are left out."""
        for episode in (game.episode for game in games):
            episode.metrics["failed_fraction"] = episode.error is not None
            if episode.error is not None:
                episode.reward = self.failure_reward if episode.calls else None
            self._left_out.append(episode.reward is None)
        while len(self._left_out) > max(_RECENT, len(games)):
            self._left_out.popleft()
        left_out = [game for game in games if game.episode.reward is None]
        if left_out and 2 * sum(self._left_out) > len(self._left_out):
            raise UsageError(
                f"{sum(self._left_out)} of the last {len(self._left_out)} episodes have failed. "
                f"In one, {left_out[0].episode.error}"
            )
        for game in left_out:  # it keeps its row of the batch, with nothing to learn
            start = game.context or [filler]
            game.episode.calls = game.episode.calls or [Call(start, [filler], [0.0], [0.0])]
            for call in game.episode.calls:
                call.trained = False
        if errors := [game.episode.error for game in games if game.episode.error]:
            self._warn(f"{len(errors)} of {len(games)} episodes have failed. In one, {errors[0]}")

    def _warn(self, text: str) -> None:
        self._warnings += 1
        if self._warnings <= _MOST_WARNINGS:
            last = "\nFrom now on, failures show only in failed_fraction."
            log.warning("%s%s", text, last * (self._warnings == _MOST_WARNINGS))

    async def _run_all(
        self,
        games: Sequence[Game],
        queue: RequestQueue,
        ended: threading.Event,
        play: Stage | None,
        close: Stage | None,
    ) -> BaseException | None:
        slots, left = asyncio.Semaphore(self._concurrency), len(games)

        async def run_one(game: Game) -> None:
            nonlocal left
            try:
                async with slots:
                    await self._run_one(game, play, close)
            finally:
                left -= 1
                queue.expect(min(left, self._concurrency))

        queue.expect(min(left, self._concurrency))
        try:
            async with asyncio.TaskGroup() as tasks:
                for game in games:
                    tasks.create_task(run_one(game))
        except BaseExceptionGroup as faults:
            return faults.exceptions[0]
        finally:
            queue.close()
            ended.set()
        return None

    async def _run_one(self, game: Game, play: Stage | None, close: Stage | None) -> None:
        try:
            if play:
                game.episode.error = await self._watch(game, play)
        finally:
            if close:
                closing = asyncio.create_task(self._close(game, close))
                try:
                    await asyncio.shield(closing)
                finally:  # even if the run stops meanwhile
                    await closing

    async def _close(self, game: Game, close: Stage) -> None:
        if error := await self._watch(game, close):
            self._warn(error)
        game.worker.close()

    async def _watch(self, game: Game, stage: Stage) -> str | None:
        """Run a stage, and return why it failed, if it did."""
        game.clock, task = Clock(), asyncio.create_task(stage(game))
        try:
            while not task.done() and (left := self._timeout - game.clock.seconds) > 0:
                await asyncio.wait([task], timeout=left)
        finally:
            is_late = task.cancel()
            if is_late:  # it may have something to tidy up, or ignore this
                await asyncio.wait([task], timeout=min(self._timeout, _GRACE))
        error = task.exception() if task.done() and not task.cancelled() else None
        if is_late:
            place = game.prompt.place
            return f"the episode of {place} was silent for {self._timeout:g} s, its env.timeout"
        if task.cancelled():
            return f"the episode of {game.prompt.place} cancelled itself"
        if error is None or isinstance(error, EpisodeError):
            return None if error is None else str(error)
        raise error
