"""Python functions that the model can call."""

import asyncio
import contextlib
import functools
import inspect
import json
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import pydantic

import rl_core
from rl_core import UsageError, did_you_mean, import_extra
from rl_envs_llm._calling import MAX_AT_ONCE, Job, Worker, outcome
from rl_envs_llm._model.turn_ends import Message
from rl_envs_llm._turns.environment import Environments
from rl_envs_llm._turns.game import Game

ToolSource = Callable[..., Any] | str


class _Tool:
    """A function, or a method of each episode's environment, with the types of its arguments."""

    def __init__(self, function: Callable[..., Any], *, is_method: bool) -> None:
        self._function, self.is_method = function, is_method
        describe = import_extra("transformers", "transformers").utils.get_json_schema
        try:
            self.schema: Message = describe(function)
            hints = typing.get_type_hints(function, include_extras=True)
        except Exception as error:
            raise UsageError(
                f"the tool {getattr(function, '__name__', function)} must be a function with type "
                f"hints, and a docstring whose `Args:` describe each parameter: {error}"
            ) from error
        self.name: str = self.schema["function"]["name"]
        self._types: dict[str, pydantic.TypeAdapter[Any]] = {}
        for name in self.schema["function"]["parameters"]["properties"].keys() & hints.keys():
            with contextlib.suppress(pydantic.PydanticUserError):  # a class that JSON cannot hold
                self._types[name] = pydantic.TypeAdapter(hints[name])

    def bind(self, environment: object, arguments: Mapping[str, Any]) -> Job:
        """The call, once its arguments have been checked."""
        function = getattr(environment, self.name) if self.is_method else self._function
        inspect.signature(function).bind(**arguments)
        checked = dict(arguments)
        for name in (name for name in arguments if name in self._types):
            try:
                checked[name] = self._types[name].validate_python(arguments[name])
            except pydantic.ValidationError as error:
                raise TypeError(f"argument {name!r}: {error.errors()[0]['msg']}") from None
        return functools.partial(function, **checked)


class Toolbox:
    """Tools by name, with the schemas that their signatures and docstrings give.

    Args:
        sources: Functions, their names as in "tools.py:add", or the names of some `methods`.
        methods: Those of the environment's class.
        timeout: The seconds that a call may take.
    """

    def __init__(
        self, sources: Sequence[ToolSource], methods: Mapping[str, Any], timeout: float
    ) -> None:
        self._timeout, self._tools = timeout, dict[str, _Tool]()
        for source in sources:
            if isinstance(source, str) and source in methods:
                tool = _Tool(methods[source], is_method=True)
            else:
                function = rl_core.load("tool", source) if isinstance(source, str) else source
                tool = _Tool(function, is_method=False)
            if tool.name in self._tools:
                raise UsageError(f"two tools are named {tool.name!r}")
            self._tools[tool.name] = tool
        self.schemas = [tool.schema for tool in self._tools.values()]

    @classmethod
    def of(
        cls, sources: Sequence[ToolSource], environments: Environments | None, timeout: float
    ) -> Self | None:
        """These tools, with all the methods of an environment that has no `step`."""
        methods = environments.methods if environments else {}
        if environments and not environments.has_step:
            sources = [*sources, *(name for name in methods if name not in sources)]
        return cls(sources, methods, timeout) if sources else None

    async def __call__(self, game: Game, calls: Sequence[Message]) -> list[tuple[Message, bool]]:
        """Make a turn's calls. For each, give the reply and whether that is an error.

        Functions run side by side. Methods share their instance, and so run in order.
        """
        together, in_order = asyncio.Semaphore(MAX_AT_ONCE), asyncio.Semaphore()

        async def answer(call: Message) -> tuple[Message, bool]:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            is_method = name in self._tools and self._tools[name].is_method
            async with in_order if is_method else together:
                result = await self._result(game, name, arguments)
            return reply(name, call["id"], result), isinstance(result, Exception)

        answers = asyncio.gather(*map(answer, calls))
        game.clock.pause_until(answers)
        return await answers

    async def _result(self, game: Game, name: str, arguments: Mapping[str, Any]) -> object:
        if name not in self._tools:
            return LookupError(f"there is no tool {name!r}. {did_you_mean(name, self._tools)}")
        tool = self._tools[name]
        # In lockstep, a method waits for all other episodes, which its time must not include.
        limit = asyncio.timeout(None if tool.is_method and game.queue.lockstep else self._timeout)
        try:
            with contextlib.closing(Worker()) as own:
                submit = game.submit if tool.is_method else own.submit
                async with limit:
                    return await outcome(tool.bind(game.environment, arguments), submit)
        except Exception as error:
            late = TimeoutError(f"no answer within {self._timeout:g} s")
            return late if limit.expired() else error


def reply(name: str, call_id: str, result: object) -> Message:
    """The message that gives the model a tool's result, or its exception."""
    if isinstance(result, Exception):
        result = json.dumps({"error": f"{type(result).__name__}: {result}"}, ensure_ascii=False)
    # A model's JSON can hold half of a surrogate pair, which no tokenizer takes.
    name, content = (str(x).encode(errors="replace").decode() for x in (name, result))
    return {"role": "tool", "name": name, "tool_call_id": call_id, "content": content}
