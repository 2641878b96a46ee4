"""From prompts and replies to tokens."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from os.path import commonprefix
from typing import TYPE_CHECKING, Any

from rl_core import UsageError

if TYPE_CHECKING:
    from rl_envs_llm._model.causal_lm import CausalLM

Message = dict[str, Any]
_ASKED, _SAID, _TOLD, _QUOTED = (f"rlcore{x}" for x in ("asked", "said", "told", "quoted"))
_QUESTION = {"role": "user", "content": _ASKED}
_CALL_ID = "call00000"  # Mistral's template needs nine characters
_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")


class ChatFormat:
    """Writes prompts and replies as the model expects them: through its template, or as text.

    Args:
        lm: The model.
        chat: Whether to use the template; by default, if the tokenizer has one.
        system: A system message for the prompts that have none.
        tools: The JSON schemas of the tools that the template should offer.
        options: Further variables of the template.
    """

    def __init__(
        self,
        lm: CausalLM,
        *,
        chat: bool | None,
        system: str | None = None,
        tools: Sequence[Message] = (),
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self.tokenizer, self._vocab_size, self._ends = lm.tokenizer, lm.vocab_size, lm.eos_token_ids
        has_template = bool(getattr(self.tokenizer, "chat_template", None))
        if chat and not has_template:
            raise UsageError("chat is on, but the model's tokenizer has no chat template")
        self.chat = has_template if chat is None else chat
        self._lack = "chat is off" if has_template else "the model's tokenizer has no chat template"
        uses = {"is a system message": system is not None, "are tools": tools}
        for what, used in {**uses, "are chat_template_kwargs": options}.items():
            if used and not self.chat:
                raise UsageError(f"there {what}, but {self._lack}")
        self._system, self._options = system, {**(options or {}), "tools": list(tools) or None}
        for name in options or ():
            if name not in str(self.tokenizer.chat_template):
                raise UsageError(f"the chat template has no variable {name!r}")

    def encode(self, prompts: Sequence[Any], places: Sequence[str]) -> list[list[int]]:
        """The tokens of strings or lists of messages. `places` name them, for errors."""
        written = list(map(self._write, prompts, places))
        chains: dict[int, list[int]] = {}
        for special in {special for _, special in written}:
            rows = [row for row, (_, wanted) in enumerate(written) if wanted == special]
            chains.update(
                zip(rows, self._tokens([written[i][0] for i in rows], special), strict=True)
            )
        return [self._known(chains[row], place) for row, place in enumerate(places)]

    def reply(self, reply: str | list[Message], after: int) -> list[int]:
        """The tokens between a turn that ended in the token `after` and the model's next turn."""
        if isinstance(reply, str) and not self.chat:
            return self._known(self._continuing(reply), "a reply")
        if not self.chat:
            raise UsageError(f"a reply is a list of messages, but {self._lack}")
        messages = [{"role": "user", "content": reply}] if isinstance(reply, str) else reply
        quoted: list[str] = []

        def set_aside(match: re.Match[str]) -> str:
            quoted.append(match[0])
            return _QUOTED

        # A special token's text in a reply stays text, so that no reply can forge a turn.
        messages = [{**x, "content": self._special.sub(set_aside, x["content"])} for x in messages]
        text = self._after_a_turn(messages, called=messages[0]["role"] == "tool" and self._calls)
        # The turn has closed itself. Some templates have no such tag, and a role's is then an EOS.
        own = self.tokenizer.decode([after])
        if after in self._ends or self._special.fullmatch(own):
            closing = [own, self.closing_tag] if after in self._ends and self.closing_tag else [own]
            text = re.sub(rf"^\s*({_any_of(closing).pattern})", "", text)
        first, *others = text.split(_QUOTED, len(quoted))
        tokens = self._continuing(first)
        for special, piece in zip(quoted, others, strict=False):
            tokens += self._continuing(special, split_special_tokens=True) + self._continuing(piece)
        return self._known(tokens, "a reply")

    def turn(self, message: Message, place: str) -> list[int]:
        """The tokens with which the model would say a message, and end its turn."""
        if not self.chat:
            return self._known(self._continuing(message["content"]) + self._ends[:1], place)
        asking = self.render([_QUESTION], place)
        text = self.render([_QUESTION, message], place, prompt=False)
        if not text.startswith(asking):
            raise UsageError(
                f"the chat template writes a turn of {place} otherwise than it prompts for one; "
                "chat_template_kwargs, such as enable_thinking, must fit the data"
            )
        text = text[len(asking) :]
        closing = self._end if self.closing_tag is None else _any_of([self.closing_tag])
        if stop := max(
            (x.end() for end in (closing, self._end) for x in end.finditer(text)), default=0
        ):
            return self._known(self._continuing(text[:stop]), place)
        return self._known(self._continuing(text) + self._ends[:1], place)

    def written_call(self, name: str, arguments: Message) -> str:
        """How the template writes a turn that calls a tool, from where the model takes over."""
        asking = self.render([_QUESTION], "a prompt").partition(_ASKED)[2]
        text = self.render([_QUESTION, _calling(name, arguments)], "a tool call", prompt=False)
        text = text.partition(_ASKED)[2]
        shared = commonprefix([asking, text])  # noqa: RUF071
        return text[len(re.sub(r"<[^<>]*$", "", shared)) :]  # two tags may start alike

    def render(self, messages: list[Message], what: str, *, prompt: bool = True) -> str:
        begun = prompt and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=prompt and not begun,
                continue_final_message=begun,
                **self._options,
            )
        except Exception as error:
            raise UsageError(f"the chat template refuses {what}: {error!r}") from error

    def check_replies(self, role: str) -> None:
        """Refuse a template that would drop a reply from "user" or "tool"."""
        message = {"role": role, "name": "tool", "content": _TOLD}
        if _TOLD not in self._after_a_turn([message], called=role == "tool" and self._calls):
            raise UsageError(f"the chat template does not write the messages of a {role}")

    @functools.cached_property
    def closing_tag(self) -> str | None:
        """The special token with which the template ends the model's turn, if any."""
        text = self.render(
            [_QUESTION, {"role": "assistant", "content": _SAID}], "a turn", prompt=False
        )
        found = self._special.match(text.rpartition(_SAID)[2].lstrip())
        return found and found[0]

    def _write(self, prompt: Any, place: str) -> tuple[str, bool]:
        """A prompt's text, and whether the tokenizer should add its special tokens to that."""
        if not isinstance(prompt, str) and not self.chat:
            raise UsageError(f"{place} is a list of messages, but {self._lack}")
        if isinstance(prompt, str):
            has_bos = bool(bos := self.tokenizer.bos_token) and prompt.startswith(bos)
            if not self.chat or has_bos or prompt.lstrip().startswith(self._first_tags):
                if self._system is not None:
                    raise UsageError(f"{place} holds the chat template, so it cannot take `system`")
                return prompt, not has_bos
            prompt = [{"role": "user", "content": prompt}]
        if self._system is not None and prompt[0]["role"] != "system":
            prompt = [{"role": "system", "content": self._system}, *prompt]
        return self.render(prompt, place), False

    def _after_a_turn(self, messages: list[Message], *, called: bool) -> str:
        """What follows the words of a turn. It is cut from a made-up conversation.

        The real one would not do, since templates rewrite earlier turns, as by dropping thoughts.
        """
        turn: Message = {"role": "assistant", "content": _SAID}
        if called:  # one call, since some templates refuse more
            turn = _calling(messages[0].get("name", "tool"), {"text": _SAID})
            messages = [{**x, "tool_call_id": _CALL_ID} for x in messages]
        text = self.render([_QUESTION, turn, *messages], "a reply")
        text = text.split(_SAID, 1)[-1]
        if called:  # the rest of the call is the model's
            return text[end.start() :] if (end := self._end.search(text)) else ""
        return text

    @functools.cached_property
    def _calls(self) -> bool:
        """Whether a tool's reply can be cut from after a call; if not, from after plain words."""
        message = {"role": "tool", "name": "tool", "content": _TOLD}
        return _TOLD in self._after_a_turn([message], called=True)

    @functools.cached_property
    def _first_tags(self) -> tuple[str, ...]:
        """With one of these a prompt starts if it has been through the template."""
        try:
            return tuple(_TAG.findall(self.render([_QUESTION], "").partition(_ASKED)[0]))
        except UsageError:  # it will say so of the real prompt
            return ()

    @functools.cached_property
    def _special(self) -> re.Pattern[str]:
        added = self.tokenizer.added_tokens_decoder.values()
        return _any_of([_QUOTED, *(token.content for token in added if token.special)])

    @functools.cached_property
    def _end(self) -> re.Pattern[str]:
        return _any_of([self.tokenizer.decode([token]) for token in self._ends])

    def _continuing(self, text: str, **options: bool) -> list[int]:
        """Tokens for the middle of a chain. SentencePiece would put a space before a text."""
        lead, both, alone = self._tokens(["\n", f"\n{text}", text], False, **options)
        return both[len(lead) :] if both[: len(lead)] == lead else alone

    def _tokens(self, texts: list[str], special: bool, **options: bool) -> list[list[int]]:
        # The caller, not the tokenizer, reports a length.
        encoded = self.tokenizer(texts, add_special_tokens=special, verbose=False, **options)
        return encoded["input_ids"]

    def _known(self, chain: list[int], place: str) -> list[int]:
        if max(chain, default=0) >= self._vocab_size:
            raise UsageError(
                f"{place} has the token {max(chain)}, which the tokenizer knows but the model, "
                f"with {self._vocab_size:,}, does not"
            )
        return chain


def _calling(name: str, arguments: Message) -> Message:
    call = {"type": "function", "id": _CALL_ID, "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _any_of(texts: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
