"""Python functions that the model can call."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import rl_core
from rl_core import UsageError, did_you_mean, import_extra
from rl_envs_llm._calling import call_all
from rl_envs_llm._model.turn_ends import Message

ToolSource = Callable[..., Any] | str


class Toolbox:
    """Tools by name, with the schemas that their signatures and docstrings give.

    Args:
        sources: Functions, or their names as in "tools.py:add".
        timeout: The seconds that a call may take.
    """

    def __init__(self, sources: Sequence[ToolSource], timeout: float) -> None:
        describe = import_extra("transformers", "transformers").utils.get_json_schema
        self._timeout, self._tools = timeout, dict[str, Callable[..., Any]]()
        self.schemas: list[Message] = []
        for source in sources:
            tool = rl_core.load("tool", source) if isinstance(source, str) else source
            try:
                self.schemas.append(describe(tool))
            except Exception as error:
                raise UsageError(
                    f"the tool {getattr(tool, '__name__', tool)} must be a function with type "
                    f"hints, and a docstring whose `Args:` describe each parameter: {error}"
                ) from error
            if (name := self.schemas[-1]["function"]["name"]) in self._tools:
                raise UsageError(f"two tools are named {name!r}")
            self._tools[name] = tool

    def __call__(self, calls: Sequence[Message]) -> list[tuple[Message, bool]]:
        """Make all the calls at once. For each, give the reply and whether that is an error."""
        functions = [call["function"] for call in calls]
        jobs = [functools.partial(self._call, x["name"], x["arguments"]) for x in functions]
        results = call_all(jobs, threads=True, timeout=self._timeout)
        replies = []
        for call, result in zip(calls, results, strict=True):
            if isinstance(result, TimeoutError) and not result.args:
                result = TimeoutError(f"no answer within {self._timeout:g} s")
            message = reply(call["function"]["name"], call["id"], result)
            replies.append((message, isinstance(result, Exception)))
        return replies

    def _call(self, name: str, arguments: dict[str, Any]) -> Any:
        if name not in self._tools:
            raise LookupError(f"there is no tool {name!r}. {did_you_mean(name, self._tools)}")
        return self._tools[name](**arguments)


def reply(name: str, call_id: str, result: object) -> Message:
    if isinstance(result, Exception):
        result = json.dumps({"error": f"{type(result).__name__}: {result}"}, ensure_ascii=False)
    # A model's JSON can hold half of a surrogate pair, which no tokenizer takes.
    name, content = (str(x).encode(errors="replace").decode() for x in (name, result))
    return {"role": "tool", "name": name, "tool_call_id": call_id, "content": content}
