"""A set of prompts, with the rules and the rewards of their episodes."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from rl_envs_llm._finetune.prompt_files import Prompt
from rl_envs_llm._model.causal_lm import CausalLM
from rl_envs_llm._rewards.function import BUILT_IN, Named
from rl_envs_llm._rewards.weighted import WeightedRewards
from rl_envs_llm._turns.chat import ChatFormat
from rl_envs_llm._turns.episode import Episode
from rl_envs_llm._turns.playing import play
from rl_envs_llm._turns.rules import Rules

Logged = dict[str, list[float]]
_INSTANCE = ("environment", "environments")  # as a reward of one sample, or of a batch, asks


class Task:
    """It refuses a prompt that the model, the rewards or the environment could not take."""

    def __init__(
        self,
        lm: CausalLM,
        prompts: list[Prompt],
        chat: ChatFormat,
        rules: Rules,
        rewards: WeightedRewards,
        max_new_tokens: int,
    ) -> None:
        self.prompts, self.chat, self._rules, self._rewards = prompts, chat, rules, rewards
        offered = [*BUILT_IN, "turns", *(_INSTANCE if rules.environments else ())]
        first = {tuple(prompt.columns): prompt for prompt in reversed(prompts)}
        for names, prompt in reversed(first.items()):
            rewards.check([*offered, *names], prompt.place)
            if rules.environments:
                rules.environments.check(["prompt", *names], prompt.place)
        self.tokens = [
            np.array(chain, np.int32)
            for start in range(0, len(prompts), 1024)
            for chain in self._encode(lm, prompts[start : start + 1024], max_new_tokens)
        ]

    def play(
        self,
        lm: CausalLM,
        episodes: list[Episode],
        noise: Tensor | None,
        at_once: int | None,
        max_new_tokens: int,
        max_steps: float,
    ) -> Logged:
        """Play episodes, `at_once` at a time, and score them. Returns what the rewards log."""
        with contextlib.ExitStack() as stack:
            self._begin(lm, episodes, stack, max_new_tokens)
            decoder, size = lm._decoder(), at_once or len(episodes)
            for rows in (slice(start, start + size) for start in range(0, len(episodes), size)):
                draws = None if noise is None else noise[rows]
                with lm._backbone.autocast(enabled=False):
                    play(lm, decoder, self._rules, episodes[rows], max_new_tokens, draws, max_steps)
            del decoder  # a reward model may need its memory
            return self.score(episodes)

    def score(self, episodes: Sequence[Episode]) -> Logged:
        """Add the rewards to the last step of each."""
        if not (len(self._rewards) and episodes):
            return {}
        samples = [self._describe(episode) for episode in episodes]
        places = [self.prompts[episode.prompt_index].place for episode in episodes]
        totals, logged = self._rewards(samples, places, len(self.prompts))
        if self._rules.environments:
            logged["reward/environment"] = [math.fsum(x.rewards) for x in episodes]
            totals = np.nan_to_num(totals)
        for episode, total in zip(episodes, totals.tolist(), strict=True):
            episode.scored = not math.isnan(total)
            episode.rewards[-1] += total if episode.scored else 0.0
        return logged

    def _begin(
        self, lm: CausalLM, episodes: list[Episode], stack: contextlib.ExitStack, new_tokens: int
    ) -> None:
        """Give each episode its environment, and its prompt whatever that adds."""
        if (environments := self._rules.environments) is None:
            return
        prompts = [self.prompts[episode.prompt_index] for episode in episodes]
        instances, places = list[Any](), list[str]()
        stack.callback(environments.close, instances, places)
        for episode, prompt in zip(episodes, prompts, strict=True):
            episode.environment, episode.place = environments.make(prompt.place), prompt.place
            instances.append(episode.environment)
            places.append(prompt.place)
        rows = [_copied({**prompt.columns, "prompt": prompt.content}) for prompt in prompts]
        texts = environments.reset(instances, rows, places)
        longer = {row: _extended(prompts[row], text) for row, text in enumerate(texts) if text}
        chains = self._encode(lm, list(longer.values()), new_tokens)
        for (row, prompt), chain in zip(longer.items(), chains, strict=True):
            episodes[row].prompt, episodes[row].content = chain, prompt.content

    def _encode(self, lm: CausalLM, prompts: list[Prompt], new_tokens: int) -> list[list[int]]:
        places = [f"the prompt in {prompt.place}" for prompt in prompts]
        chains = self.chat.encode([prompt.content for prompt in prompts], places)
        for chain, place in zip(chains, places, strict=True):
            lm._check_fits(len(chain), new_tokens, place)
        return chains

    def _describe(self, episode: Episode) -> Named:
        prompt = self.prompts[episode.prompt_index]
        sample = Named(
            _copied(prompt.columns),
            prompt=_copied(episode.content or prompt.content),
            completion=episode.text,
            prompt_ids=[*episode.prompt],
            completion_ids=[*episode.tokens],
        )
        instance = dict.fromkeys(_INSTANCE if self._rules.environments else (), episode.environment)
        sample.extras = {"turns": episode.turns, "_turns": episode.turns, **instance}
        sample.as_messages = self._rules.toolbox is not None
        return sample


def _copied(value: Any) -> Any:
    """So that code which changes a row's list, as a game may its board, spoils no other episode."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    if type(value) is list:
        return [*map(_copied, value)]
    return value.copy() if isinstance(value, np.ndarray | set) else value


def _extended(prompt: Prompt, text: str) -> Prompt:
    if isinstance(prompt.content, str):
        return prompt._replace(content=prompt.content + text)
    *earlier, last = prompt.content
    return prompt._replace(content=[*earlier, {**last, "content": last["content"] + text}])
