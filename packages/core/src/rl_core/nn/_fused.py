"""An MLP as one autograd node, for CPUs, where a small network's time goes on overhead.

It is the same arithmetic with fewer, in-place operations. Anything that it might not do exactly
as the layers themselves would (hooks, tracing, vmap, autocast, other layers) is left to them.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from rl_core.nn._tanh import tanh_in_place
from rl_core.nn._torch import is_ordinary, is_unmodified, onednn_linear, own_parameters


class _Activation(NamedTuple):
    plain: Callable[[Tensor], Tensor]
    in_place: Callable[[Any], object]  # on an array
    backward: Callable[[Tensor, Tensor], Tensor]  # from the gradient and the output
    slope: Callable[[Any], Any]  # from the output, as an array


_aten = torch.ops.aten
_ACTIVATIONS: dict[type, _Activation] = {
    nn.Tanh: _Activation(
        torch.tanh, tanh_in_place, _aten.tanh_backward.default, lambda out: 1 - out * out
    ),
    nn.ReLU: _Activation(
        torch.relu,
        lambda x: np.maximum(x, 0, out=x),
        lambda grad, out: _aten.threshold_backward.default(grad, out, 0),
        lambda out: out > 0,
    ),
}
_KNOWN = (nn.Linear, *_ACTIVATIONS)
ONE_THREAD = 2**18  # multiply-adds; NumPy gives a larger product threads that torch cannot limit
_CPU: Any = getattr(torch.cpu, "get_capabilities", dict)()
_WIDE_AMD = (
    "AMD" in _CPU.get("cpu_name", "") and torch.backends.cpu.get_cpu_capability() == "AVX512"
)
_ONEDNN = _WIDE_AMD and torch.backends.mkldnn.is_available()
_Plan = list[_Activation | None]  # what follows each linear layer


def fused_mlp(layers: Iterable[nn.Module], x: Tensor) -> Tensor | None:
    """The output of `layers`, or None if they must run one by one."""
    if torch.compiler.is_compiling() or not is_ordinary(x):
        return None
    plan, parameters = read_layers(layers)
    if not plan:
        return None
    if torch.is_grad_enabled():
        small = x.ndim == 2 and len(x) * max(map(Tensor.numel, parameters[::2])) <= ONE_THREAD
        fits = small and parameters[0].dtype is x.dtype and parameters[0].shape[1] == x.shape[1]
        return (_SmallNode if fits else _Node).apply(plan, x, *parameters)
    return _forward(plan, x, parameters)[-1]


def read_layers(layers: Iterable[nn.Module]) -> tuple[_Plan, list[Any]]:
    plan: _Plan = []
    parameters: list[Any] = []
    for layer in layers:
        if not is_unmodified(layer, *_KNOWN):
            return [], []
        own = own_parameters(layer)
        if (
            type(layer) is nn.Linear
            and own.get("weight") is not None
            and own.get("bias") is not None
        ):
            parameters += own["weight"], own["bias"]
            plan.append(None)
        elif type(layer) in _ACTIVATIONS and plan and plan[-1] is None:
            plan[-1] = _ACTIVATIONS[type(layer)]
        else:
            return [], []
    return plan, parameters


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """On AMD processors with AVX-512, oneDNN multiplies large matrices twice as fast."""
    large = _ONEDNN and x.numel() * weight.shape[0] >= 2**21 and min(weight.shape) >= 32
    if large and onednn_linear and not torch.is_grad_enabled():
        return onednn_linear(x, weight, bias, "none", [], "")
    return linear(x, weight, bias)


def _forward(plan: _Plan, x: Tensor, parameters: Any) -> list[Tensor]:
    """The input and each layer's output."""
    values = [x]
    for index, activation in enumerate(plan):
        x = _linear(x, parameters[2 * index], parameters[2 * index + 1])
        if activation:
            activation.in_place(x.numpy())
        values.append(x)
    return values


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, x: Tensor, *parameters: Tensor) -> Tensor:
        *values, out = _forward(plan, x, parameters)
        ctx.plan = plan
        # Unless it is needed, the output is not kept, and so may be changed in place.
        ctx.save_for_backward(*parameters, *values, out if plan[-1] else None)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, count = ctx.saved_tensors, 2 * len(ctx.plan)
        return _backward(ctx, grad, saved[:count], saved[count:])


def _backward(ctx: Any, grad: Tensor, parameters: Any, values: Any) -> tuple[Tensor | None, ...]:
    """`values` has the input, and may have each layer's output."""
    plan = ctx.plan
    if torch.is_grad_enabled() or len(values) == 1:  # a second derivative needs their graph
        values = [values[0]]
        for index, activation in enumerate(plan):
            x = linear(values[-1], *parameters[2 * index : 2 * index + 2])
            values.append(activation.plain(x) if activation else x)
    shape = values[0].shape
    if len(shape) != 2:
        grad = grad.flatten(0, -2) if len(shape) > 1 else grad.unsqueeze(0)
        values = [x if x is None else x.reshape(-1, x.shape[-1]) for x in values]
    grads: list[Tensor] = []
    for index in reversed(range(len(plan))):
        if plan[index]:
            grad = plan[index].backward(grad, values[index + 1])
        x = values[index]
        # BLAS is several times as fast when the narrow side of the product comes first.
        narrow = 4 * x.shape[1] <= grad.shape[1]
        grads += grad.sum(0), x.t().mm(grad).t().contiguous() if narrow else grad.t().mm(x)
        if index or ctx.needs_input_grad[1]:
            grad = _linear(grad, parameters[2 * index].t())
    return None, grad.reshape(shape) if ctx.needs_input_grad[1] else None, *reversed(grads)


class _SmallNode(torch.autograd.Function):
    """The same in NumPy, whose operations start in a third of the time."""

    @staticmethod
    def forward(ctx: Any, plan: _Plan, x: Tensor, *parameters: Tensor) -> Tensor:
        arrays, values = [parameter.numpy() for parameter in parameters], [x.numpy()]
        with np.errstate(all="ignore"):
            for index, activation in enumerate(plan):
                values.append(values[-1].dot(arrays[2 * index].T))
                values[-1] += arrays[2 * index + 1]
                if activation:
                    activation.in_place(values[-1])
        out = torch.from_numpy(values[-1])
        ctx.plan, ctx.weights, ctx.values = plan, arrays[::2], values
        ctx.save_for_backward(*parameters, x, out if plan[-1] else None)
        return out

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors  # which raises if one has changed since
        if torch.is_grad_enabled() or not is_ordinary(output_grad):
            return _backward(ctx, output_grad, saved[:-2], saved[-2:-1])
        grad, values = output_grad.numpy(), ctx.values
        grads: list[Any] = []
        ones = np.ones(len(grad), np.float32)
        with np.errstate(all="ignore"):
            for index in reversed(range(len(ctx.plan))):
                if ctx.plan[index]:
                    grad = grad * ctx.plan[index].slope(values[index + 1])
                grads += ones.dot(grad), grad.T.dot(values[index])
                if index or ctx.needs_input_grad[1]:
                    grad = grad.dot(ctx.weights[index])
        by_input = torch.from_numpy(grad) if ctx.needs_input_grad[1] else None
        return None, by_input, *map(torch.from_numpy, reversed(grads))
