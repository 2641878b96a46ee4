"""From the hashing env's rollouts and a search's results, through a forest, to a training batch."""

from collections.abc import Sequence

import torch
from numpy.typing import ArrayLike
from tensordict import TensorDictBase

from rl_core import UsageError
from rl_core.batch import to_device
from rl_envs_llm._env import token_chains
from rl_envs_llm._finetune.batches import to_batch
from rl_envs_llm._forest.forest import PrefixForest
from rl_envs_llm._model.causal_lm import CausalLM
from rl_envs_llm._search.state import SearchResult
from rl_envs_llm._turns.episode import Episode

Source = TensorDictBase | SearchResult | PrefixForest


@torch.no_grad()
def training_batch(
    model: CausalLM, source: Source | Sequence[Source], *, prompts: ArrayLike = ()
) -> TensorDictBase:
    """Chains as a batch like the collector's, for any learner and loss that train on that.

    The sources are merged in a new forest. Each visit that ended below a prompt becomes a row,
    whose reward is the mean of the values backed up at that chain; each prompt is a group. The
    log-probabilities and values are the model's, as it is now.

    Args:
        model: The policy.
        source: A rollout of the hashing env, a search's result or a forest; or a list of them.
        prompts: The ids of a forest's prompts. Rollouts and results know their own.
    """
    forest, roots = PrefixForest(), token_chains.integers(prompts, "prompts").flatten().tolist()
    sources = source if isinstance(source, list | tuple) else [source]
    for each in sources:
        if isinstance(each, PrefixForest) and not len(forest):
            forest = PrefixForest(hashing_module=each.hashing_module)
        if isinstance(each, TensorDictBase):
            roots += forest.extend(each).tolist()
        elif isinstance(each, SearchResult):
            forest.merge(each.forest)
            roots.append(each.root)
        elif isinstance(each, PrefixForest):
            forest.merge(each)
        else:
            raise UsageError(
                f"a source must be a rollout, a search's result or a forest, not {type(each)}"
            )
    if not roots:
        raise UsageError("there is no prompt; give a forest's as `prompts`, or a finished rollout")
    episodes, groups = _episodes(forest, list(dict.fromkeys(roots)), model)
    batch = to_device(to_batch(episodes, torch.tensor(groups), 0), model._backbone.device)
    batch["action_log_prob"] = model.get_dist(batch).log_prob(batch["action"])
    batch["next", "state_value"] = batch["state_value"].roll(-1, 1) * (
        batch["mask"] & ~batch["next", "done"]
    )
    return batch


def _episodes(
    forest: PrefixForest, roots: list[int], model: CausalLM
) -> tuple[list[Episode], list[int]]:
    """A chain that lies below several prompts belongs to the longest."""
    starts = [tuple(x) for x in token_chains.unpad(*forest.path(roots))]
    groups = {start: group for group, start in enumerate(starts)}
    lengths = sorted({len(start) for start in starts if start}, reverse=True)
    ids, visits, values = forest._endings()
    rows = []
    for chain, count, value in zip(
        token_chains.unpad(*forest.path(ids)), visits.tolist(), values.tolist(), strict=True
    ):
        fits = (n for n in lengths if n < len(chain) and tuple(chain[:n]) in groups)
        if length := next(fits, 0):
            token_chains.check_range(torch.tensor(chain), model.vocab_size, "a chain")
            model._check_fits(len(chain) - 1, 1, "a chain")
            group = groups[tuple(chain[:length])]
            episode = Episode(chain[:length], group, terminated=chain[-1] in model.eos_token_ids)
            for token in chain[length:]:
                episode.add(token, 0.0, 0.0)
            episode.rewards[-1] = value
            rows += [episode] * count
    if not rows:
        raise UsageError("no value has been backed up at any chain below these prompts")
    rows.sort(key=lambda episode: episode.prompt_index)
    return rows, [episode.prompt_index for episode in rows]
