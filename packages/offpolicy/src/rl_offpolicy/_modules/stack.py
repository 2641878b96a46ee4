"""A perceptron, or several side by side, in as few operations as torch allows."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rl_offpolicy._torch import own_parameters, runs_eagerly

_relu_backward = torch.ops.aten.threshold_backward.grad_input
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
        tensors = own_parameters(self)
        if frozen:
            tensors = [tensor.detach() for tensor in tensors]
        if members is not None:
            tensors = [tensor[members] for tensor in tensors]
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
        if self.size and self.activation is torch.relu_ and _can_fuse(x):
            return _ReluNode.apply(x, *tensors)
        return _layers(x, tensors, self.activation)[-1]


def _layers(
    x: Tensor, tensors: Sequence[Tensor], activation: Callable[[Tensor], Tensor]
) -> list[Tensor]:
    """Each layer's input, and then the output."""
    product, values = torch.baddbmm if x.ndim == 3 else torch.addmm, [x]
    for index in range(0, len(tensors), 2):
        weight, bias = tensors[index : index + 2]
        if index + 2 < len(tensors):
            values.append(activation(product(bias, values[-1], weight)))
        elif x.ndim == 3 and weight.shape[-1] == 1:  # faster with the single row first
            values.append(product(bias, weight.mT, values[-1].mT).mT)
        else:
            values.append(product(bias, values[-1], weight))
    return values


def _can_fuse(x: Tensor) -> bool:
    return (
        runs_eagerly()
        and torch.is_grad_enabled()
        and x.is_cpu
        and not torch.is_autocast_enabled("cpu")
    )


class _ReluNode(torch.autograd.Function):
    """An ensemble's backward pass, in place and without autograd's slow one-column products."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *tensors: Tensor) -> Tensor:
        *inputs, out = _layers(x, tensors, torch.relu_)
        ctx.save_for_backward(*tensors, *inputs)
        return out.clone() if out._is_view() else out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad
        tensors, inputs = saved[: len(wanted) - 1], saved[len(wanted) - 1 :]
        again = torch.is_grad_enabled()  # a second derivative needs the inputs' own graph
        inputs = _layers(inputs[0], tensors, torch.relu_)[:-1] if again else inputs
        grads: list[Tensor | None] = [None] * len(wanted)
        for depth in reversed(range(len(inputs))):
            x, weight, single = inputs[depth], tensors[2 * depth], grad.shape[-1] == 1
            if wanted[2 * depth + 1]:
                grads[2 * depth + 1] = grad.mT.bmm(x).mT if single else x.mT.bmm(grad)
            if wanted[2 * depth + 2]:
                grads[2 * depth + 2] = grad.sum(-2, keepdim=True)
            if depth or wanted[0]:
                grad = grad * weight.mT if single else grad.bmm(weight.mT)
            if depth:
                grad = grad * (x > 0) if again else _relu_backward(grad, x, 0, grad_input=grad)
        return grad if wanted[0] else None, *grads[1:]
