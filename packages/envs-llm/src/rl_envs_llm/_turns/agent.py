"""Episodes that a user's agent plays, by calling the model as it likes."""

import reprlib
from collections.abc import Callable, Mapping
from typing import Any

import rl_core
from rl_core import UsageError
from rl_envs_llm._model.causal_lm import CausalLM
from rl_envs_llm._rewards.function import finite
from rl_envs_llm._turns.episode import Call
from rl_envs_llm._turns.game import Caller, EpisodeError, Game
from rl_envs_llm._turns.messages import copied
from rl_envs_llm._turns.messaging import Chat
from rl_envs_llm._turns.requests import Request
from rl_envs_llm._turns.sampler import Stops

AgentSource = Callable[..., Any] | str


class Agents:
    """Has the plugin rl-agents run an agent, and makes an episode of its calls and its result.

    Args:
        source: The function, or its name.
        lm: The model.
        chat: How its calls are written and read.
        override_sampling: Whether to ignore a call's own settings for sampling.
        is_scored: Whether the env has rewards, so that the agent need not give one.
        failure_reward: If it has none, what an agent gets that gives up at a limit.
    """

    def __init__(
        self,
        source: AgentSource,
        lm: CausalLM,
        chat: Chat,
        override_sampling: bool,
        is_scored: bool,
        failure_reward: float | None,
    ) -> None:
        make_host = rl_core.load("adapter", "agent-host")
        function = rl_core.load("agent", source) if isinstance(source, str) else source
        self.host = make_host(function, lm, chat, override_sampling=override_sampling)
        self._lm, self._chat, self._is_scored = lm, chat, is_scored
        self._failure_reward = failure_reward

    async def play(self, game: Game, caller: Caller) -> None:
        episode, fault = game.episode, None
        row = copied({**game.prompt.columns, "prompt": game.prompt.content})
        try:
            game.result = await self.host.run(caller, row)
        except EpisodeError as error:
            fault = error
        finally:
            episode.calls = [*caller.end(self._finish)]
        # To leave out an agent that gives up at a limit would hide what led it there.
        if fault and not (caller.is_cut and episode.calls):
            raise fault
        if not episode.calls:
            raise EpisodeError(f"the agent made no call to the model for {game.prompt.place}")
        episode.truncated = caller.is_cut
        episode.turns = [self._chat.read(call) for call in episode.calls]
        game.text = game.result if isinstance(game.result, str) else episode.turns[-1]["content"]
        if not fault:
            self._read_reward(game)
        elif not self._is_scored:
            episode.calls[-1].reward = self._failure_reward or 0.0

    def _finish(self, request: Request, call: Call) -> Call:
        return Stops(self._lm, request.stop).finish(call)

    def _read_reward(self, game: Game) -> None:
        result = game.result
        scores = result if isinstance(result, Mapping) and "score" in result else {"score": result}
        if (reward := finite(scores["score"])) is not None:
            game.episode.calls[-1].reward = game.episode.metrics["reward/agent"] = reward
            numbers = {key: finite(x) for key, x in scores.items() if key != "score"}
            game.episode.metrics |= {
                f"reward/agent/{key}": x for key, x in numbers.items() if x is not None
            }
        elif not self._is_scored or isinstance(scores["score"], float):
            raise UsageError(
                f"the agent returned {reprlib.repr(result)} for {game.prompt.place}; it must "
                "return a finite number or a dict with one as 'score', or leave that to env.reward"
            )
