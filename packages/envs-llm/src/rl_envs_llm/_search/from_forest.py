"""From the hashing env's rollouts and a search's results, through a forest, to a training batch."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from numpy.typing import ArrayLike
from tensordict import TensorDictBase

from rl_core import UsageError
from rl_envs_llm._chains import token_chains
from rl_envs_llm._finetune.batches import make_batch
from rl_envs_llm._forest import rollouts
from rl_envs_llm._forest.forest import PrefixForest
from rl_envs_llm._model.causal_lm import CausalLM
from rl_envs_llm._search.state import SearchResult, Tokens
from rl_envs_llm._turns.episode import Call, Episode

Source = TensorDictBase | SearchResult | PrefixForest


def training_batch(
    model: CausalLM, source: Source | Sequence[Source], *, prompts: ArrayLike = ()
) -> TensorDictBase:
    """Chains as a batch like the collector's, for any learner and loss that train on that.

    Each prompt is a group, and each visit that ended below it is a row. A row's reward is the
    mean of the values that were backed up at its chain. The log-probabilities and values are the
    model's, as it is now.

    Args:
        model: The policy.
        source: A rollout of the hashing env, a search's result or a forest; or a list of them.
        prompts: The ids of a forest's prompts. A chain below several belongs to the longest.
    """
    groups: dict[Tokens, list[Episode]] = collections.defaultdict(list)
    sources: Any = source if isinstance(source, list | tuple) else [source]
    for each in sources:
        for forest, roots in _forests(each, prompts):
            for episode in _episodes(forest, roots, model):
                groups[tuple(episode.calls[0].context)].append(episode)
    if not groups:
        raise UsageError("no finished chain lies below a prompt; a forest needs its `prompts`")
    episodes = [
        dataclasses.replace(episode, group=number, prompt_index=number)
        for number, group in enumerate(groups.values())
        for episode in group
    ]
    return make_batch(model, episodes)


def _forests(source: Source, prompts: ArrayLike) -> list[tuple[PrefixForest, ArrayLike]]:
    """A source as forests, each with the ids of its prompts."""
    if isinstance(source, PrefixForest):
        return [(source, prompts)]
    if isinstance(source, SearchResult):
        return [(source.forest, [source.root])]
    if not isinstance(source, TensorDictBase):
        raise UsageError(
            f"a source must be a rollout, a search's result or a forest, not {type(source)}"
        )
    # A forest for each prompt, since one prompt may continue another.
    forests: dict[Tokens, PrefixForest] = collections.defaultdict(PrefixForest)
    for chain, start, reward in rollouts.finished(source):
        forest = forests[tuple(chain[:start])]
        forest.backup(forest.insert(chain), reward)
    return [(forest, forest.insert([prompt])) for prompt, forest in forests.items()]


def _episodes(forest: PrefixForest, roots: ArrayLike, model: CausalLM) -> Iterator[Episode]:
    prompts = {tuple(x) for x in token_chains.unpad(*forest.path(roots)) if x}
    lengths = sorted({*map(len, prompts)}, reverse=True)
    ids, visits, values = forest.endings()
    chains = token_chains.unpad(*forest.path(ids))
    for chain, count, value in zip(chains, visits.tolist(), values.tolist(), strict=True):
        if start := next((n for n in lengths if n < len(chain) and (*chain[:n],) in prompts), 0):
            call, is_cut = Call(chain[:start], chain[start:]), chain[-1] not in model.eos_token_ids
            yield from [Episode([call], value, truncated=is_cut)] * count
