"""One way to call any Hugging Face causal language model."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from rl_core import UsageError
from rl_core.distributed import local_part
from rl_envs_llm._model import experts

if TYPE_CHECKING:
    from transformers import Cache, PreTrainedModel

    from rl_envs_llm._model.sharding import Shards

Ints = NDArray[np.int64]
Mask = Tensor | dict[str, Tensor]
Sharing = Literal["packed", "runs", "chains"]
"""How a model computes a tree. "packed" puts whole subtrees in one row, under a mask. "runs" takes
the tokens between two forks at a time, as a recurrent layer needs. "chains" shares nothing."""
_ROUNDING = {"tf32": 2**-10, "bf16": 2**-7}


class Output(NamedTuple):
    """For each of some positions, the logits of the next token and the input of the head."""

    logits: Tensor
    hidden: Tensor

    def rows(self, index: Tensor | list[int]) -> Output:
        return Output(self.logits[index], self.hidden[index])


def joined(outputs: list[Output]) -> Output:
    return outputs[0] if len(outputs) == 1 else Output(*map(torch.cat, zip(*outputs, strict=True)))


class Backbone:
    """Calls a model with explicit positions, and counts the tokens that it computes."""

    checkpoints = False
    """Whether training computes each layer again in the backward pass."""
    mixed = False
    """Whether it computes in bfloat16, whatever the weights are."""
    shards: Shards | None = None
    _idle_output: object = None  # what the layers gave for one token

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
        self.tokens_computed = self.training_passes = 0
        self.sharing: dict[str, Sharing | None] = {}  # what the probe has found to be exact

    @property
    def device(self) -> torch.device:
        return self.head.weight.device

    @property
    def precision(self) -> float:
        """The relative rounding error of what it computes."""
        if self.mixed or self.is_quantized:
            return _ROUNDING["bf16"]
        backend: Any = torch.backends.cuda if self.device.type == "cuda" else torch.backends.mkldnn
        of_products = _ROUNDING.get(backend.matmul.fp32_precision, 0)
        return max(torch.finfo(self.head.weight.dtype).eps, of_products)

    @property
    def is_quantized(self) -> bool:
        return getattr(self.model, "is_quantized", False)

    def autocast(self, *, enabled: bool = True) -> contextlib.AbstractContextManager[Any]:
        """Autocast for mixed precision. Even if not `enabled`, it keeps inner blocks' casts."""
        if not self.mixed:
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, torch.bfloat16, enabled=enabled)

    @property
    def weights(self) -> list[Tensor]:
        return [*(self.shards.weights if self.shards else self.model.parameters())]

    def weights_version(self) -> object:
        """A value that changes when a weight is written to or moved.

        torch does not count a fused optimiser's writes, so it also changes with each training pass.
        """
        if self.shards:
            each = [(_version(x), _version(local_part(x))) for x in self.shards.weights]
        else:
            each = [(x.data_ptr(), _version(x)) for x in self.model.parameters()]
        return self.training_passes, each

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self.head.weight.dtype, device=self.device)

    def upload(self, *arrays: Ints) -> list[Tensor]:
        """Indices on the model's device, in one copy that does not wait for it."""
        whole = torch.from_numpy(np.concatenate([x.ravel() for x in arrays], dtype=np.int64))
        parts = send(whole, self.device).split([x.size for x in arrays])
        return [part.view(x.shape) for part, x in zip(parts, arrays, strict=True)]

    def hidden(
        self,
        tokens: Tensor,
        mask: Mask,
        positions: Tensor,
        cache: Cache | None,
        with_routes: bool = False,
    ) -> Tensor:
        """The head's input for `[rows, n]` tokens, which follow those in `cache` and join them.

        `with_routes`, each token's route through the experts follows in the same row.
        """
        if with_routes:
            with experts.recording_routes(self.model.get_decoder(), self.config) as routes:
                hidden = self.hidden(tokens, mask, positions, cache)
            return torch.cat([hidden, routes[-1].unflatten(0, tokens.shape)], 2)
        seen = []

        def hold_back(hidden: Tensor) -> Tensor:
            seen.append(hidden)
            return hidden[0, :0]

        self._run(tokens, mask, positions, cache, hold_back)
        return seen[0]

    def last(self, tokens: Tensor, mask: Tensor, cache: Cache | None = None) -> Output:
        """The output after each row. `mask` says which of the cached and new tokens are real."""
        positions = (mask.cumsum(1) - 1)[:, -tokens.shape[1] :]
        return self.last_at(tokens, mask, positions, cache)

    def last_at(self, tokens: Tensor, mask: Mask, positions: Tensor, cache: Cache | None) -> Output:
        return self._run(tokens, mask, positions, cache, lambda hidden: hidden[:, -1])

    def logits(self, hidden: Tensor) -> Tensor:
        """The logits for `[n, size]` inputs of the head."""
        if self.shards:
            self.shards.hold_root()
        if self._head_is_last:
            with self.autocast():
                logits = self.head(hidden)
        else:  # the model caps or scales what its head gives, so it is run, on one idle token
            token = hidden.new_zeros(1, 1, dtype=torch.int64)
            with self._skipping_layers(token):
                inputs = (token, token + 1, token, None)
                logits = self._call(self.model.forward, *inputs, lambda _: hidden).logits
        if self.shards and logits.requires_grad:
            logits.register_hook(self.shards.hold_root)
        return logits

    @contextlib.contextmanager
    def _skipping_layers(self, token: Tensor) -> Iterator[None]:
        """Have the layers repeat an output that they once gave, so that only the head computes."""
        body, given = self.model.get_decoder(), []
        if body is self.model:
            yield
            return
        if self._idle_output is None:
            with torch.no_grad(), body.register_forward_hook(lambda *x: given.append(x[2])):
                self.hidden(token, token + 1, token, None)
            self._idle_output = given[-1] if given else ()
            self.tokens_computed -= 1
        with replacing_forward(body, lambda *_, **__: self._idle_output):
            yield

    def _run(
        self,
        tokens: Tensor,
        mask: Mask,
        positions: Tensor,
        cache: Cache | None,
        pick: Callable[[Tensor], Tensor],
    ) -> Output:
        self.tokens_computed += tokens.numel()
        if tokens.is_cuda:  # it plans anew for each shape; off for good, as backward may recompute
            torch.backends.cuda.enable_cudnn_sdp(False)
        with self.shards.forward_pass() if self.shards else contextlib.nullcontext():
            return self._call(self.model, tokens, mask, positions, cache, pick)

    def _call(
        self,
        forward: Callable[..., Any],
        tokens: Tensor,
        mask: Mask,
        positions: Tensor,
        cache: Cache | None,
        pick: Callable[[Tensor], Tensor],
    ) -> Output:
        """Run the model. `pick` gives the head `[n, size]` of `[rows, length, size]` states."""
        arguments: dict[str, Any] = {"attention_mask": mask, "use_cache": cache is not None}
        if cache is not None:
            arguments[self._cache_name] = cache
        if "position_ids" in self._accepts:
            arguments["position_ids"] = positions
        if "output_router_logits" in self._accepts:
            arguments["output_router_logits"] = False
        picked, given = [], []

        def before(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            picked.append(pick(inputs[0]))
            return (picked[-1].unsqueeze(0), *inputs[1:])

        with (
            self.autocast(),
            self.head.register_forward_pre_hook(before),
            self.head.register_forward_hook(lambda _, __, x: given.append((x, _version(x)))),
        ):
            logits = forward(input_ids=tokens, **arguments).logits
        if not picked:
            raise UsageError(f"{type(self.model).__name__} does not call its output embeddings")
        self._head_is_last = logits is given[-1][0] and _version(logits) == given[-1][1] >= 0
        return Output(logits.squeeze(0), picked[-1])


@contextlib.contextmanager
def replacing_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if own is not None:
            module.forward = own


def send(x: Tensor, device: torch.device) -> Tensor:
    """A copy that does not wait for the device; except on MPS, which may read `x` once freed."""
    return x.to(device, non_blocking=device.type != "mps")


def _version(x: Tensor) -> int:
    """How often `x` has been written to, or -1 where torch does not count."""
    return -1 if x.is_inference() else x._version
