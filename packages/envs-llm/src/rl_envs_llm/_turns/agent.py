"""Episodes that a user's agent plays, by calling the model as it likes."""

import functools
import inspect
import numbers
import reprlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor

import rl_core
from rl_core import UsageError
from rl_envs_llm._calling import Parameters
from rl_envs_llm._model.causal_lm import CausalLM
from rl_envs_llm._rewards.function import numbers_of, score_of
from rl_envs_llm._turns.caller import Caller
from rl_envs_llm._turns.episode import Call
from rl_envs_llm._turns.game import EpisodeError, Game
from rl_envs_llm._turns.messages import Prompt
from rl_envs_llm._turns.messaging import Chat
from rl_envs_llm._turns.requests import Request
from rl_envs_llm._turns.sampler import Stops

AgentSource = Callable[..., Any] | str


class Agents:
    """Runs an agent against the endpoint of rl-agents, and makes an episode of what it does.

    Args:
        source: The function, or its name.
        lm: The model.
        chat: How its calls are written and read.
        override_sampling: Whether to ignore a call's own settings for sampling.
        is_scored: Whether the env has rewards, so that the agent need not give one.
        failure_reward: What an agent gets that gives up at a limit, if the env has no rewards.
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
        self._agent = agent = rl_core.load("agent", source) if isinstance(source, str) else source
        if not callable(agent) or inspect.isclass(agent):
            raise UsageError(f"the agent must be a function, not {agent!r}")
        title = f"the agent {getattr(agent, '__name__', type(agent).__name__)}"
        self._parameters = Parameters(agent, title)
        forms = (agent, inspect.unwrap(agent), type(agent).__call__)
        is_async = any(map(inspect.iscoroutinefunction, forms))
        self.host = make_host(title, self._parameters.names, is_async, lm, chat, override_sampling)
        self._lm, self._chat, self._is_scored = lm, chat, is_scored
        self._failure_reward = failure_reward

    def check(self, columns: Collection[str], where: str) -> None:
        """Refuse an agent that needs more than these columns, and what the host offers."""
        self._parameters.check([*self.host.offered, *columns], where)
        for name in sorted(self._parameters.names.intersection(self.host.offered, columns)):
            raise UsageError(
                f"{self._parameters.title} would get the endpoint's `{name}`, and not that column "
                f"of {where}; rename the column, or drop the parameter"
            )

    def without_columns(self, prompt: Prompt) -> Prompt:
        """A row's prompt alone. A column such as `system` is shown only if the agent takes it."""
        columns = prompt.template_columns()
        for name in columns.keys() - self._parameters.select(columns).keys():
            raise UsageError(
                f"{self._parameters.title} has no parameter `{name}`, so the model would never be "
                f"shown that column of {prompt.place}; add the parameter, or rename the column"
            )
        return prompt._replace(columns={})

    async def play(self, game: Game, caller: Caller) -> None:
        episode, fault = game.episode, None
        try:
            async with self.host.connect(caller) as connection:
                arguments = self._parameters.select(game.prompt.row()) | connection
                job = functools.partial(self._agent, **arguments)
                game.result = await game.run(self._parameters.title, job)
        except EpisodeError as error:
            fault = error
        finally:
            episode.calls = [self._as_sent(*each) for each in caller.end().items()]
        # To leave out an agent that gives up at a limit would hide what led it there.
        if fault and not (caller.is_cut and episode.calls):
            raise fault
        if not episode.calls:
            raise EpisodeError(f"the agent made no call to the model for {game.prompt.place}")
        episode.truncated = caller.is_cut
        episode.turns = [self._chat.read(call) for call in episode.calls]
        game.text = game.result if isinstance(game.result, str) else episode.turns[-1]["content"]
        game.gave_up = fault is not None

    def pay(self, games: Sequence[Game], *, is_result_read: bool) -> None:
        """Give these finished games the rewards that their agents returned.

        Args:
            games: Whole groups, less the episodes that failed.
            is_result_read: Whether a reward takes `result`. A bare number is then an answer.
        """
        lowest: dict[int, float] = {}  # by group
        for game in (game for game in games if not game.gave_up):
            if not (is_result_read and score_of(game.result) is game.result):
                self._read_reward(game)
            group = game.episode.group
            lowest[group] = min(lowest.get(group, 0.0), game.episode.calls[-1].reward)
        # Where rewards are costs, a plain 0 would teach the model to run into the limit.
        fixed = None if self._is_scored else self._failure_reward
        for episode in (game.episode for game in games if game.gave_up):
            worst = lowest.get(episode.group, min(lowest.values(), default=0.0))
            episode.calls[-1].reward = worst if fixed is None else fixed

    def _as_sent(self, request: Request, count: int) -> Call:
        """A call as far as the agent had it, which may have left a stream early."""
        whole = request.call
        log_probs, values = (each and each[:count] for each in (whole.log_probs, whole.values))
        part = Call(whole.context, whole.tokens[:count], log_probs, values)
        return Stops(self._lm, request.stop).finish(part)

    def _read_reward(self, game: Game) -> None:
        scores, metrics = numbers_of(game.result), game.episode.metrics
        if "score" in scores:
            game.episode.calls[-1].reward = metrics["reward/agent"] = scores.pop("score")
            metrics |= {f"reward/agent/{name}": value for name, value in scores.items()}
        elif not self._is_scored or _is_scalar(score_of(game.result)):
            raise UsageError(
                f"the agent returned {reprlib.repr(game.result)} for {game.prompt.place}; it must "
                "return a finite number or a dict with one as 'score', or leave that to env.reward"
            )


def _is_scalar(value: object) -> bool:
    return isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.numel() == 1)
