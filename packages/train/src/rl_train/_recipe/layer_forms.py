"""One layer's own tensors and attributes as plain data, without the values that are saved."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from rl_train._torch import own_tensors

Form = dict[str, Any] | None
"""A tensor's "shape" and "dtype", with "trains" for a parameter and "values" for a buffer that is
not saved."""

_OF_EVERY_LAYER = vars(nn.Module()).keys() - {"training"}


def tensor_forms(layer: nn.Module, *, unsaved: bool = False) -> dict[str, Form]:
    """Lazy tensors are left out, and so are buffers that are not saved, unless asked for."""
    forms: dict[str, Form] = {}
    for name, (tensor, saved) in own_tensors(layer).items():
        if tensor is None:
            forms[name] = None
        elif not is_lazy(tensor) and (saved or unsaved):
            form: dict[str, Any] = {"shape": list(tensor.shape), "dtype": str(tensor.dtype)}
            form |= {"trains": tensor.requires_grad} if isinstance(tensor, nn.Parameter) else {}
            forms[name] = form | ({} if saved else {"values": tensor.tolist()})
    return forms


def has_form(layer: nn.Module, name: str, form: Form) -> bool:
    tensor = getattr(layer, name, None)
    if form is None or not isinstance(tensor, Tensor) or is_lazy(tensor):
        return form is None and tensor is None
    return list(tensor.shape) == form["shape"]


def give_form(layer: nn.Module, name: str, form: Form, device: torch.device) -> None:
    """Put a new tensor of that form into the layer, for a checkpoint to fill."""
    vars(layer).pop(name, None)
    if form is None:
        setattr(layer, name, None)
        return
    dtype = getattr(torch, form["dtype"].removeprefix("torch."))
    tensor = torch.zeros(form["shape"], dtype=dtype, device=device)
    if "trains" in form:
        layer.register_parameter(name, nn.Parameter(tensor, form["trains"]))
    elif "values" in form:
        layer.register_buffer(name, tensor.new_tensor(form["values"]), persistent=False)
    else:
        layer.register_buffer(name, tensor)


def literals(layer: nn.Module) -> dict[str, str | None]:
    """Its other attributes as Python's literals, or None for one that has no literal."""
    values = ((name, x) for name, x in vars(layer).items() if name not in _OF_EVERY_LAYER)
    plain = ((name, tuple(x) if isinstance(x, torch.Size) else x) for name, x in values)
    return {name: repr(x) if _is_literal(x) else None for name, x in plain}


def _is_literal(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_literal, value.items() if type(value) is dict else value))
    if type(value) is float:
        return math.isfinite(value)
    return value is None or type(value) in (bool, int, str)
