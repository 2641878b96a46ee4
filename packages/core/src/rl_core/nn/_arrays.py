"""A small policy in NumPy, which acts on a few envs in a fraction of the time that torch takes."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from rl_core._stock import is_unmodified
from rl_core.nn._distributions import LEAST_UNIFORM
from rl_core.nn._encoder import RunningMoments
from rl_core.nn._heads import ActionHead, Choice, Continuous
from rl_core.nn._layers import MLP
from rl_core.nn._tanh import Tanh

ArrayPolicy = Callable[[Any], dict[str, Any]]
_Stage = Callable[[NDArray[np.float32]], NDArray[np.float32]]
_ACTIVATIONS: dict[type, _Stage] = {
    **dict.fromkeys([Tanh, nn.Tanh], lambda x: np.tanh(x, x)),
    nn.ReLU: lambda x: np.maximum(x, 0, out=x),
}
_ONE_THREAD = 2**18  # multiply-adds; NumPy gives a larger product threads that torch cannot limit


def array_policy(
    moments: RunningMoments | None, networks: list[nn.Module], head: ActionHead
) -> ArrayPolicy | None:
    """Sample as `head` would from vectors that pass through `moments` and `networks`.

    It holds for the present weights only. Its noise is what `head` would draw.
    """
    if not is_unmodified(head, ActionHead) or not is_unmodified(head.part, Choice, Continuous):
        return None
    sample = _sampler(head.part)
    single = all(p.dtype is torch.float32 for network in networks for p in network.parameters())
    if sample is None or not single:
        return None
    stages = [_network(network) for network in networks]
    if moments is not None:
        mean, scale = _array(moments.mean), _array(moments.scale)
        stages.insert(0, lambda x: np.minimum(np.maximum((x - mean) * scale, -10), 10))

    def act(x: NDArray[np.float32]) -> dict[str, Any]:
        for stage in stages:
            x = stage(x)
        return sample(x)

    return act


def _array(x: Tensor) -> NDArray[np.float32]:
    return x.detach().numpy()


def _network(network: nn.Module) -> _Stage:
    def in_torch(x: NDArray[np.float32]) -> NDArray[np.float32]:
        return _array(network(torch.from_numpy(x)))

    layers = list(network) if isinstance(network, MLP) and is_unmodified(network, MLP) else []
    known = all(is_unmodified(layer, nn.Linear, *_ACTIVATIONS) for layer in layers)
    if not layers or not known or not isinstance(layers[0], nn.Linear):
        return in_torch
    stages = [_linear(x) if isinstance(x, nn.Linear) else _ACTIVATIONS[type(x)] for x in layers]
    most_rows = _ONE_THREAD // max(weight.numel() for weight in network.parameters())

    def in_numpy(x: NDArray[np.float32]) -> NDArray[np.float32]:
        if len(x) > most_rows:
            return in_torch(x)
        for stage in stages:
            x = stage(x)
        return x

    return in_numpy


def _linear(layer: nn.Linear) -> _Stage:
    weight = _array(layer.weight).T.copy()
    bias = 0 if layer.bias is None else _array(layer.bias)

    def apply(x: NDArray[np.float32]) -> NDArray[np.float32]:
        x = x.dot(weight)
        x += bias
        return x

    return apply


def _sampler(part: nn.Module) -> ArrayPolicy | None:
    @functools.cache
    def memory(shape: tuple[int, ...]) -> tuple[Tensor, NDArray[np.float32]]:
        return (noise := torch.empty(shape, dtype=torch.float32)), noise.numpy()

    if isinstance(part, Choice) and not part.padded:

        def choose(output: NDArray[np.float32]) -> dict[str, Any]:
            logits = output.reshape(-1, *part.shape)
            noise, uniform = memory(logits.shape)
            noise.uniform_(LEAST_UNIFORM, 1)
            return {"logits": logits, "action": (logits - np.log(-np.log(uniform))).argmax(-1)}

        return choose
    if not isinstance(part, Continuous):
        return None
    scale = _array(part.log_std.exp())
    if part.squash:
        radius = _array(part.high - part.low) / 2
        centre = _array(part.low) + radius

    def draw(output: NDArray[np.float32]) -> dict[str, Any]:
        loc = output.reshape(-1, *part.shape)
        noise, normal = memory(loc.shape)
        noise.normal_()
        x = loc + scale * normal
        if not part.squash:
            return {"loc": loc, "scale": scale, "action": x}
        return {"loc": loc, "scale": scale, "pre_tanh": x, "action": centre + radius * np.tanh(x)}

    return draw
