"""Generating a batch of completions, a token at a time."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rl_core import UsageError
from rl_envs_llm._env import token_chains
from rl_envs_llm._model import passes
from rl_envs_llm._model.backbone import Backbone, Output, joined

if TYPE_CHECKING:
    from transformers import Cache


def log_probs(logits: Tensor, temperature: float) -> Tensor:
    logits = logits if logits.dtype.itemsize >= 4 else logits.float()
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)


def sample(log_prob: Tensor, generator: torch.Generator | None) -> Tensor:
    """A token for each row, `[rows, 1]`. A cumulative sum is far faster than `multinomial`.

    It does not wait for the device, so a row of NaN gives some token: see `refuse_nan`.
    """
    total = log_prob.exp().cumsum_(-1)
    # Above 0 and at most the total, the first sum that reaches it never belongs to a zero.
    drawn = torch.rand(len(total), 1, generator=generator)
    level = 1 - drawn.to(total, non_blocking=not total.is_mps)  # MPS may read it once it is freed
    return torch.searchsorted(total, level * total[:, -1:]).clamp_(max=total.shape[1] - 1)


def refuse_nan(log_prob: Tensor) -> None:
    if log_prob.isnan().any():
        raise UsageError(
            "the model's logits are NaN; if it is in training, lower the learning rate"
        )


def uncached(backbone: Backbone, chains: list[list[int]]) -> Output:
    """The output after each chain, computed whole and with no padding: right for any model."""
    order = sorted(range(len(chains)), key=lambda row: len(chains[row]))
    outputs = []
    for length in dict.fromkeys(len(chains[row]) for row in order):
        tokens = torch.tensor([x for x in chains if len(x) == length], device=backbone.device)
        for part in tokens.split(max(8192 // length, 1)):
            outputs.append(backbone.last(part, torch.ones_like(part))[0])
    return joined(outputs).rows(torch.tensor(order).argsort())


class Decoder:
    """Extends prompts in lockstep. `output` is for the rows in `rows`, which thin out.

    `rows` is on the CPU, as is the `going` that thins it, so that nothing waits for the device.

    Args:
        backbone: The model.
        prompt: `[rows, length]` tokens.
        mask: Which are real.
        room: The most tokens that will be appended.
        cached: Use the model's cache; else every chain is computed again for each token.
        share: Compute equal prompts once.
    """

    def __init__(
        self, backbone: Backbone, prompt: Tensor, mask: Tensor, room: int, cached: bool, share: bool
    ) -> None:
        from rl_envs_llm._model.kv_cache import expand

        self._backbone = backbone
        self.rows, index = (
            torch.arange(len(prompt)),
            torch.arange(len(prompt), device=prompt.device),
        )
        if share:
            prompt, mask, index = passes.distinct(prompt, mask)
        else:
            prompt, mask = token_chains.align(prompt, mask, "end")
        self._tokens, self._mask = prompt[index], mask[index]
        self._cache: Cache | None = None
        if cached:
            output, self._cache = backbone.last(prompt, mask, cache=True)
            if room:
                expand(self._cache, index, room)
        else:
            output = uncached(backbone, token_chains.unpad(prompt, mask))
        self.output = output.rows(index)

    def advance(self, action: Tensor, going: Tensor) -> None:
        """Append `action` to each of `rows`, of which only those in `going` are still wanted."""
        if 4 * int(going.sum()) <= 3 * len(going):  # enough have ended to pay for a copy
            kept = going.nonzero().squeeze(1)
            self.rows, kept = self.rows[kept], kept.to(action.device)
            action, self._tokens, self._mask = action[kept], self._tokens[kept], self._mask[kept]
            if self._cache is not None:
                self._cache.reorder_cache(kept)
        self._mask = torch.cat([self._mask, torch.ones_like(action, dtype=torch.bool)], 1)
        if self._cache is not None:
            self.output, self._cache = self._backbone.last(action, self._mask, self._cache)
        else:
            self._tokens = torch.cat([self._tokens, action], 1)
            self.output = uncached(self._backbone, token_chains.unpad(self._tokens, self._mask))
