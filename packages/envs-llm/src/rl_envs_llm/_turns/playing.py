"""Playing a batch of episodes in lockstep: all take a turn, and then all are answered."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rl_envs_llm._model.causal_lm import CausalLM
from rl_envs_llm._model.decoder import Decoder
from rl_envs_llm._turns.episode import Episode
from rl_envs_llm._turns.rules import Rules


@torch.no_grad()
def play(
    lm: CausalLM,
    decoder: Decoder,
    rules: Rules,
    episodes: Sequence[Episode],
    max_new_tokens: int,
    noise: Tensor | None,
    max_steps: float = np.inf,
) -> None:
    """Play each episode to its end.

    Args:
        lm: The policy.
        decoder: Its decoder, which keeps each turn for the next.
        rules: What ends and answers a turn.
        episodes: They have only their prompts.
        max_new_tokens: The most tokens in a turn.
        noise: For each episode, a uniform number for each token that it samples; or None, to
            take the likeliest tokens.
        max_steps: Cut an episode that has sampled so many tokens.
    """
    sampled = np.zeros(len(episodes), np.int64)
    for turn in range(1, rules.max_turns + 1):
        playing = [row for row, episode in enumerate(episodes) if not episode.done]
        if not playing:
            return
        left = {
            row: int(min(max_new_tokens, rules.room(episodes[row]), max_steps - sampled[row]))
            for row in playing
        }
        chains = [episodes[row].prompt + episodes[row].tokens for row in playing]
        output = decoder.start(chains, max(left.values()) - 1, remember=turn < rules.max_turns)
        rows = playing
        while rows:
            draws = None if noise is None else noise[rows, sampled[rows]].unsqueeze(1)
            picked = (x.squeeze(1).tolist() for x in lm._act(output, draws))
            going = []
            for place, (row, *step) in enumerate(zip(rows, *picked, strict=True)):
                episode = episodes[row]
                episode.add(*step)
                sampled[row], left[row] = sampled[row] + 1, left[row] - 1
                tail = episode.tokens[max(episode.turn_start, len(episode.tokens) - rules.window) :]
                going += [place] if left[row] and not rules.ends_turn(tail) else []
            if rows := [rows[place] for place in going]:
                output = decoder.advance(going, [episodes[row].tokens[-1] for row in rows])
        rules.answer([episodes[row] for row in playing])
        for row in playing:
            episodes[row].cut |= bool(sampled[row] >= max_steps) and not episodes[row].terminated
