"""The multi-agent MLP and convolutional network."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rl_core.nn import MLP, ConvNet, is_unmodified
from rl_marl._networks.base import MultiAgentNetBase


class MultiAgentMLP(MultiAgentNetBase):
    """From `[*batch, n_agents, n_agent_inputs]` to `[*batch, n_agents, n_agent_outputs]`.

    Args:
        n_agent_inputs: One agent's input size, or None to take it from the first call.
        n_agent_outputs: One agent's output size.
        n_agents: How many agents.
        centralized: Each agent's network sees every agent's input. Also spelt `centralised`.
        share_params: All agents use the same weights.
        depth: How many hidden layers; by default, one for each of `num_cells`.
        num_cells: The hidden layers' sizes, or one size for all.
        activation_class: Makes the activation that follows each hidden layer.
        **kwargs: `device`, and `rl_core.nn.MLP`'s `dropout`, `norm_class` and
            `activate_last_layer`.
    """

    def __init__(
        self,
        n_agent_inputs: int | None,
        n_agent_outputs: int,
        n_agents: int,
        *,
        centralized: bool | None = None,
        share_params: bool | None = None,
        depth: int | None = None,
        num_cells: Sequence[int] | int | None = None,
        activation_class: Callable[[], nn.Module] = nn.Tanh,
        **kwargs: Any,
    ) -> None:
        self.n_agent_inputs, self.n_agent_outputs = n_agent_inputs, n_agent_outputs
        super().__init__(
            n_agents=n_agents,
            centralized=centralized,
            share_params=share_params,
            agent_dim=-2,
            depth=depth,
            num_cells=num_cells,
            activation_class=activation_class,
            **kwargs,
        )
        self._has_known_layers = all(
            isinstance(layer, nn.Linear | nn.LayerNorm) or not layer.state_dict()
            for layer in self.net.children()
        )

    def _build_single_net(self, *, device: torch.device | str | None, **kwargs: Any) -> nn.Module:
        return MLP(_joined(self, self.n_agent_inputs), self.n_agent_outputs, **kwargs)

    def _pre_forward_check(self, inputs: Tensor) -> Tensor:
        _check_size(self, inputs, "features", -1)
        return super()._pre_forward_check(inputs)

    def _each(self, x: Tensor, axis: int) -> Tensor:
        """Run every agent's own network by batched products, without the cost of `vmap`."""
        layers: Any = self.net
        if not (self._has_known_layers and is_unmodified(layers, MLP)):
            return super()._each(x, axis)
        given, batch = x, x.shape[:axis]
        if self.centralized:
            x = x.reshape(-1, x.shape[-1]).expand(self.n_agents, -1, -1)
        else:
            x = x.reshape(-1, *x.shape[-2:]).transpose(0, 1)
        product = None
        for layer in layers:
            learns = isinstance(layer, nn.Linear | nn.LayerNorm)
            if learns and (not is_unmodified(layer, nn.Linear, nn.LayerNorm) or layer.bias is None):
                return super()._each(given, axis)
            if isinstance(layer, nn.LayerNorm):
                x = nn.functional.layer_norm(x, x.shape[-1:], eps=layer.eps)
                x = torch.addcmul(layer.bias.unsqueeze(1), x, layer.weight.unsqueeze(1))
            elif isinstance(layer, nn.Linear):
                x = product = torch.baddbmm(layer.bias.unsqueeze(1), x, layer.weight.mT)
            elif x is product and is_unmodified(layer, nn.Tanh):
                x, product = x.tanh_(), None  # nothing else needs the product
            else:
                x, product = layer(x), None
        return x.transpose(0, 1).reshape(*batch, self.n_agents, self.n_agent_outputs)


class MultiAgentConvNet(MultiAgentNetBase):
    """From `[*batch, n_agents, channels, height, width]` to `[*batch, n_agents, features]`.

    Args:
        n_agents: How many agents.
        centralized: Each agent's network sees every agent's channels. Also spelt `centralised`.
        share_params: All agents use the same weights.
        in_features: One agent's channels, or None to take them from the first call.
        num_cells: Each convolution's output channels; by default, three of 32.
        kernel_sizes: Each one's kernel size, or one for all. Larger kernels see more at once.
        strides: Each one's stride, or one for all. A stride of 2 halves the height and the width.
        paddings: The zeros added around each one's input, or one number for all.
        activation_class: Makes the activation that follows each convolution.
        **kwargs: `device`, and `rl_core.nn.ConvNet`'s `depth`.
    """

    def __init__(
        self,
        n_agents: int,
        centralized: bool | None = None,
        share_params: bool | None = None,
        *,
        in_features: int | None = None,
        num_cells: Sequence[int] | int | None = None,
        kernel_sizes: Sequence[int] | int = 5,
        strides: Sequence[int] | int = 2,
        paddings: Sequence[int] | int = 0,
        activation_class: Callable[[], nn.Module] = nn.ELU,
        **kwargs: Any,
    ) -> None:
        self.in_features = in_features
        super().__init__(
            n_agents=n_agents,
            centralized=centralized,
            share_params=share_params,
            agent_dim=-4,
            num_cells=num_cells,
            kernel_sizes=kernel_sizes,
            strides=strides,
            paddings=paddings,
            activation_class=activation_class,
            **kwargs,
        )
        self._smallest = [1, 1]
        for layer in reversed([x for x in self.net.children() if isinstance(x, nn.Conv2d)]):
            sides: Any = zip(
                self._smallest, layer.kernel_size, layer.stride, layer.padding, strict=True
            )
            self._smallest = [max((n - 1) * s + k - 2 * p, 1) for n, k, s, p in sides]

    def _build_single_net(self, *, device: torch.device | str | None, **kwargs: Any) -> nn.Module:
        return ConvNet(_joined(self, self.in_features), **kwargs)

    def _pre_forward_check(self, inputs: Tensor) -> Tensor:
        _check_size(self, inputs, "channels", -3)
        height, width = self._smallest
        if inputs.shape[-2] < height or inputs.shape[-1] < width:
            raise ValueError(
                f"expected images of at least {height} by {width}, "
                f"but the input's shape is {list(inputs.shape)}"
            )
        return super()._pre_forward_check(inputs)


def _joined(network: MultiAgentNetBase, size: int | None) -> int | None:
    return size * network.n_agents if size is not None and network.centralized else size


def _check_size(network: Any, inputs: Tensor, what: str, axis: int) -> None:
    weight = network.net[0].weight
    if isinstance(weight, nn.UninitializedParameter):
        return
    size = weight.shape[axis] // (network.n_agents if network.centralized else 1)
    if inputs.shape[axis] != size:
        raise ValueError(
            f"expected {size} {what} for each agent on axis {axis}, "
            f"but the input's shape is {list(inputs.shape)}"
        )
