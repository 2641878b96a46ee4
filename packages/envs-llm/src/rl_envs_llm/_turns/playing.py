"""Playing a batch of episodes in lockstep: all take a turn, and then all are answered."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from rl_core import UsageError, refuse
from rl_envs_llm._model.causal_lm import CausalLM
from rl_envs_llm._model.turn_ends import ANSWER, CALL, FOLLOW_UP, QUESTION, RESULT, Message
from rl_envs_llm._turns import tools
from rl_envs_llm._turns.chat import ChatFormat, Conversation
from rl_envs_llm._turns.environment import Environments
from rl_envs_llm._turns.episode import Call, Episode
from rl_envs_llm._turns.messages import Prompt, copied
from rl_envs_llm._turns.sampler import Sampler, Stops
from rl_envs_llm._turns.tool_calls import TurnReader

_DEFAULT_TURNS = 8


@dataclass
class Game:
    """An episode while it is played. `context` is that of its next call, or None once it ends."""

    prompt: Prompt
    conversation: Conversation
    context: list[int] | None
    episode: Episode
    noise: Tensor | None = None
    environment: Any = None
    text: str = ""
    """What the model said in its latest turn."""
    tool_calls: int = 0
    tool_errors: int = 0

    @property
    def sampled(self) -> int:
        return sum(len(call.tokens) for call in self.episode.calls)


class Player:
    """Tools answer a turn that calls them, and the environment any other. Else the episode ends.

    Args:
        lm: The model.
        chat: How conversations are written.
        environments: The user's environment, if any.
        toolbox: The tools, if any.
        stop: Strings that end a turn.
        max_turns: How many turns the model has.
        max_length: The most tokens in a call, with its context.
    """

    def __init__(
        self,
        lm: CausalLM,
        chat: ChatFormat,
        environments: Environments | None,
        toolbox: tools.Toolbox | None,
        stop: Sequence[str],
        max_turns: int | None,
        max_length: int | None,
    ) -> None:
        self.has_replies = bool(environments or toolbox)
        if (max_turns or 1) > 1 and not self.has_replies:
            raise UsageError("max_turns needs an environment or tools, to answer a turn")
        self.max_turns = max_turns or (_DEFAULT_TURNS if self.has_replies else 1)
        self.max_length = min(max_length or math.inf, lm.context_length or math.inf)
        self.environments, self.toolbox, self.stops = environments, toolbox, Stops(lm, stop)
        self._chat, written_call = chat, None
        if self.has_replies and chat.chat:  # a template that cannot show a reply is refused now
            example = chat.open(Prompt([QUESTION], {}, "an episode"))
            for turn in [(CALL, RESULT)] * bool(toolbox) + [(ANSWER, FOLLOW_UP)] * bool(
                environments
            ):
                if fault := chat.fault(example.then(*turn)):
                    refuse(fault)
            written_call = chat.turn_text(example, CALL) if toolbox else None
        self._reader = TurnReader(lm, written_call)

    def begin(self, games: Sequence[Game], stack: contextlib.ExitStack, new_tokens: int) -> None:
        """Give each game its environment, until `stack` closes, and its prompt what that adds."""
        if self.environments is None:
            return
        instances, places = list[Any](), list[str]()
        stack.callback(self.environments.close, instances, places)
        for game in games:
            game.environment = self.environments.make(game.prompt.place)
            instances.append(game.environment)
            places.append(game.prompt.place)
        rows = [copied({**game.prompt.columns, "prompt": game.prompt.content}) for game in games]
        for game, text in zip(games, self.environments.reset(instances, rows, places), strict=True):
            if text:
                game.prompt = game.prompt.extended(text)
                game.conversation = self._chat.open(game.prompt)
                game.context = self._chat.context(game.conversation)
                if len(game.context) + new_tokens > self.max_length:
                    raise UsageError(
                        f"with what the environment adds, {game.prompt.place} has "
                        f"{len(game.context):,} tokens; with max_new_tokens, that is past the "
                        f"model's context or max_length, of {self.max_length:,}"
                    )

    def play(
        self, sampler: Sampler, games: Sequence[Game], new_tokens: int, max_steps: float
    ) -> None:
        """Play each game to its end: `new_tokens` at most in a turn, and `max_steps` in all."""
        for turn in range(1, self.max_turns + 1):
            if not (games := [game for game in games if game.context is not None]):
                return
            contexts = [game.context or [] for game in games]
            limits = [
                int(min(new_tokens, self.max_length - len(context), max_steps - game.sampled))
                for game, context in zip(games, contexts, strict=True)
            ]
            noise = [game.noise[game.sampled :] for game in games if game.noise is not None]
            calls = sampler.generate(
                contexts,
                max_new_tokens=limits,
                stop=self.stops.strings,
                greedy=not noise,
                noise=noise or None,
                continued=turn < self.max_turns,
            )
            self.answer(games, calls)
            for game in games:
                if game.context is not None and game.sampled >= max_steps:
                    game.context, game.episode.truncated = None, True

    def answer(self, games: Sequence[Game], calls: Sequence[Call]) -> None:
        """Each game has just made its call. End it, or give it the context of the next."""
        calling, others = list[tuple[Game, Message | ValueError]](), list[Game]()
        for game, call in zip(games, calls, strict=True):
            game.context = None
            game.episode.calls.append(call)
            outcome = self._read(game, call)
            if self.toolbox and (isinstance(outcome, ValueError) or "tool_calls" in outcome):
                calling.append((game, outcome))
            else:
                others.append(game)
        self._call_tools(calling)
        if self.environments is None:
            for game in others:
                game.episode.truncated = game.episode.calls[-1].truncated
            return
        instances, texts = [game.environment for game in others], [game.text for game in others]
        outcomes = self.environments.step(instances, texts, [x.prompt.place for x in others])
        for game, (reply, reward, done) in zip(others, outcomes, strict=True):
            game.episode.calls[-1].reward += reward
            if not done:
                self._reply(game, reply)

    def _read(self, game: Game, call: Call) -> Message | ValueError:
        """Note the latest turn as a message, and return that, or what is wrong with its calls."""
        message: Message = {"role": "assistant", "content": call.text}
        conversation, fault = game.conversation, None
        if conversation.messages:
            try:
                message = self._reader(call, conversation.variables.get("tools"))
            except ValueError as error:
                fault = ValueError(f"the tool call is malformed: {error}")
        if conversation.is_begun:  # a parser reads the whole message
            begun = conversation.messages[-1]["content"] * self._reader.parses
            message["content"] = message["content"].removeprefix(begun)
        for number, each in enumerate(message.get("tool_calls", ()), game.tool_calls):
            each.setdefault("id", f"call{number:05}")  # Mistral's template needs nine characters
        game.text = call.text if "tool_calls" in message else message["content"]
        game.episode.turns.append(message)
        return fault or message

    def _call_tools(self, calling: list[tuple[Game, Message | ValueError]]) -> None:
        for game, _ in calling:  # no tool is run whose answer the model could not read
            game.episode.truncated = len(game.episode.calls) >= self.max_turns
        calling = [(game, outcome) for game, outcome in calling if not game.episode.truncated]
        every = [x for _, each in calling if isinstance(each, dict) for x in each["tool_calls"]]
        results = iter(self.toolbox(every) if self.toolbox else ())
        for game, outcome in calling:
            if isinstance(outcome, ValueError):
                replies = [(tools.reply("unknown", "call00000", outcome), True)]
            else:
                replies = [next(results) for _ in outcome["tool_calls"]]
            game.tool_calls += len(replies)
            game.tool_errors += sum(failed for _, failed in replies)
            self._reply(game, [message for message, _ in replies], from_tools=True)

    def _reply(self, game: Game, reply: str | list[Message], *, from_tools: bool = False) -> None:
        """A reply cuts the episode if it leaves the model no turn, no room, or nothing to see."""
        episode = game.episode
        replies = [{"role": "user", "content": reply}] if isinstance(reply, str) else reply
        if len(episode.calls) >= self.max_turns:
            context = None
        elif game.conversation.messages:
            context = self._next_context(game, replies, isinstance(reply, list) and not from_tools)
        elif isinstance(reply, str):
            last = episode.calls[-1]
            context = last.context + last.tokens + self._chat.appended(reply)
        else:
            raise UsageError("a reply is a list of messages, which needs a chat template")
        episode.truncated = context is None or len(context) >= self.max_length
        if not episode.truncated:
            game.context = context
            episode.turns += replies

    def _next_context(self, game: Game, replies: list[Message], by_user: bool) -> list[int] | None:
        """A template may refuse what the model wrote, such as two calls; it then gets the text.

        If it refuses that too, it is an error only where the user's code chose the messages.
        """
        earlier, begun = game.conversation, ""
        if earlier.is_begun:
            *messages, last = earlier.messages
            earlier, begun = earlier.holding(*messages), last["content"]
        as_text = {"role": "assistant", "content": self._reader.as_written(game.episode.calls[-1])}
        for turn in (game.episode.turns[-1], as_text):
            said = earlier.then(turn | {"content": begun + turn["content"]})
            conversation = self._chat.replied(said, *replies)
            try:
                if (fault := self._chat.fault(conversation, len(earlier.messages))) is None:
                    game.conversation = conversation
                    return self._chat.context(conversation)
            except UsageError as error:
                fault = str(error)
        if by_user:
            raise UsageError(fault)
        return None
