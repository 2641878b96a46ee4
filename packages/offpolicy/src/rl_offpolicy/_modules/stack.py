"""A perceptron, or several side by side, in as few operations as torch allows."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from rl_offpolicy._torch import own_parameters

_CACHED = 2**17  # a CPU's cache holds a few layers' outputs of this many numbers


class Stack(nn.Module):
    """Maps `[*batch, widths[0]]` to `[*batch, widths[-1]]`. Layers start as `nn.Linear` would.

    With a `size`, that many networks share the input, each layer of all is one batched product,
    and the output has a first axis for them. Weights are `[inputs, outputs]`, which is faster.
    """

    def __init__(
        self, widths: Sequence[int], activation: Callable[[], nn.Module], size: int | None = None
    ) -> None:
        super().__init__()
        self.activation = torch.relu_ if activation is nn.ReLU else activation()
        self.size, self._rows = size, max(256, _CACHED // (max(widths) * (size or 1)))
        for depth, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
            bound = 1 / math.sqrt(inputs)
            shapes = {"weight": (inputs, outputs), "bias": (1, outputs) if size else (outputs,)}
            for kind, shape in shapes.items():
                values = torch.empty((size, *shape) if size else shape).uniform_(-bound, bound)
                self.register_parameter(f"{kind}{depth}", nn.Parameter(values))

    def forward(
        self, x: Tensor, members: slice | Tensor | None = None, frozen: bool = False
    ) -> Tensor:
        """Run only `members`, if given. When `frozen`, the weights get no gradient."""
        tensors = _chosen(self, members, frozen)
        if x.ndim == 2:
            return self._run(x, tensors)
        rows = x.reshape(-1, x.shape[-1])
        if x.is_cpu and not torch.compiler.is_compiling() and rows.shape[0] > self._rows:
            out = torch.cat([self._run(part, tensors) for part in rows.split(self._rows)], -2)
        else:
            out = self._run(rows, tensors)
        return out.view(*out.shape[:-2], *x.shape[:-1], out.shape[-1])

    def _run(self, x: Tensor, tensors: list[Tensor]) -> Tensor:
        if self.size:
            x = x.expand(tensors[0].shape[0], -1, -1)
        product = torch.baddbmm if self.size else torch.addmm
        *hidden, (weight, bias) = zip(tensors[::2], tensors[1::2], strict=True)
        for inner_weight, inner_bias in hidden:
            x = self.activation(product(inner_bias, x, inner_weight))
        if self.size and weight.shape[-1] == 1:  # faster with the single row first
            return product(bias, weight.mT, x.mT).mT
        return product(bias, x, weight)


class AgentStack(nn.Module):
    """The same, with weights of their own for each of so many `agents`.

    They are the last batch axis of the input, or vary fastest in a flat batch.
    """

    def __init__(
        self,
        widths: Sequence[int],
        activation: Callable[[], nn.Module],
        size: int | None = None,
        *,
        agents: int,
    ) -> None:
        super().__init__()
        self.activation, self.size, self.agents = activation(), size, agents
        for depth, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
            bound = 1 / math.sqrt(inputs)
            for kind, rows in (("weight", inputs), ("bias", 1)):
                values = torch.empty(size or 1, agents, rows, outputs).uniform_(-bound, bound)
                self.register_parameter(f"{kind}{depth}", nn.Parameter(values))

    def forward(
        self, x: Tensor, members: slice | Tensor | None = None, frozen: bool = False
    ) -> Tensor:
        if x.ndim > 2 and x.shape[-2] != self.agents:
            raise ValueError(f"there are weights for {self.agents} agents, not for {x.shape[-2]}")
        tensors, batch = _chosen(self, members, frozen), x.shape[:-1]
        x = x.reshape(-1, self.agents, x.shape[-1]).transpose(0, 1)
        for depth, (weight, bias) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
            x = (self.activation(x) if depth else x) @ weight + bias
        out = x.transpose(1, 2).reshape(len(x), *batch, x.shape[-1])
        return out if self.size else out[0]


def _chosen(stack: nn.Module, members: slice | Tensor | None, frozen: bool) -> list[Tensor]:
    tensors = own_parameters(stack)
    if frozen:
        tensors = [tensor.detach() for tensor in tensors]
    return tensors if members is None else [tensor[members] for tensor in tensors]
