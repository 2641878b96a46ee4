"""Chat messages: reading the forms that people write, into the one that templates take."""

import json
import re
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from rl_core import UsageError, refuse
from rl_envs_llm._model.turn_ends import Message

REASONING = ("reasoning_content", "thinking", "reasoning")
MEDIA = ("image", "images", "image_url", "video", "videos", "audio", "audios")
_ROLES = {
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
    "human": "user",
}
_TRAINED = ("weight", "train", "loss")  # as OpenAI, Axolotl and ms-swift switch a turn off
MAX_CHARACTERS = 1_000_000


class Prompt(NamedTuple):
    """A row of the data.

    Attributes:
        content: A string or a list of messages.
        columns: The row's other entries.
        place: Where the row is, for errors.
        answers: Its written continuations: a demonstration's, or a chosen and a rejected one.
        verbatim: Whether it is raw text, even for a model that has a chat template.
    """

    content: str | list[Message]
    columns: dict[str, Any]
    place: str
    answers: tuple[list[Message], ...] = ()
    verbatim: bool = False

    def extended(self, text: str) -> "Prompt":
        """The same row with more text at the end of its prompt."""
        if isinstance(self.content, str):
            return self._replace(content=self.content + text)
        *earlier, last = self.content
        return self._replace(content=[*earlier, last | {"content": last["content"] + text}])

    def template_columns(self) -> dict[str, Any]:
        """The row's entries that change what a chat template shows, unless they are empty."""
        names = ("system", "tools", "functions", "chat_template_kwargs")
        return {name: x for name in names if is_given(x := self.columns.get(name)) and x != "[]"}

    def row(self) -> dict[str, Any]:
        """A copy of the whole row, so that code which changes it spoils no other episode."""
        return _copied({**self.columns, "prompt": self.content})


def _copied(value: Any) -> Any:
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    if type(value) is list:
        return [*map(_copied, value)]
    return value.copy() if isinstance(value, np.ndarray | set) else value


def read_content(value: object, what: str) -> str | list[Message]:
    """A string or messages, checked. `what` names the value, for errors."""
    if isinstance(value, str):
        return _checked(value, what)
    if not isinstance(value, list):
        raise _misfit(value, what)
    return [_message(each, what) for each in value]


def read_prompt(value: object, what: str) -> str | list[Message]:
    """A string or messages, checked as by `read_content`, and refused if empty."""
    content = "" if value is None else read_content(value, what)
    if not (content.strip() if isinstance(content, str) else any(map(says_something, content))):
        raise UsageError(f"{what} is empty")
    return content


def read_call(value: object) -> Message:
    """A tool call whose arguments are an object. A malformed one is a ValueError."""
    given = {**value} if isinstance(value, Mapping) else {}
    function = given.get("function", given)
    if isinstance(function, Mapping) and isinstance(function.get("name"), str):
        arguments = function.get("arguments", function.get("parameters")) or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if isinstance(arguments, dict):
            call = given if "function" in given else {x: given[x] for x in given.keys() & {"id"}}
            call.setdefault("type", "function")
            return call | {"function": {"name": function["name"], "arguments": arguments}}
    raise ValueError('it must be an object with a "name" and an object of "arguments"')


def from_json(value: object, what: str) -> Any:
    """Parse a value if it is text, since tables and some data sets hold lists as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise UsageError(f"{what} is not valid JSON: {reprlib.repr(value)}") from None


def is_given(value: object) -> bool:
    """Whether a value is more than an empty cell's None, NaN, blank text or empty list."""
    if isinstance(value, str):
        return bool(value.strip())
    if isinstance(value, list | dict):
        return bool(value)
    return value is not None and not (isinstance(value, float) and value != value)


def says_something(message: Message) -> bool:
    return any(is_given(message.get(key)) for key in ("content", "tool_calls", *REASONING))


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and all(message.get(key) != 0 for key in _TRAINED)


