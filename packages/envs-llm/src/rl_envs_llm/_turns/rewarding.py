"""What the rewards are told of an episode, and what is logged of it."""

import math
from collections.abc import Sequence
from typing import Any

from rl_envs_llm._rewards.function import BUILT_IN, Sample
from rl_envs_llm._rewards.weighted import WeightedRewards
from rl_envs_llm._turns.game import Game
from rl_envs_llm._turns.messages import Prompt
from rl_envs_llm._turns.playing import Player

INSTANCE = ("environment", "environments")
"""The names by which a reward of one sample, or of lists, asks for the episode's environment."""


def check_columns(player: Player, rewards: WeightedRewards, prompts: Sequence[Prompt]) -> None:
    """Refuse a row that lacks a column which a reward or the environment asks for."""
    offered = [*BUILT_IN, "turns", *(INSTANCE if player.environments else ())]
    offered += ["result"] * bool(player.agents)
    first = {tuple(prompt.columns): prompt for prompt in reversed(prompts)}
    for names, prompt in reversed(first.items()):
        rewards.check([*offered, *names], prompt.place)
        if player.environments:
            player.environments.check(["prompt", *names], prompt.place)
        if player.agents:
            player.agents.check(["prompt", *names], prompt.place)


def score(player: Player, rewards: WeightedRewards, games: Sequence[Game], rows: int) -> None:
    """Give each finished game's episode its reward and its metrics. The data has so many `rows`."""
    games = [game for game in games if game.episode.error is None]
    if player.agents:
        player.agents.pay(games, is_result_read=rewards.ask_for(["result"]))
    for game in games:
        calls, metrics = game.episode.calls, game.episode.metrics
        if player.has_replies:
            metrics |= {"turns_mean": len(calls), "cut_turns": sum(x.truncated for x in calls)}
        if player.toolbox:
            metrics |= {"tool_calls_mean": game.tool_calls, "tool_errors": game.tool_errors}
        if player.is_rewarding and len(rewards):
            metrics["reward/environment"] = game.episode.total_reward
    if not (len(rewards) and games):
        return
    samples = [_describe(player, game) for game in games]
    totals, logged = rewards(samples, rows)
    for game, total, own in zip(games, totals.tolist(), logged, strict=True):
        is_rewarded = player.is_rewarding or "reward/agent" in game.episode.metrics
        game.episode.reward = total if not math.isnan(total) else 0.0 if is_rewarded else None
        game.episode.metrics |= own


def _describe(player: Player, game: Game) -> Sample:
    calls, turns = game.episode.calls, game.episode.turns
    values = {
        **game.prompt.row(),
        "completion": game.text,
        "prompt_ids": [*calls[0].context],
        "completion_ids": [token for call in calls for token in call.tokens],
    }
    # An agent's calls need not be one conversation, so only its result answers the prompt.
    answer = [{"role": "assistant", "content": game.text}] if player.agents else turns
    extras: dict[str, Any] = {"turns": turns, "_turns": answer}  # the second, for a reward model
    if player.environments:
        extras |= dict.fromkeys(INSTANCE, game.environment)
    if player.agents:
        extras["result"] = game.result
    is_conversation = player.toolbox or isinstance(game.prompt.content, list)  # as TRL has it
    return Sample(game.prompt.place, values, extras, answer if is_conversation else None)
