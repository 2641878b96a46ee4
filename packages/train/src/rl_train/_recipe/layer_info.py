"""One layer's own tensors and attributes as plain data, without the values that are saved."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from rl_train._torch import own_tensors

TensorInfo = dict[str, Any] | None
"""A tensor's "shape" and "dtype", with "trains" for a parameter and "values" for a buffer that is
not saved."""

_OF_EVERY_LAYER = vars(nn.Module()).keys() - {"training"}


def tensor_infos(layer: nn.Module, *, unsaved: bool = False) -> dict[str, TensorInfo]:
    """Lazy tensors are left out, and so are buffers that are not saved, unless asked for."""
    infos: dict[str, TensorInfo] = {}
    for name, (tensor, saved) in own_tensors(layer).items():
        if tensor is None:
            infos[name] = None
        elif not is_lazy(tensor) and (saved or unsaved):
            info: dict[str, Any] = {"shape": list(tensor.shape), "dtype": str(tensor.dtype)}
            info |= {"trains": tensor.requires_grad} if isinstance(tensor, nn.Parameter) else {}
            infos[name] = info | ({} if saved else {"values": tensor.tolist()})
    return infos


def has_tensor(layer: nn.Module, name: str, info: TensorInfo) -> bool:
    tensor = getattr(layer, name, None)
    if info is None or not isinstance(tensor, Tensor) or is_lazy(tensor):
        return info is None and tensor is None
    return list(tensor.shape) == info["shape"]


def add_tensor(layer: nn.Module, name: str, info: TensorInfo, device: torch.device) -> None:
    """Put a new tensor of that info into the layer, for a checkpoint to fill."""
    vars(layer).pop(name, None)
    if info is None:
        setattr(layer, name, None)
        return
    dtype = getattr(torch, info["dtype"].removeprefix("torch."))
    tensor = torch.zeros(info["shape"], dtype=dtype, device=device)
    if "trains" in info:
        layer.register_parameter(name, nn.Parameter(tensor, info["trains"]))
    elif "values" in info:
        layer.register_buffer(name, tensor.new_tensor(info["values"]), persistent=False)
    else:
        layer.register_buffer(name, tensor)


def literals(layer: nn.Module) -> dict[str, str | None]:
    """Spell a layer's plain attributes as Python literals, with None for any that has none."""
    values = ((name, x) for name, x in vars(layer).items() if name not in _OF_EVERY_LAYER)
    plain = ((name, tuple(x) if isinstance(x, torch.Size) else x) for name, x in values)
    return {name: repr(x) if _is_literal(x) else None for name, x in plain}


def _is_literal(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_literal, value.items() if type(value) is dict else value))
    if type(value) is float:
        return math.isfinite(value)
    return value is None or type(value) in (bool, int, str)
