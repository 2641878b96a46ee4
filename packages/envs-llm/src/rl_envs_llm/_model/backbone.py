"""One way to call any Hugging Face causal language model."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from rl_core import UsageError

if TYPE_CHECKING:
    from transformers import Cache, PreTrainedModel


class Output(NamedTuple):
    """For each of some positions, the logits of the next token and the input of the head."""

    logits: Tensor
    hidden: Tensor

    def rows(self, index: Any) -> Output:
        return Output(self.logits[index], self.hidden[index])


def joined(outputs: list[Output]) -> Output:
    return outputs[0] if len(outputs) == 1 else Output(*map(torch.cat, zip(*outputs, strict=True)))


class Backbone:
    """Calls a model with explicit positions, and counts the tokens that it computes."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model.get_base_model() if hasattr(model, "get_base_model") else model
        self.head: Any = getattr(self.model, "get_output_embeddings", lambda: None)()
        if self.head is None or self.model.config.is_encoder_decoder:
            raise UsageError(f"{type(model).__name__} is not a causal language model")
        self.config = self.model.config.get_text_config()
        self.vocab_size, self.hidden_size = self.head.weight.shape
        self._accepts = set(inspect.signature(self.model.forward).parameters)
        self._cache_name = "cache" if "cache" in self._accepts else "past_key_values"
        self.tokens_computed = 0
        self.exact: dict[str, bool] = {}  # which shortcuts were found to give the plain result

    @property
    def device(self) -> torch.device:
        return self.head.weight.device

    def run(
        self,
        tokens: Tensor,
        mask: Tensor | None = None,
        *,
        cache: Cache | None = None,
        keep: int = 0,
        pick: Callable[[Tensor], Tensor] | None = None,
    ) -> tuple[Output, Any]:
        """The output for `[rows, n]` tokens, and the cache that now holds them.

        Args:
            tokens: What follows the tokens in the cache.
            mask: Which of the cached and new tokens are real; needed with a cache.
            cache: None for none, true for a new one, or one to continue.
            keep: Give only the last so many positions.
            pick: Chooses `[m, hidden]` from the head's input; the output is then for those. The
                model still runs its own head, with whatever it does to the logits afterwards.
        """
        arguments: dict[str, Any] = {"use_cache": cache is not None}
        if cache is not None and cache is not True:
            arguments[self._cache_name] = cache
        if mask is not None:
            arguments["attention_mask"] = mask.long()
            if "position_ids" in self._accepts:
                arguments["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        if keep and "logits_to_keep" in self._accepts:
            arguments["logits_to_keep"] = keep
        seen = []

        def before_head(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            seen.append(pick(inputs[0]).unsqueeze(0) if pick else inputs[0])
            return (seen[-1], *inputs[1:])

        with self.head.register_forward_pre_hook(before_head):
            out = self.model(input_ids=tokens, **arguments)
        if not seen:
            raise UsageError(f"{type(self.model).__name__} does not call its output embeddings")
        self.tokens_computed += tokens.numel()
        output = Output(out.logits, seen[-1])
        if pick:
            output = Output(output.logits.squeeze(0), output.hidden.squeeze(0))
        elif keep and output.logits.shape[1] != keep:
            output = output.rows((slice(None), slice(-keep, None)))
        return output, out.get(self._cache_name)

    def last(self, tokens: Tensor, mask: Tensor | None = None, cache: Cache | None = None) -> Any:
        """The `[rows, ...]` output of the last position, and the cache."""
        output, cache = self.run(tokens, mask, cache=cache, keep=1)
        return output.rows((slice(None), -1)), cache
