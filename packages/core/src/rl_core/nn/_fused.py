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
from torch.nn.modules import module as _module


class _Activation(NamedTuple):
    plain: Callable[[Tensor], Tensor]
    in_place: Callable[[Any], object]  # on an array
    backward: Callable[[Tensor, Tensor], Tensor]  # from the gradient and the output


_aten = torch.ops.aten
_ACTIVATIONS: dict[type, _Activation] = {
    # NumPy's tanh is ten times as fast as torch's on AMD processors.
    nn.Tanh: _Activation(torch.tanh, lambda x: np.tanh(x, x), _aten.tanh_backward.default),
    nn.ReLU: _Activation(
        torch.relu,
        lambda x: np.maximum(x, 0, out=x),
        lambda grad, out: _aten.threshold_backward.default(grad, out, 0),
    ),
}
_CPU: Any = getattr(torch.cpu, "get_capabilities", dict)()
_ONEDNN = torch.backends.mkldnn.is_available() and "AMD" in _CPU.get("cpu_name", "")
_Plan = list[_Activation | None]  # what follows each linear layer


def fused_mlp(layers: Iterable[nn.Module], x: Tensor) -> Tensor | None:
    """The output of `layers`, or None if they must run one by one."""
    if torch.compiler.is_compiling() or not _ordinary(x):
        return None
    plan, parameters = read_layers(layers)
    if not plan:
        return None
    if torch.is_grad_enabled():
        return _Node.apply(plan, x, *parameters)
    return _forward(plan, x, parameters)[-1]


def read_layers(layers: Iterable[nn.Module]) -> tuple[_Plan, list[Any]]:
    plan: _Plan = []
    parameters: list[Any] = []
    for layer in layers:
        if hooked(layer):
            return [], []
        own = layer._parameters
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


def hooked(layer: nn.Module) -> bool:
    return bool(
        layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
    )


def _ordinary(x: Tensor) -> bool:
    return (
        type(x) is Tensor
        and x.is_cpu
        and x.dtype is torch.float32
        and not torch.is_autocast_enabled("cpu")
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._get_tracing_state()
        and not torch._C._len_torch_dispatch_stack()
        and not _module._global_forward_hooks
    )


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """On AMD processors oneDNN multiplies large matrices twice as fast as torch's default."""
    large = _ONEDNN and x.numel() * weight.shape[0] >= 2**21 and min(weight.shape) >= 32
    if large and not torch.is_grad_enabled():
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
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
        plan, saved = ctx.plan, ctx.saved_tensors
        parameters, values = saved[: 2 * len(plan)], list(saved[2 * len(plan) :])
        if torch.is_grad_enabled():  # a second derivative: the outputs need their own graph
            for index, activation in enumerate(plan):
                x = linear(values[index], *parameters[2 * index : 2 * index + 2])
                values[index + 1] = activation.plain(x) if activation else x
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
