"""Between a client's messages and the model's tokens."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from rl_core import UsageError
from rl_envs_llm._model.causal_lm import CausalLM
from rl_envs_llm._model.turn_ends import CALL, QUESTION, Message
from rl_envs_llm._turns.chat import ChatFormat
from rl_envs_llm._turns.episode import Call
from rl_envs_llm._turns.messages import Prompt, read_prompt
from rl_envs_llm._turns.tool_calls import TurnReader


class Chat:
    """Turns messages into a call's context, and a call into a message, as an endpoint must.

    Args:
        model: One whose tokenizer has a chat template.
        chat_template_kwargs: Variables of the template, for every call.

    Attributes:
        parses: Whether a message's content may differ from its call's text, even with no tools.
    """

    def __init__(
        self, model: CausalLM, *, chat_template_kwargs: Mapping[str, Any] | None = None
    ) -> None:
        if not getattr(model.tokenizer, "chat_template", None):
            raise UsageError("the model's tokenizer has no chat template, which messages need")
        self._model, self._format = model, ChatFormat(model, options=chat_template_kwargs)
        self._plain_reader = TurnReader(model, None)
        self.parses = self._plain_reader.parses

    def context(
        self,
        messages: Sequence[Message],
        tools: Sequence[Message] = (),
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The tokens after which the model answers. What the template would omit is refused.

        A special token's text in a user's or a tool's message stays text, and cannot forge a turn.
        """
        place, columns = "the request", {"chat_template_kwargs": chat_template_kwargs}
        prompt = Prompt(read_prompt([*messages], place), {**columns, "tools": [*tools]}, place)
        opened = self._format.open(prompt)
        conversation = opened.holding()
        for message in opened.messages:
            if message["role"] in ("user", "tool"):
                conversation = self._format.replied(conversation, message)
            else:
                conversation = conversation.then(message)
        conversation = dataclasses.replace(conversation, is_begun=False)
        context = self._format.context(conversation)
        fits = len(context) < (self._model.context_length or math.inf)  # else the caller refuses it
        if fits and (fault := self._format.fault(conversation)):
            raise UsageError(fault)
        if tools:
            _ = self._tool_reader  # which refuses a template whose calls cannot be read
        return context

    def read(self, call: Call, tools: Sequence[Message] = ()) -> Message:
        """The model's turn, with any reasoning and tool calls. A malformed call stays text."""
        reader = self._tool_reader if tools else self._plain_reader
        try:
            message = reader(call, tools or None)
            if tools or "tool_calls" not in message:
                return message
        except ValueError:
            pass
        return {"role": "assistant", "content": call.text}

    @functools.cached_property
    def _tool_reader(self) -> TurnReader:
        example = self._format.open(Prompt([QUESTION], {}, "the request"))
        return TurnReader(self._model, self._format.turn_text(example, CALL))
