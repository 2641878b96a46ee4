"""From conversations to the tokens that the model is shown, and those that it should answer."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from os.path import commonprefix
from typing import TYPE_CHECKING, Any

from rl_core import UsageError, did_you_mean, refuse
from rl_envs_llm._model.turn_ends import QUESTION, Message
from rl_envs_llm._turns.messages import Prompt, from_json, is_given, split_reasoning, variations

if TYPE_CHECKING:
    from rl_envs_llm._model.causal_lm import CausalLM

_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_ENCODING = threading.Lock()  # a tokenizer keeps a call's options in itself, for every thread


@dataclasses.dataclass(frozen=True)
class Conversation:
    """What the model is to be shown.

    Attributes:
        place: Where it comes from, for errors.
        messages: None at all, if it is `text` that no template writes.
        variables: The template's, with the `tools`.
        has_quotes: Whether a message has special tokens that are marked to stay text.
        is_begun: Whether the last message is the start of the model's, which it is to continue.
    """

    place: str
    messages: Sequence[Message] = ()
    text: str = ""
    variables: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    has_quotes: bool = False
    is_begun: bool = False

    def holding(self, *messages: Message) -> Conversation:
        """The conversation with these messages in place of its own."""
        return dataclasses.replace(self, messages=messages)

    def then(self, *messages: Message) -> Conversation:
        """The conversation with these finished messages after its own."""
        return dataclasses.replace(self, messages=[*self.messages, *messages], is_begun=False)


class ChatFormat:
    """Writes conversations as tokens: a context is what `apply_chat_template` gives for one.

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
        chat: bool | None = None,
        system: str | None = None,
        tools: Sequence[Message] = (),
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self._lm, self._tokenizer = lm, lm.tokenizer
        self._template = str(getattr(lm.tokenizer, "chat_template", None) or "")
        if chat and not self._template:
            raise UsageError("chat is on, but the model's tokenizer has no chat template")
        self.chat = bool(self._template) if chat is None else chat
        self._lack = (
            "chat is off" if self._template else "the model's tokenizer has no chat template"
        )
        uses = {"is a system message": system is not None, "are tools": tools}
        for what, used in {**uses, "are chat_template_kwargs": options}.items():
            if used and not self.chat:
                raise UsageError(f"there {what}, but {self._lack}")
        self._system, self._variables = system, dict[str, Any]()
        self._variables = self._with_variables(options or {}, list(tools), "the env")
        self._faults: dict[int, str | None] = {}  # by the hash of a conversation's outline

    def open(self, prompt: Prompt) -> Conversation:
        """A row's conversation, with its `system`, `tools` and `chat_template_kwargs`."""
        content, place, own = prompt.content, prompt.place, prompt.template_columns()
        if isinstance(content, str) and (
            prompt.verbatim or not self.chat or self._holds_template(content)
        ):
            reason = "it is raw text" if prompt.verbatim else "it holds the chat template"
            given = [*own, *["system"] * (self._system is not None)]
            for key in [*given, *self._variables.keys() & {"tools"}][:1]:
                refuse(f"{place} cannot be shown `{key}`: {reason if self.chat else self._lack}")
            return Conversation(place, text=content)
        if not self.chat:
            raise UsageError(f"{place} has a list of messages, but {self._lack}")
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        system = own.get("system", self._system)
        if system is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": str(system)}, *messages]
        elif "system" in own and messages[0]["content"] != system:
            refuse(f"{place} has both a column `system` and another system message")
        options = from_json(own.get("chat_template_kwargs", {}), f"the kwargs in {place}")
        tools = own.get("tools", own.get("functions", []))
        if isinstance(tools, str) and tools.lstrip().startswith("["):
            tools = from_json(tools, f"`tools` in {place}")
        variables = self._with_variables(options, tools, place)
        return Conversation(place, messages, variables=variables, is_begun=_is_begun(messages))

    def replied(self, conversation: Conversation, *replies: Message) -> Conversation:
        """Add replies, in which a special token's text stays text so that none forges a turn."""
        from transformers.utils.chat_template_utils import mark_control_tokens

        quoted = [
            x | {"content": mark_control_tokens(x["content"], self._special)} for x in replies
        ]
        has_quotes = conversation.has_quotes or quoted != [*replies]
        longer = conversation.then(*quoted)
        return dataclasses.replace(longer, has_quotes=has_quotes, is_begun=_is_begun(replies))

    def prompt(self, prompt: Prompt) -> list[int]:
        """The context of a row's first call. It refuses a row that the template cannot show."""
        conversation = self.open(prompt)
        if fault := self.fault(conversation):
            refuse(fault)
        return self.context(conversation)

    def context(self, conversation: Conversation) -> list[int]:
        """The tokens after which the model takes its turn."""
        if not (tokens := self._encode(conversation, self._asking(conversation))):
            raise UsageError(f"the prompt in {conversation.place} is empty")
        return tokens

    def turn(self, conversation: Conversation, context: list[int], message: Message) -> list[int]:
        """The tokens with which the model would say a message after `context`, and end its turn."""
        ends, text = self._lm.eos_token_ids, self.turn_text(conversation, message)
        said = f"{split_reasoning(message)[0]}{message['content']}{message.get('tool_calls', '')}"
        if self._ends_early.search(said):
            refuse(f"an answer in {conversation.place} goes on after an end of turn")
        whole = self._encode(conversation, self._asking(conversation) + text)
        tokens = whole[len(context) :] if whole[: len(context)] == context else self.appended(text)
        if length := next((n for n, token in enumerate(tokens, 1) if token in ends), 0):
            return tokens[:length]
        of_answer, of_call = self._lm.turn_ends
        closings = [of_call if "tool_calls" in message else None, of_answer]
        in_template = conversation.messages or self._holds_template(conversation.text)
        return tokens + [x for x in [*closings * bool(in_template), *ends] if x in ends][:1]

    def turn_text(self, conversation: Conversation, message: Message) -> str:
        """How the template writes an assistant's message, from where the model takes over."""
        thought, answer = split_reasoning(message)
        if not conversation.messages:
            if thought and answer["content"] == message["content"]:
                refuse(f"{conversation.place} has reasoning, which needs a chat template")
            return message["content"]
        asking, whole = self._asking(conversation), self._render(conversation.then(message))
        bare = self._render(conversation.then(answer)) if thought else whole
        if thought and asking.rstrip().endswith("</think>"):  # the prompt has switched it off
            refuse(_misfit(conversation, "an answer's reasoning"))
        opened = re.search(r"<think>(\s*)\Z", asking)
        if whole.startswith(asking) and (not thought or whole.count(thought) > bare.count(thought)):
            text = whole[len(asking) :]
            if not (opened and text.count("</think>") > 1):
                return text

        # A finished turn may lack its reasoning, or the start that the prompt writes for it.
        before = asking[: opened.start()] if opened else asking
        history = len(commonprefix([before, self._render(conversation)]))  # noqa: RUF071
        if not bare.startswith(before[:history]):
            if conversation.messages[0]["role"] == "system":  # which some move to the open question
                return self.turn_text(conversation.holding(*conversation.messages[1:]), message)
            raise UsageError(_misfit(conversation, "an answer"))
        shared = re.sub(r"<[^<>]*\Z", "", commonprefix([before, bare]))  # noqa: RUF071
        text = re.sub(r"\A\s*(<think>)?\s*</think>\s*", "", bare[len(shared) :])
        if opened:
            return f"{thought}{opened[1]}</think>{opened[1] * 2}{text}"
        if len(re.findall("<[^<>]+>", before[len(shared) :])) % 2:  # the start is not closed
            raise UsageError(_misfit(conversation, "an answer"))
        if thought and "</think>" in self._template:
            return f"<think>\n{thought}\n</think>\n\n{text}"
        if thought:
            refuse(_misfit(conversation, "an answer's reasoning"))
        return text

    def appended(self, text: str) -> list[int]:
        """A text's tokens in mid-chain, without the space that SentencePiece would put first."""
        lead, both, alone = (self._tokens(x, special=False) for x in ("\n", f"\n{text}", text))
        return self._known(both[len(lead) :] if both[: len(lead)] == lead else alone, "a text")

    def fault(
        self, conversation: Conversation, start: int = 0, answer: Message | None = None
    ) -> str | None:
        """What the template leaves out of the messages from `start` on, or of an answer to them.

        A field is shown if a change to it changes the text. Conversations with the same roles and
        fields are taken to fare alike, so each outline is tried once.
        """
        outline = [
            (each["role"], *(key for key, value in each.items() if is_given(value)))
            + (None,) * len(each.get("tool_calls", ()))
            for each in (*conversation.messages, answer or {"role": None})
        ]
        variables = {**conversation.variables, "tools": "tools" in conversation.variables}
        key = hash((start, conversation.is_begun, repr(variables), *outline))
        if key not in self._faults:
            self._faults[key] = next(self._left_out(conversation, start, answer), None)
        if (part := self._faults[key]) and not conversation.messages:
            return f"{conversation.place} has {part}, which needs a chat template"
        return part and (
            f"the chat template does not show {part} in {conversation.place}; leave that out, or "
            "set module.chat_template to one that does"
        )

    def _left_out(
        self, conversation: Conversation, start: int, answer: Message | None
    ) -> Iterator[str]:
        text, messages = self._asking(conversation), conversation.messages
        if "tools" in conversation.variables:
            others = {key: x for key, x in conversation.variables.items() if key != "tools"}
            if _gives(text, self._asking, dataclasses.replace(conversation, variables=others)):
                yield "the tools"
        for index, message in enumerate(messages):
            if index < start and message["role"] != "system":  # which some show only at times
                continue
            for field, changed in variations(message, is_learnt=False):
                other = conversation.holding(*messages[:index], changed, *messages[index + 1 :])
                if _gives(text, self._asking, other):
                    yield f"the {field} of the {message['role']}'s message"
        if answer is not None:
            turn = functools.partial(self.turn, conversation, self.context(conversation))
            for field, changed in variations(answer, is_learnt=True):
                if _gives(turn(answer), turn, changed):
                    yield f"the {field} of the assistant's message"

    def _with_variables(self, options: object, tools: object, place: str) -> dict[str, Any]:
        """The env's variables, and these. Tools add to the env's, and replace any of their name."""
        if not isinstance(options, Mapping):
            raise UsageError(f"the chat_template_kwargs in {place} must be a table of variables")
        given = {key: value for key, value in options.items() if value is not None}
        offered: dict[str, Message] = {}
        for listed in (self._variables.get("tools", []), given.pop("tools", []), tools):
            if not (isinstance(listed, list) and all(isinstance(x, Mapping) for x in listed)):
                refuse(f"`tools` in {place} must be a list of JSON schemas; rename any other use")
                continue
            offered |= {str(tool.get("function", tool).get("name")): tool for tool in listed}
        for name in (name for name in given if name not in self._variable_names):
            refuse(
                f"the chat template has no variable {name!r}, which {place} sets. "
                f"{did_you_mean(name, self._variable_names)}"
            )
        return self._variables | given | ({"tools": [*offered.values()]} if offered else {})

    def _holds_template(self, text: str) -> bool:
        return self.chat and text.lstrip().startswith(self._first_tags)

    def _asking(self, conversation: Conversation) -> str:
        """The text after which the model takes its turn."""
        if not conversation.messages:
            return conversation.text
        flag = "continue_final_message" if conversation.is_begun else "add_generation_prompt"
        return self._render(conversation, **{flag: True})

    def _render(self, conversation: Conversation, **flags: bool) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                [*conversation.messages], tokenize=False, **flags, **conversation.variables
            )
        except Exception as error:  # a template may raise anything
            reason = f"the chat template refuses {conversation.place}: {error!r}"
            raise UsageError(reason) from error

    def _encode(self, conversation: Conversation, text: str) -> list[int]:
        from transformers.utils.chat_template_utils import encode_marked_chat

        has_bos = bool(bos := self._tokenizer.bos_token) and text.startswith(bos)
        try:
            if conversation.has_quotes:
                with _ENCODING:
                    tokens = encode_marked_chat(self._tokenizer, text)
            else:
                tokens = self._tokens(text, special=not (conversation.messages or has_bos))
        except (TypeError, ValueError) as error:  # as for half of a surrogate pair, out of JSON
            raise UsageError(f"the tokenizer refuses {conversation.place}: {error}") from error
        return self._known(tokens, conversation.place)

    def _tokens(self, text: str, *, special: bool) -> list[int]:
        with _ENCODING:  # The caller, not the tokenizer, reports a length.
            return self._tokenizer.encode(text, add_special_tokens=special, verbose=False)

    def _known(self, chain: list[int], place: str) -> list[int]:
        if max(chain, default=0) >= self._lm.vocab_size:
            raise UsageError(
                f"{place} has the token {max(chain)}, which the tokenizer knows but the model, "
                f"with {self._lm.vocab_size:,}, does not"
            )
        return chain

    @functools.cached_property
    def _variable_names(self) -> set[str]:
        """The variables that the template reads, or that any of the tokenizer's templates does."""
        from transformers.utils.chat_template_utils import _get_template_variables

        given = self._tokenizer.chat_template
        templates = given.values() if isinstance(given, Mapping) else [given]
        try:
            return {name for each in templates for name in _get_template_variables(each)}
        except Exception as error:  # Jinja's, which only transformers imports
            raise UsageError(f"the chat template cannot be read: {error!r}") from error

    @functools.cached_property
    def _first_tags(self) -> tuple[str, ...]:
        """The tags with which a text may start that has already been through the template."""
        tags = [self._tokenizer.bos_token]
        with contextlib.suppress(UsageError):  # it will say so of the real prompt
            text = self._render(Conversation("", [QUESTION], variables=self._variables))
            tags += _TAG.findall(text.partition(QUESTION["content"])[0])
        return tuple(filter(None, tags))

    @functools.cached_property
    def _special(self) -> re.Pattern[str]:
        added = self._tokenizer.added_tokens_decoder.values()
        return re.compile(_any_of([token.content for token in added if token.special]))

    @functools.cached_property
    def _ends_early(self) -> re.Pattern[str]:
        ends = _any_of([self._tokenizer.decode([token]) for token in self._lm.eos_token_ids])
        return re.compile(rf"(?:{ends})\s*(?!{ends})\S")


def _misfit(conversation: Conversation, what: str) -> str:
    return (
        f"the chat template does not show {what} in {conversation.place} after the prompt that it "
        "writes; it and chat_template_kwargs, such as enable_thinking, must fit the data"
    )


def _is_begun(messages: Sequence[Message]) -> bool:
    return any(last["role"] == "assistant" and "tool_calls" not in last for last in messages[-1:])


def _gives(expected: object, function: Callable[[Any], object], argument: object) -> bool:
    try:
        return function(argument) == expected
    except UsageError:
        return False


def _any_of(texts: list[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"
