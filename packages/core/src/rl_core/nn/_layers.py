"""Plain networks over tensors."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from rl_core._errors import UsageError, did_you_mean
from rl_core._plugins.registry import load
from rl_core.nn._tanh import Tanh

Activation = Callable[[], nn.Module]
_Network = TypeVar("_Network", bound=nn.Module)

_ACTIVATIONS: dict[str, Activation] = {
    "tanh": Tanh,
    "relu": nn.ReLU,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
}


def activation(name: str | Activation) -> Activation:
    """The class for "tanh", "relu", "elu", "gelu" or "silu", or any other as "torch.nn:Mish"."""
    if isinstance(name, str) and ":" not in name and name not in _ACTIVATIONS:
        hint = did_you_mean(name, _ACTIVATIONS)
        raise UsageError(
            f'there is no activation {name!r}. {hint} Name any other as "module:Class"'
        )
    make = name if callable(name) else _ACTIVATIONS.get(name) or load("activation", name)
    if isinstance(make, nn.Module) or not isinstance(make(), nn.Module):
        raise UsageError(f"an activation is a class or function that makes a layer, not {name!r}")
    return make


class MLP(nn.Sequential):
    """A multi-layer perceptron. Several inputs are joined along their last axis.

    Args:
        in_features: The input size, or None to take it from the first call.
        out_features: The output size.
        depth: How many hidden layers; by default, one for each of `num_cells`.
        num_cells: The hidden layers' sizes, or one size for all.
        activation_class: Makes the activation that follows each hidden layer.
        activate_last_layer: Put an activation after the output layer too.
        dropout: The probability of dropping a unit before each activation.
        norm_class: Makes a normalisation to go before each activation, given the layer's size.
    """

    def __init__(
        self,
        in_features: int | None = None,
        out_features: int | None = None,
        depth: int | None = None,
        num_cells: Sequence[int] | int | None = None,
        activation_class: Activation = nn.Tanh,
        *,
        activate_last_layer: bool = False,
        dropout: float | None = None,
        norm_class: Callable[[int], nn.Module] | None = None,
    ) -> None:
        if out_features is None:
            raise ValueError("MLP needs out_features")
        if depth is None and not isinstance(num_cells, Sequence):
            depth = 0 if num_cells is None else 1
        sizes = [*_per_layer(depth, num_cells=32 if num_cells is None else num_cells)[0]]
        layers: list[nn.Module] = []
        for index, size in enumerate([*sizes, out_features]):
            layers.append(
                nn.LazyLinear(size) if in_features is None else nn.Linear(in_features, size)
            )
            if index < len(sizes) or activate_last_layer:
                layers += [nn.Dropout(dropout)] if dropout else []
                layers += [norm_class(size)] if norm_class else []
                layers.append(activation_class())
            in_features = size
        super().__init__(*layers)

    def forward(self, *inputs: Tensor) -> Tensor:
        return super().forward(inputs[0] if len(inputs) == 1 else torch.cat(inputs, -1))


def init_orthogonal(network: _Network, last_gain: float) -> _Network:
    """Give the linear layers zero biases and orthogonal weights, of gain √2 but for the last."""
    linears = [layer for layer in network.modules() if isinstance(layer, nn.Linear)]
    for layer in linears:
        for weight in layer.weight.view(-1, *layer.weight.shape[-2:]).detach():  # one an agent
            nn.init.orthogonal_(weight, last_gain if layer is linears[-1] else math.sqrt(2))
        nn.init.zeros_(layer.bias)
    return network


class SquashDims(nn.Module):
    """Flattens the last three axes."""

    def forward(self, x: Tensor) -> Tensor:
        return x.flatten(-3)


class ConvNet(nn.Sequential):
    """2-D convolutions from `[*batch, channels, height, width]` to `[*batch, features]`.

    Args:
        in_features: The input channels, or None to take them from the first call.
        depth: How many convolutions; by default, the length of any option that is a list, or 3.
        num_cells: Each convolution's output channels, or one number for all.
        kernel_sizes: Each one's kernel size, or one for all. Larger kernels see more at once.
        strides: Each one's stride, or one for all. A stride of 2 halves the height and the width.
        paddings: The zeros added around each one's input, or one number for all.
        activation_class: Makes the activation that follows each convolution.
    """

    def __init__(
        self,
        in_features: int | None = None,
        depth: int | None = None,
        num_cells: Sequence[int] | int | None = None,
        kernel_sizes: Sequence[int] | int = 3,
        strides: Sequence[int] | int = 1,
        paddings: Sequence[int] | int = 0,
        activation_class: Activation = nn.ELU,
    ) -> None:
        settings = _per_layer(
            depth,
            num_cells=32 if num_cells is None else num_cells,
            kernel_sizes=kernel_sizes,
            strides=strides,
            paddings=paddings,
        )
        layers: list[nn.Module] = []
        for cells, kernel, stride, padding in zip(*settings, strict=True):
            if in_features is None:
                layers.append(nn.LazyConv2d(cells, kernel, stride, padding))
            else:
                layers.append(nn.Conv2d(in_features, cells, kernel, stride, padding))
            layers.append(activation_class())
            in_features = cells
        super().__init__(*layers, SquashDims())

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim < 3:
            raise ValueError(f"expected [*batch, channels, height, width], got {list(x.shape)}")
        out = super().forward(x.reshape(-1, *x.shape[-3:]))
        return out.reshape(*x.shape[:-3], out.shape[-1])


def _per_layer(depth: int | None, **settings: Sequence[int] | int) -> list[Sequence[int]]:
    lengths = {name: len(x) for name, x in settings.items() if isinstance(x, Sequence)}
    if depth is not None:
        lengths["depth"] = depth
    if len(set(lengths.values())) > 1:
        raise ValueError(f"the options disagree on the number of layers: {lengths}")
    count = next(iter(lengths.values()), 3)
    return [x if isinstance(x, Sequence) else [x] * count for x in settings.values()]
