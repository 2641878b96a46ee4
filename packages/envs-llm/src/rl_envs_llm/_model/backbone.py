"""One way to call any Hugging Face causal language model."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from rl_core import UsageError

if TYPE_CHECKING:
    from transformers import Cache, PreTrainedModel

Ints = NDArray[np.int64]
Mask = Tensor | dict[str, Tensor]
Sharing = Literal["packed", "runs", "chains"]
"""How a model computes a tree. "packed" puts whole subtrees in one row, under a mask. "runs" takes
the tokens between two forks at a time, as a recurrent layer needs. "chains" shares nothing."""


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

    checkpoints = False
    """Whether training computes each layer again in the backward pass."""
    mixed = False
    """Whether it computes in bfloat16, whatever the weights are."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model.get_base_model() if hasattr(model, "get_base_model") else model
        self.head: Any = getattr(self.model, "get_output_embeddings", lambda: None)()
        if self.head is None or self.model.config.is_encoder_decoder:
            raise UsageError(f"{type(model).__name__} is not a causal language model")
        self.config = self.model.config.get_text_config()
        self.vocab_size, self.hidden_size = self.head.weight.shape
        self._accepts = set(inspect.signature(self.model.forward).parameters)
        self._cache_name = "cache" if "cache" in self._accepts else "past_key_values"
        self._head_is_last = False
        self.tokens_computed = 0
        self.sharing: dict[str, Sharing | None] = {}  # what the probe has found to be exact

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"sharing": {}, "_head_is_last": False, **state})  # 0.1.0 had neither

    @property
    def device(self) -> torch.device:
        return self.head.weight.device

    @property
    def precision(self) -> float:
        """The relative rounding error of what it computes."""
        return torch.finfo(torch.bfloat16 if self.mixed else self.head.weight.dtype).eps

    def autocast(self, *, enabled: bool = True) -> contextlib.AbstractContextManager[Any]:
        """Casts of the weights last until the outermost of these ends, even one not `enabled`."""
        if not self.mixed:
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, torch.bfloat16, enabled=enabled)

    def weights_version(self) -> list[tuple[int, int]]:
        """A value that changes when a weight is written to or moved."""
        return [(x.data_ptr(), _version(x)) for x in self.model.parameters()]

    def upload(self, *arrays: Ints) -> list[Tensor]:
        """Indices on the model's device, in one copy that does not wait for it."""
        whole = torch.from_numpy(np.concatenate([x.ravel() for x in arrays], dtype=np.int64))
        parts = send(whole, self.device).split([x.size for x in arrays])
        return [part.view(x.shape) for part, x in zip(parts, arrays, strict=True)]

    def hidden(self, tokens: Tensor, mask: Mask, positions: Tensor, cache: Cache | None) -> Tensor:
        """The head's input for `[rows, n]` tokens, which follow those in `cache` and join them."""
        seen = []

        def hold_back(hidden: Tensor) -> Tensor:
            seen.append(hidden)
            return hidden[0, :0]

        self._run(tokens, mask, positions, cache, hold_back)
        return seen[0]

    def last(self, tokens: Tensor, mask: Tensor, cache: Cache | None = None) -> Output:
        """The output after each row. `mask` says which of the cached and new tokens are real."""
        positions = (mask.cumsum(1) - 1)[:, -tokens.shape[1] :]
        return self._run(tokens, mask, positions, cache, lambda hidden: hidden[:, -1])

    def logits(self, hidden: Tensor) -> Tensor:
        """The logits for `[n, size]` inputs of the head."""
        if self._head_is_last:
            with self.autocast():
                return self.head(hidden)
        # The model caps or scales what its head gives, so it has to be run, on one idle token.
        token = hidden.new_zeros(1, 1, dtype=torch.int64)
        return self._run(token, token + 1, token, None, lambda _: hidden).logits

    def _run(
        self,
        tokens: Tensor,
        mask: Mask,
        positions: Tensor,
        cache: Cache | None,
        pick: Callable[[Tensor], Tensor],
    ) -> Output:
        """`pick` chooses the `[n, size]` that the head gets, from its `[rows, length, size]`."""
        arguments: dict[str, Any] = {"attention_mask": mask, "use_cache": cache is not None}
        if cache is not None:
            arguments[self._cache_name] = cache
        if "position_ids" in self._accepts:
            arguments["position_ids"] = positions
        picked, given = [], []

        def before(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            picked.append(pick(inputs[0]))
            return (picked[-1].unsqueeze(0), *inputs[1:])

        with (
            self.autocast(),
            self.head.register_forward_pre_hook(before),
            self.head.register_forward_hook(lambda _, __, x: given.append((x, _version(x)))),
        ):
            logits = self.model(input_ids=tokens, **arguments).logits
        if not picked:
            raise UsageError(f"{type(self.model).__name__} does not call its output embeddings")
        self._head_is_last = logits is given[-1][0] and _version(logits) == given[-1][1] >= 0
        self.tokens_computed += tokens.numel()
        return Output(logits.squeeze(0), picked[-1])


def send(x: Tensor, device: torch.device) -> Tensor:
    """A copy that does not wait for the device; except on MPS, which may read `x` once freed."""
    return x.to(device, non_blocking=device.type != "mps")


def _version(x: Tensor) -> int:
    """How often `x` has been written to, or -1 where torch does not count."""
    return -1 if x.is_inference() else x._version
