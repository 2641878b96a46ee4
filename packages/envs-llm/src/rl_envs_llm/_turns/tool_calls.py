"""Reading the tool calls in a model's turn."""

import json
import re
from collections.abc import Sequence
from typing import Any

from rl_core import UsageError
from rl_envs_llm._turns.chat import ChatFormat, Message

_BARE_CALL = r'\{\s*"(?:type"\s*:\s*"function|name"\s*:\s*"[^"]*"\s*,\s*"(?:parameters|arguments))"'
_EXAMPLE = {"name": "rlcore_tool", "arguments": {"text": "a"}}


class CallReader:
    """Uses the tokenizer's `response_template`; or else reads JSON where the chat template puts it.

    Args:
        chat: The format, which offers the tools.
        schemas: The tools'.
    """

    def __init__(self, chat: ChatFormat, schemas: Sequence[Message]) -> None:
        self._tokenizer, self._schemas = chat.tokenizer, list(schemas)
        offer = chat.render([{"role": "user", "content": "?"}], "tools")
        if not all(schema["function"]["name"] in offer for schema in schemas):
            raise UsageError(
                "the model's chat template does not offer tools; set module.chat_template to one "
                "that does, or answer the model's text with env.environment"
            )
        chat.check_replies("tool")
        self._opening: str | None = None
        if getattr(self._tokenizer, "response_template", None):
            return
        written = chat.written_call(**_EXAMPLE)  # type: ignore[arg-type]
        tags = re.findall(r"<[^<>/\s]+>|\[[A-Z_]+\]", written.partition("{")[0])
        self._opening = tags[-1] if tags else ""
        try:
            found = self._read_json(written)["tool_calls"]
        except ValueError:
            found = None
        if found != [_call(_EXAMPLE)]:
            raise UsageError(
                f"the chat template writes a tool call as {written.strip()[:200]!r}. To read "
                "anything but JSON, the tokenizer needs a response_template"
            )

    def __call__(self, before: list[int], turn: list[int], text: str) -> Message:
        """The turn as a message, with a list of `tool_calls`. A malformed one is a ValueError.

        Args:
            before: The tokens before the turn.
            turn: Its own.
            text: Its text, with special tokens but for the one that ended it.
        """
        if self._opening is not None:
            thinking = self._tokenizer.decode(before[-4:]).rstrip().endswith("<think>")
            thoughts, closing, said = text.rpartition("</think>")  # a call in there is a draft
            if not closing and (thinking or said.lstrip().startswith("<think>")):
                return {"role": "assistant", "content": text, "tool_calls": []}
            message = self._read_json(said)
            return message | {"content": thoughts + closing + message["content"]}
        try:
            message = self._tokenizer.parse_response(turn, prefix=before, tools=self._schemas)
            calls = [_call(x["function"]) for x in message.get("tool_calls") or ()]
        except Exception as error:  # the parser has no error of its own
            raise ValueError(str(error)) from error
        content = message.get("content") or ""
        return {**message, "role": "assistant", "content": content, "tool_calls": calls}

    def _read_json(self, text: str) -> Message:
        if self._opening:
            content, *pieces = text.split(self._opening)
        else:  # JSON is a call if it starts as one does, and a semicolon may part several
            first, *pieces = re.split(rf"(?:^|;|<\|\w+\|>)\s*(?={_BARE_CALL})", text)
            content, pieces = (text, []) if first.strip() else ("", pieces)
        calls: list[Message] = []
        for piece in pieces:
            try:
                value, _ = json.JSONDecoder().raw_decode(piece.lstrip())
            except RecursionError:
                raise ValueError("it is nested too deeply") from None
            calls += map(_call, value if isinstance(value, list) else [value])
        content = content.rstrip() if calls else content
        return {"role": "assistant", "content": content, "tool_calls": calls}


def _call(value: Any) -> Message:
    if isinstance(value, dict) and isinstance(value.get("name"), str):
        arguments = value.get("arguments", value.get("parameters", {}))
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if isinstance(arguments, dict):
            return {"type": "function", "function": {"name": value["name"], "arguments": arguments}}
    raise ValueError('it must be an object with a "name" and an object of "arguments"')
