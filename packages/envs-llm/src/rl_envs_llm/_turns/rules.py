"""When a turn ends, and what follows it."""

import logging
import math
from collections.abc import Sequence
from typing import Any

from rl_core import UsageError
from rl_envs_llm._env.text import decoder
from rl_envs_llm._model.causal_lm import CausalLM
from rl_envs_llm._turns import tools as tool_replies
from rl_envs_llm._turns.chat import ChatFormat, Message
from rl_envs_llm._turns.environment import Environments
from rl_envs_llm._turns.episode import Episode
from rl_envs_llm._turns.tool_calls import CallReader
from rl_envs_llm._turns.tools import Toolbox

log = logging.getLogger("rl_envs_llm")
_DEFAULT_TURNS = 8


class Rules:
    """Tools answer a turn that calls them, and the environment any other. Else the episode ends.

    Args:
        lm: The model.
        chat: How replies are written.
        environments: The user's environment, if any.
        toolbox: The tools, if any.
        max_turns: How many turns the model has.
        stop: Strings that end a turn.
    """

    def __init__(
        self,
        lm: CausalLM,
        chat: ChatFormat,
        environments: Environments | None,
        toolbox: Toolbox | None,
        max_turns: int | None,
        stop: Sequence[str],
    ) -> None:
        self.has_replies = bool(environments or toolbox)
        if (max_turns or 1) > 1 and not self.has_replies:
            raise UsageError("max_turns needs an environment or tools, to answer a turn")
        if not all(stop):
            raise UsageError("a stop string is empty")
        self.max_turns = max_turns or (_DEFAULT_TURNS if self.has_replies else 1)
        self.environments, self.toolbox, self.stop = environments, toolbox, tuple(stop)
        self._chat, self._tokenizer, self._decode = chat, lm.tokenizer, decoder(lm.tokenizer)
        self._ends, self._context = set(lm.eos_token_ids), lm.context_length or math.inf
        self._read_calls = toolbox and CallReader(chat, toolbox.schemas)
        if environments and chat.chat:
            chat.check_replies("user")
        closing = chat.closing_tag if self.has_replies and chat.chat else None
        if closing and closing not in (*stop, *map(self._decode, ([x] for x in self._ends))):
            log.warning(
                "the chat template ends a turn with %s, which is not the model's EOS; "
                "add it to env.stop, or the model will write on past it",
                closing,
            )
        # A token is a byte at least, and one more is there for tokenizers that cut a first space.
        self.window = max((len(text.encode()) + 1 for text in stop), default=1)

    def room(self, episode: Episode) -> float:
        """How many more tokens the model's context holds."""
        return self._context - len(episode.prompt) - len(episode.tokens)

    def ends_turn(self, tail: list[int]) -> bool:
        """Whether a turn is over, given its last `window` tokens."""
        if tail[-1] in self._ends or not self.stop:
            return tail[-1] in self._ends
        text = self._decode(tail)
        return any(stop in text for stop in self.stop)

    def answer(self, episodes: Sequence[Episode]) -> None:
        """Each of these has just taken a turn. End it, or append a reply."""
        calling, others = list[tuple[Episode, Any]](), list[Episode]()
        for episode in episodes:
            episode.turn_count += 1
            episode.cut_turns += not self.ends_turn(episode.turn[-self.window :])
            episode.text = self._tokenizer.decode(episode.turn, skip_special_tokens=True)
            message, calls = self._read(episode)
            episode.turns.append(message)
            if calls:
                calling.append((episode, calls))
            else:
                others.append(episode)
        self._call_tools(calling)
        if self.environments is None:
            for episode in others:
                episode.terminated = self.ends_turn(episode.turn[-self.window :])
                episode.cut = not episode.terminated
            return
        columns = ([getattr(x, name) for x in others] for name in ("environment", "text", "place"))
        outcomes = self.environments.step(*columns)
        for episode, (reply, reward, done) in zip(others, outcomes, strict=True):
            episode.rewards[-1] += reward
            episode.terminated = done
            if not done:
                self._append(episode, reply)

    def _read(self, episode: Episode) -> tuple[Message, list[Message] | ValueError]:
        """The latest turn as a message; and its calls, or what is wrong with them."""
        plain = {"role": "assistant", "content": episode.text}
        if not self._read_calls:
            return plain, []
        turn, before = episode.turn, episode.prompt + episode.tokens[: episode.turn_start]
        text = self._decode(turn[:-1] if turn[-1] in self._ends else turn)
        try:
            message = self._read_calls(before, turn, text)
        except ValueError as error:
            return plain, ValueError(f"the tool call is malformed: {error}")
        return (message, message["tool_calls"]) if message["tool_calls"] else (plain, [])

    def _call_tools(self, calling: list[tuple[Episode, Any]]) -> None:
        for episode, _ in calling:  # no tool is run whose answer the model could not read
            episode.cut = episode.turn_count >= self.max_turns
        calling = [(episode, calls) for episode, calls in calling if not episode.cut]
        every = [call for _, calls in calling if isinstance(calls, list) for call in calls]
        results = iter(self.toolbox(every) if self.toolbox else ())
        for episode, calls in calling:
            if isinstance(calls, list):
                replies = [next(results) for _ in calls]
            else:
                replies = [(tool_replies.reply("unknown", calls), True)]
            episode.tool_calls += len(replies)
            episode.tool_errors += sum(failed for _, failed in replies)
            self._append(episode, [message for message, _ in replies])

    def _append(self, episode: Episode, reply: str | list[Message]) -> None:
        """A reply that leaves the model no turn or no room cuts the episode instead."""
        episode.cut = episode.turn_count >= self.max_turns
        tokens = [] if episode.cut else self._chat.reply(reply, episode.tokens[-1])
        if episode.cut or len(tokens) >= self.room(episode):
            episode.cut = True
            return
        episode.turns += [{"role": "user", "content": reply}] if isinstance(reply, str) else reply
        for token in tokens:
            episode.add(token, 0.0, 0.0, acted=False)
        episode.turn_start = len(episode.tokens)
