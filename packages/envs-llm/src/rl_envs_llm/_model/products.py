"""Faster matrix products for sampling."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from rl_core.nn import is_unmodified
from rl_envs_llm._model.backbone import Backbone, replacing_forward
from rl_envs_llm._torch import has_onednn_linear, onednn_linear

_LEAST_WEIGHTS = 2**19


@contextlib.contextmanager
def for_few_rows(backbone: Backbone) -> Iterator[None]:
    """On a CPU, large float32 layers use oneDNN, since torch's own product is slow on a few rows.

    In mixed precision, the weights are cast once. Autocast would cast frozen ones for each token,
    and all of them in a CUDA graph.
    """
    from transformers.pytorch_utils import Conv1D

    is_plain = not torch.is_autocast_enabled("cpu")
    onednn = is_plain and backbone.device.type == "cpu" and has_onednn_linear()
    applies = (backbone.mixed or onednn) and not backbone.shards
    with contextlib.ExitStack() as stack:
        for layer in backbone.model.modules() if applies else ():
            if type(layer) in (nn.Linear, Conv1D) and is_unmodified(layer, nn.Linear, Conv1D):
                weight = layer.weight if type(layer) is nn.Linear else layer.weight.T
                is_float = type(layer.weight) is nn.Parameter and weight.dtype == torch.float32
                if is_float and weight.numel() >= _LEAST_WEIGHTS:
                    forward = (
                        functools.partial(_cast, layer, weight.detach().bfloat16())
                        if backbone.mixed
                        else functools.partial(_onednn, layer, weight)
                    )
                    stack.enter_context(replacing_forward(layer, forward))
        yield


def _cast(layer: Any, weight: Tensor, inputs: Tensor) -> Tensor:
    if not torch.is_autocast_enabled(weight.device.type):  # as in a router that needs float32
        return type(layer).forward(layer, inputs)
    return nn.functional.linear(inputs, weight, layer.bias)


def _onednn(layer: Any, weight: Tensor, inputs: Tensor) -> Tensor:
    if inputs.shape[:-1].numel() < 2:
        return type(layer).forward(layer, inputs)
    return onednn_linear(inputs, weight, layer.bias)
