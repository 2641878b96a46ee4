"""The tokens with which a chat template ends the model's turn."""

from __future__ import annotations

from collections.abc import Collection
from os.path import commonprefix
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Message = dict[str, Any]

# An example shows a template's habits before there is any data. None of it is ever trained on.
QUESTION: Message = {"role": "user", "content": "Where is Lima"}
ANSWER: Message = {"role": "assistant", "content": "In Peru"}
FOLLOW_UP: Message = {"role": "user", "content": "Thanks"}
FUNCTION: Message = {"name": "look_up", "arguments": {"country": "In Peru"}}
CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "id": "call00000", "function": FUNCTION}],
}
RESULT: Message = {"role": "tool", "name": "look_up", "tool_call_id": "call00000", "content": "Yes"}


class TurnEnds(NamedTuple):
    """The token that ends an answer, and any other that ends a tool call. Either may be None."""

    answer: int | None = None
    call: int | None = None


def turn_ends(tokenizer: PreTrainedTokenizerBase, eos: Collection[int]) -> TurnEnds:
    """Find the template's ends of a turn, such as `<|im_end|>`, which `eos` may well lack."""
    if not getattr(tokenizer, "chat_template", None):
        return TurnEnds()
    added = tokenizer.added_tokens_decoder

    def tags(after: Message, *messages: Message, prompt: bool = False) -> list[int]:
        """The added tokens that follow a message's words, in a conversation of these."""
        try:
            text = tokenizer.apply_chat_template(
                [QUESTION, *messages], tokenize=False, add_generation_prompt=prompt
            )
        except Exception:  # a template may raise anything, and will again for real messages
            return []
        tail = text.partition(after["content"])[2]
        tokens = tokenizer.encode(tail, add_special_tokens=False)
        known = (token for token in tokens if token != tokenizer.unk_token_id)
        return [token for token in known if token in added and added[token].content.strip()]

    # Some templates open the next turn unasked. Others end a turn only by the next one's role.
    opening = tags(QUESTION, prompt=True)[1:]
    last, earlier = tags(ANSWER, ANSWER), tags(ANSWER, ANSWER, FOLLOW_UP)
    closing = [token for token in last if token not in opening or token in eos]
    if not last:
        next_role = tags(ANSWER, CALL, RESULT)[len(tags(ANSWER, CALL)) :]
        return TurnEnds(next(iter(earlier), None), next(iter(next_role), None))
    # What only the last turn has, such as Phi-3's EOS, ends the conversation.
    answer = next(reversed(commonprefix([closing, earlier]) or closing), None)  # noqa: RUF071
    of_call = tags(ANSWER, CALL)
    is_closed = not of_call or not {answer, *eos}.isdisjoint(of_call)
    return TurnEnds(answer, None if is_closed else of_call[-1])
