"""Playing episodes: each takes its turns, and is answered, at its own pace."""

import asyncio
import contextlib
import functools
import math
from collections.abc import Iterator, Sequence

from rl_core import UsageError, refuse
from rl_envs_llm._model.causal_lm import CausalLM
from rl_envs_llm._model.turn_ends import ANSWER, CALL, FOLLOW_UP, QUESTION, RESULT, Message
from rl_envs_llm._turns import tools
from rl_envs_llm._turns.agent import Agents
from rl_envs_llm._turns.caller import Caller
from rl_envs_llm._turns.chat import ChatFormat
from rl_envs_llm._turns.environment import Environments
from rl_envs_llm._turns.episode import Call
from rl_envs_llm._turns.game import Game
from rl_envs_llm._turns.messages import Prompt
from rl_envs_llm._turns.requests import Request
from rl_envs_llm._turns.running import Runner
from rl_envs_llm._turns.sampler import Sampler, Stops
from rl_envs_llm._turns.tool_calls import TurnReader

_DEFAULT_TURNS, _DEFAULT_CALLS = 8, 32


class Player:
    """Plays games turn by turn.

    Tools answer a turn that calls them, and the environment answers any other. A turn that nothing
    answers ends its episode.

    Args:
        lm: The model.
        chat: How conversations are written.
        runner: What runs the episodes side by side.
        agents: The user's agent, if any, which then plays them.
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
        runner: Runner,
        agents: Agents | None,
        environments: Environments | None,
        toolbox: tools.Toolbox | None,
        stop: Sequence[str],
        max_turns: int | None,
        max_length: int | None,
    ) -> None:
        self.has_replies = bool(agents or environments or toolbox)
        if (max_turns or 1) > 1 and not self.has_replies:
            raise UsageError("max_turns needs an environment or tools, to answer a turn")
        default = _DEFAULT_CALLS if agents else _DEFAULT_TURNS if self.has_replies else 1
        self.max_turns, self.agents, self._runner = max_turns or default, agents, runner
        self.max_length = min(max_length or math.inf, lm.context_length or math.inf)
        self.environments, self.toolbox, self.stops = environments, toolbox, Stops(lm, stop)
        self._chat, written_call = chat, None
        self._has_step = environments is not None and environments.has_step
        self.is_rewarding = environments is not None and environments.is_rewarding
        if self.has_replies and chat.chat:  # a template that cannot show a reply is refused now
            example = chat.open(Prompt([QUESTION], {}, "an episode"))
            for turn in [(CALL, RESULT)] * bool(toolbox) + [(ANSWER, FOLLOW_UP)] * self._has_step:
                if fault := chat.fault(example.then(*turn)):
                    refuse(fault)
            written_call = chat.turn_text(example, CALL) if toolbox else None
        self._reader = TurnReader(lm, written_call)

    @contextlib.contextmanager
    def playing(
        self,
        sampler: Sampler,
        games: Sequence[Game],
        new_tokens: int,
        max_steps: float,
        *,
        keep_open: bool,
    ) -> Iterator[None]:
        """Play each game to its end: `new_tokens` at most in a turn, and `max_steps` in all.

        With `keep_open`, their environments are closed after the block, not as each game ends.
        """
        if not self.has_replies:
            self._complete(sampler, games, int(min(new_tokens, max_steps)))
            yield
            return
        play = functools.partial(self._play, new_tokens=new_tokens, max_steps=max_steps)
        try:
            self._runner.run(sampler, games, play, None if keep_open else self._close)
            self._runner.count_failures(games, next(iter(sampler.model.eos_token_ids), 0))
            yield
        finally:
            if keep_open:
                self._runner.run(Sampler(sampler.model), games, None, self._close)

    def complete(self, games: Sequence[Game], calls: Sequence[Call]) -> None:
        """End each game with its one call, which nothing answers."""
        for game, call in zip(games, calls, strict=True):
            self._read(game, call)
            game.episode.truncated = call.truncated

    def _complete(self, sampler: Sampler, games: Sequence[Game], limit: int) -> None:
        """Play games of one turn, which need no event loop."""
        size = sampler.batch_size or len(games) or 1
        for part in (games[first : first + size] for first in range(0, len(games), size)):
            contexts = [game.context or [] for game in part]
            noise = [game.noise for game in part if game.noise is not None]
            calls = sampler.generate(
                contexts,
                max_new_tokens=[int(min(limit, self.max_length - len(x))) for x in contexts],
                stop=self.stops.strings,
                greedy=not noise,
                noise=noise or None,
            )
            self.complete(part, calls)

    async def _play(self, game: Game, new_tokens: int, max_steps: float) -> None:
        if self.agents:
            caller = Caller(game, self.max_turns, new_tokens, self.max_length, max_steps)
            await self.agents.play(game, caller)
            return
        if self.environments and (text := await self.environments.open(game)):
            self._extend_prompt(game, text, new_tokens)
        while (context := game.context) is not None:
            if game.sampled >= max_steps:
                game.episode.truncated = True
                break
            limit = min(new_tokens, self.max_length - len(context), max_steps - game.sampled)
            noise = None if game.noise is None else game.noise[game.sampled :]
            request = Request(context, int(limit), noise, self.stops.strings)
            await self._answer(game, await asyncio.wrap_future(game.ask(request)))
        if self.environments:
            game.episode.calls[-1].reward += await self.environments.final_reward(game)

    async def _close(self, game: Game) -> None:
        if self.environments:
            await self.environments.close(game)

    def _extend_prompt(self, game: Game, text: str, new_tokens: int) -> None:
        game.prompt = game.prompt.extended(text)
        game.conversation = self._chat.open(game.prompt)
        game.context = self._chat.context(game.conversation)
        if len(game.context) + new_tokens > self.max_length:
            raise UsageError(
                f"with what the environment adds, {game.prompt.place} has "
                f"{len(game.context):,} tokens; with max_new_tokens, that is past the "
                f"model's context or max_length, of {self.max_length:,}"
            )

    async def _answer(self, game: Game, call: Call) -> None:
        """The game has just made this call. End it, or give it the context of the next."""
        outcome = self._read(game, call)
        if self.toolbox and (isinstance(outcome, ValueError) or "tool_calls" in outcome):
            await self._call_tools(self.toolbox, game, outcome)
        elif self.environments and self._has_step:
            reply, reward, done = await self.environments.step(game)
            call.reward += reward
            if not done:
                self._reply(game, reply)
        else:
            game.episode.truncated = call.truncated

    def _read(self, game: Game, call: Call) -> Message | ValueError:
        """Note the latest turn as a message, and return that, or what is wrong with its calls."""
        game.context = None
        game.episode.calls.append(call)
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

    async def _call_tools(
        self, toolbox: tools.Toolbox, game: Game, outcome: Message | ValueError
    ) -> None:
        if len(game.episode.calls) >= self.max_turns:  # the model could not read their answers
            game.episode.truncated = True
            return
        if isinstance(outcome, ValueError):
            replies = [(tools.reply("unknown", "call00000", outcome), True)]
        else:
            replies = await toolbox(game, outcome["tool_calls"])
        game.tool_calls += len(replies)
        game.tool_errors += sum(failed for _, failed in replies)
        self._reply(game, [message for message, _ in replies], from_tools=True)

    def _reply(self, game: Game, reply: str | list[Message], *, from_tools: bool = False) -> None:
        """Show the model a reply; or cut the episode, if it has no turn or room left for that."""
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
        """The context after the latest turn and its replies, or None if there can be none.

        A template that refuses what the model wrote, such as two calls, is given it as text. If it
        refuses that too, it is an error only where the user's code chose the messages.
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
