"""Making specs for a simulator's data, and checking actions against them."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rl_core import Bounded, Composite, Spec, Unbounded, UsageError

NUMBER, FLAG = Unbounded(1, dtype=torch.float32), Unbounded(1, dtype=torch.bool)


def clipped_action(spec: Spec, action: Tensor) -> Tensor:
    """A copy of the action within its bounds, for a simulator that may keep it or write into it."""
    if action.shape != spec.shape:
        raise UsageError(f"'action' has shape {list(action.shape)}, expected {list(spec.shape)}")
    return action.clamp(spec.low, spec.high) if isinstance(spec, Bounded) else action.clone()


def on_device(spec: Any, device: torch.device) -> Any:
    if isinstance(spec, Composite):
        return Composite({key: on_device(x, device) for key, x in spec.items()}, shape=spec.shape)
    spec = copy.copy(spec)
    vars(spec).update({k: x.to(device) for k, x in vars(spec).items() if isinstance(x, Tensor)})
    spec.device = device
    return spec


def spec_of_rows(value: Any, rows: int, name: str) -> Spec:
    """One row's spec, going by a batch of data. Bytes stay bytes, and all else becomes float32."""
    if isinstance(value, Mapping):
        return Composite({k: spec_of_rows(x, rows, f"{name}.{k}") for k, x in value.items()})
    if (shape := getattr(value, "shape", None)) is None or shape[:1] != (rows,):
        found = f"a {type(value).__name__}" if shape is None else f"of shape {list(shape)}"
        raise UsageError(f"{name} is {found}; expected a tensor or an array with {rows} rows")
    if str(value.dtype).endswith("uint8"):
        return Bounded(0, 255, shape[1:], dtype=torch.uint8)
    return Unbounded(shape[1:], dtype=torch.float32)
