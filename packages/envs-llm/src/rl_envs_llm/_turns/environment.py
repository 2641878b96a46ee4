"""A user's class that answers the model's turns, with an instance for each episode."""

import functools
import inspect
import reprlib
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

import rl_core
from rl_core import UsageError
from rl_envs_llm._calling import Parameters
from rl_envs_llm._model.turn_ends import Message
from rl_envs_llm._rewards.function import finite
from rl_envs_llm._turns.game import Game
from rl_envs_llm._turns.messages import read_content

EnvironmentSource = Callable[..., Any] | str


class Environments:
    """Gives each game an instance of the user's class, calls that, and checks what it returns.

    Args:
        source: The class, another function that makes an instance, or its name.

    Attributes:
        methods: The class's public functions that could be tools, by name.
        has_step: Whether it answers turns. If not, all of those are tools.
        is_rewarding: Whether it gives rewards.
    """

    def __init__(self, source: EnvironmentSource) -> None:
        self._make = rl_core.load("environment", source) if isinstance(source, str) else source
        self._name = getattr(self._make, "__name__", type(self._make).__name__)
        if not callable(self._make):
            raise UsageError(
                f"environment must be a class, so that each episode has its own, not an instance "
                f"of {self._name}"
            )
        kind = getattr(self._make, "func", self._make)  # of a functools.partial
        functions = inspect.getmembers(kind, inspect.isfunction) if inspect.isclass(kind) else []
        self.methods = {
            name: function
            for name, function in functions
            if not name.startswith("_") and name not in ("reset", "step", "get_reward", "close")
        }
        self.has_step = hasattr(kind, "step") or not inspect.isclass(kind)
        self._has_score = not self.has_step and hasattr(kind, "get_reward")
        self.is_rewarding = self.has_step or self._has_score
        if not (self.has_step or self.methods):
            raise UsageError(
                f"the environment {self._name} needs a method step(text), or others to be its tools"
            )

    def check(self, columns: Collection[str], where: str) -> None:
        """Refuse a class whose `reset` needs more than these columns."""
        if reset := getattr(self._make, "reset", None):
            Parameters(reset, f"{self._name}.reset", is_unbound=True).check(columns, where)

    async def open(self, game: Game) -> str:
        """Make and reset the game's instance, and return the text to add to its prompt."""
        game.environment = await game.run(f"{self._name}.__init__", self._make)
        if not hasattr(game.environment, "reset"):
            return ""
        parameters = Parameters(game.environment.reset, f"{self._name}.reset")
        text = await self._call(game, "reset", **parameters.select(game.prompt.row()))
        if not isinstance(text, str | None):
            raise self._misfit("reset", text, game, "a string to add to the prompt, or None")
        return text or ""

    async def step(self, game: Game) -> tuple[str | list[Message], float, bool]:
        """The reply to the latest turn, its reward, and whether the episode is done."""
        result = await self._call(game, "step", game.text)
        fits = isinstance(result, tuple | list) and len(result) == 3
        reply, reward, done = result if fits else (None, None, None)
        if not _is_reply(reply) or (reward := finite(reward)) is None or not _is_flag(done):
            wanted = "(reply, reward, done): text or messages, a finite number and a boolean"
            raise self._misfit("step", result, game, wanted)
        what = f"the reply of {self._name}.step for {game.prompt.place}"
        return read_content(reply or "", what), reward, bool(done)

    async def final_reward(self, game: Game) -> float:
        result = await self._call(game, "get_reward") if self._has_score else 0
        if (reward := finite(result)) is None:
            raise self._misfit("get_reward", result, game, "a finite number")
        return reward

    async def close(self, game: Game) -> None:
        if hasattr(game.environment, "close"):
            await self._call(game, "close")

    async def _call(self, game: Game, method: str, /, *args: Any, **columns: Any) -> Any:
        job = functools.partial(getattr(game.environment, method), *args, **columns)
        return await game.run(f"{self._name}.{method}", job)

    def _misfit(self, method: str, result: object, game: Game, wanted: str) -> UsageError:
        return UsageError(
            f"{self._name}.{method} returned {reprlib.repr(result)} for {game.prompt.place}; "
            f"it must return {wanted}"
        )


def _is_flag(done: object) -> bool:
    """Whether it is a boolean, 0 or 1. A float is not, so a swap with `reward` is noticed."""
    value = np.asarray(done)
    return not value.ndim and value.dtype.kind in "bi" and value in (0, 1)


def _is_reply(reply: object) -> bool:
    if isinstance(reply, list):
        return all(isinstance(message, dict) for message in reply)
    return isinstance(reply, str | None)