def split_reasoning(message: Message) -> tuple[str, Message]:
    """An assistant's reasoning, from a field or from its `<think>` tags; and the rest of it."""
    rest = {key: value for key, value in message.items() if key not in REASONING}
    if field := next(filter(None, map(message.get, REASONING)), None):
        return str(field).strip(), rest
    thought, closing, answer = message["content"].rpartition("</think>")
    if not closing:
        return "", rest
    return thought.strip().removeprefix("<think>").strip(), rest | {"content": answer.lstrip()}


def variations(message: Message, *, is_learnt: bool) -> Iterator[tuple[str, Message]]:
    """The message with one field changed, for each field that a template must show.

    Once a turn is history, templates may drop its words beside a call.
    """
    calls = message.get("tool_calls") or []
    if message["content"].strip() and (is_learnt or not calls):
        yield "content", message | {"content": f"{message['content']} ?"}
    if message.get("name") and message["role"] != "tool":
        yield "name", message | {"name": f"{message['name']}2"}
    for index, call in enumerate(calls):
        function = call["function"] | {"arguments": {**call["function"]["arguments"], "other": 1}}
        others = [*calls[:index], call | {"function": function}, *calls[index + 1 :]]
        yield "tool calls", message | {"tool_calls": others}


def _message(given: object, what: str) -> Message:
    if not isinstance(given, Mapping):
        raise _misfit(given, what)
    sharegpt = {"from": "role", "value": "content"} if given.get("role") is None else {}
    message: Message = {sharegpt.get(key) or key: value for key, value in given.items()}
    if not isinstance(message.get("role"), str):
        raise _misfit(given, what)
    role = message["role"].strip().lower()
    message["role"], calls = _ROLES.get(role, role), message.get("tool_calls")
    if role == "function_call":
        message["role"], calls, message["content"] = "assistant", message.get("content"), ""
    if is_given(calls := calls or message.pop("function_call", None)):
        message["tool_calls"] = _calls(calls, what)
    else:
        message.pop("tool_calls", None)  # many templates ask only whether there is such a key
    for key in (key for key in (*MEDIA, "refusal") if is_given(message.get(key))):
        refuse(f"{what} has a message with {key!r}, which cannot be trained on")
    for key in (key for key in _TRAINED if message.get(key) not in (None, 0, 1)):
        refuse(f"{what} has a message whose {key!r} is {message[key]!r}, not 0 or 1")
    if message.get("content") is None and not says_something(message):
        raise _misfit(given, what)
    return message | {"content": _text(message.get("content"), what)}


def _calls(given: object, what: str) -> list[Message]:
    calls = from_json(given, f"a tool call of {what}")
    try:
        return [read_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    except ValueError as error:
        raise UsageError(f"{what} has a malformed tool call: {error}") from None


def _text(content: object, what: str) -> str:
    """A message's content, which may come as a list of parts."""
    texts = []
    for part in content if isinstance(content, list) else ["" if content is None else content]:
        if isinstance(part, Mapping) and not str(part.get("type", "text")).endswith("text"):
            raise UsageError(f"{what} has a part of type {part['type']!r}; only text is supported")
        if not isinstance(text := part.get("text") if isinstance(part, Mapping) else part, str):
            raise UsageError(f"{what} has the content {reprlib.repr(content)}, which is not text")
        texts.append(text)
    return _checked("".join(texts), what)


def _checked(text: str, what: str) -> str:
    if len(text) > MAX_CHARACTERS:
        raise UsageError(f"{what} is past the limit of {MAX_CHARACTERS:,} characters")
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise UsageError(f"{what} has half of a surrogate pair, which is not text")
    return text


def _misfit(value: object, what: str) -> UsageError:
    return UsageError(
        f"{what} has {reprlib.repr(value)}; it must be a string, or a list of messages such as "
        '{"role": "user", "content": "Hello"}'
    )
