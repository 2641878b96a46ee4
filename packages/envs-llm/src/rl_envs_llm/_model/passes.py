"""The forward pass of training: the outputs that predict each token of each completion."""

from typing import NamedTuple

import torch
from torch import Tensor

from rl_envs_llm._env import token_chains
from rl_envs_llm._model.backbone import Backbone, Output


class Completions(NamedTuple):
    """Prompts `[rows, length]` under their mask, and `[rows, time]` tokens, the first ones real."""

    prompt: Tensor
    prompt_mask: Tensor
    action: Tensor
    real: Tensor


def distinct(prompt: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The distinct prompts, padded on the left; their mask; and which of them each row has."""
    tokens, _ = token_chains.align(prompt, mask, "end", -1)
    tokens, index = tokens.unique(dim=0, return_inverse=True)
    return tokens.clamp(min=0), tokens >= 0, index


def sharing_pays(batch: Completions) -> bool:
    """Whether it saves a tenth as many tokens as the completions have; a second pass costs too."""
    saved = batch.prompt_mask.sum() - distinct(batch.prompt, batch.prompt_mask)[1].sum()
    return bool(10 * saved >= batch.real.sum())


def unshared(backbone: Backbone, batch: Completions, *, lean: bool = False) -> Output:
    """The output for each real step, row by row, from one pass over each row's whole chain.

    With padding only on the right and no cache, this is right for any causal model. If `lean`,
    the head runs on the real steps alone.
    """
    tokens = torch.cat([batch.prompt, batch.action[:, :-1]], 1)
    mask = torch.cat([batch.prompt_mask, batch.real[:, 1:]], 1)
    tokens, mask = token_chains.align(tokens, mask, "start")
    rows, times = batch.real.nonzero(as_tuple=True)
    columns = batch.prompt_mask.sum(1)[rows] - 1 + times
    everything = torch.ones_like(mask)  # nothing real can see the padding, so it needs no mask
    if lean:
        return backbone.run(tokens, everything, pick=lambda hidden: hidden[rows, columns])[0]
    first = int(columns.min())
    output, _ = backbone.run(tokens, everything, keep=tokens.shape[1] - first)
    return output.rows((rows, columns - first))


def shared(backbone: Backbone, batch: Completions) -> Output:
    """The same, with each distinct prompt computed once.

    The prompts' keys and values are handed to their completions as a cache that is still part
    of the graph, so the backward pass sums a group's gradients there and crosses its prompt once.
    """
    prompts, mask, index = distinct(batch.prompt, batch.prompt_mask)
    steps = int(batch.real.sum(1).max())
    real = batch.real[:, :steps]
    if steps == 1:
        return backbone.run(prompts, mask, pick=lambda x: x[index[real[:, 0]], -1])[0]
    ends = []

    def hold_back(hidden: Tensor) -> Tensor:
        """Leave the head to the second pass: its gradient is as large as the vocabulary."""
        ends.append(hidden[index, -1:])
        return hidden[:0, -1]

    _, cache = backbone.run(prompts, mask, cache=True, pick=hold_back)
    cache.reorder_cache(index)
    return backbone.run(
        batch.action[:, : steps - 1].where(real[:, 1:], 0),
        torch.cat([mask[index], real[:, 1:]], 1),
        cache=cache,
        pick=lambda hidden: torch.cat([ends[0], hidden], 1)[real],
    )[0]
