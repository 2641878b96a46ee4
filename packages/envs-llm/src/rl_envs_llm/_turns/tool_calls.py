"""Reading the model's turn as a message, with its reasoning and its tool calls."""

import json
import re
from collections.abc import Sequence

from rl_core import UsageError
from rl_envs_llm._model.causal_lm import CausalLM
from rl_envs_llm._model.turn_ends import FUNCTION, Message
from rl_envs_llm._turns.episode import Call
from rl_envs_llm._turns.messages import read_call

_BARE_CALL = r'\{\s*"(?:type"\s*:\s*"function|name"\s*:\s*"[^"]*"\s*,\s*"(?:parameters|arguments))"'


class TurnReader:
    """Parses a turn by the tokenizer's `response_template`, or else finds its calls as JSON.

    Args:
        lm: The model.
        written_call: How the template writes the example `FUNCTION`, if calls are answered.
    """

    def __init__(self, lm: CausalLM, written_call: str | None) -> None:
        self._tokenizer, self._ends = lm.tokenizer, lm.eos_token_ids
        self.parses = bool(getattr(self._tokenizer, "response_template", None))
        self._opening: str | None = None  # the tag before a call's JSON
        if self.parses or written_call is None:
            return
        written_call = written_call.rpartition("</think>")[2]
        tags = re.findall(r"<[^<>/\s]+>|\[[A-Z_]+\]", written_call.partition("{")[0])
        self._opening = tags[-1] if tags else ""
        try:
            found = [call["function"] for call in self._read_json(written_call)[1]]
        except ValueError:
            found = []
        if found != [FUNCTION]:
            raise UsageError(
                f"the chat template writes a tool call as {written_call.strip()[:200]!r}. To read "
                "anything but JSON, the tokenizer needs a response_template"
            )

    def __call__(self, call: Call, tools: Sequence[Message] | None) -> Message:
        """The turn as a message. A malformed tool call is a ValueError."""
        content, calls, fields = call.text, list[Message](), {}
        if self.parses:
            try:
                fields = self._tokenizer.parse_response(
                    call.tokens, prefix=call.context, tools=tools
                )
                calls = [read_call(each) for each in fields.pop("tool_calls", None) or ()]
            except Exception as error:  # the parser has no error of its own
                raise ValueError(str(error)) from error
            end = self._tokenizer.decode(call.tokens[-1:]) * (call.tokens[-1] in self._ends)
            content = (fields.get("content") or "").removesuffix(end)
        elif self._opening is not None:
            thinking = self._tokenizer.decode(call.context[-4:]).rstrip().endswith("<think>")
            thoughts, closing, said = self.as_written(call).rpartition("</think>")
            if closing or not (thinking or said.lstrip().startswith("<think>")):  # else a draft
                said, calls = self._read_json(said)
                content = thoughts + closing + said if calls else content
        message = {**fields, "role": "assistant", "content": content}
        return message | ({"tool_calls": calls} if calls else {})

    def as_written(self, call: Call) -> str:
        """The turn's text, with its special tokens but for one that ended it."""
        has_end = call.tokens[-1] in self._ends
        return self._tokenizer.decode(call.tokens[:-1] if has_end else call.tokens)

    def _read_json(self, text: str) -> tuple[str, list[Message]]:
        """The words before the calls, and the calls."""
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
            calls += map(read_call, value if isinstance(value, list) else [value])
        return content.rstrip(), calls
