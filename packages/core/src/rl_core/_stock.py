"""Whether a shortcut may stand in for a part. Only this file of the core uses torch's internals.

Where a later torch lacks one of them, the answer is no, and the plain path runs.
"""

from collections.abc import Collection

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.modules import module as _module

_METHODS = (
    "forward",
    "get_dist",
    "build_dist_from_params",
    "dist",
    "params",
    "record",
    "objective",
)


def is_unmodified(module: object, *types: type, methods: Collection[str] = ()) -> bool:
    """Whether `module` is exactly one of `types`, with no hook and no method replaced.

    Ask this before a shortcut does a module's work without calling it.

    Args:
        module: A module, or any other part.
        types: The classes that the shortcut knows.
        methods: The only methods that the shortcut stands in for. A subclass that leaves them as
            they are then passes too, and hooks count only if "forward" is among them.
    """
    kind = type(module)
    if methods:
        known = any(
            isinstance(module, x) and all(getattr(kind, y) is getattr(x, y) for y in methods)
            for x in types
        )
    else:
        known, methods = kind in types or _is_proxy_of(module, types), _METHODS
    if not known or any(name in getattr(module, "__dict__", ()) for name in methods):
        return False
    return not (isinstance(module, nn.Module) and "forward" in methods and _may_have_hooks(module))


def runs_eagerly() -> bool:
    """Whether no compiler, tracer or transform is watching, so that NumPy may stand in."""
    if torch.compiler.is_compiling():
        return False
    try:
        transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
        traced = torch._C._get_tracing_state() or torch._C._len_torch_dispatch_stack()
        return not (transformed or traced)
    except AttributeError:
        return False


def _may_have_hooks(module: nn.Module) -> bool:
    try:
        return bool(
            (module._forward_hooks or module._forward_pre_hooks)
            or (module._backward_hooks or module._backward_pre_hooks)
            or (_module._global_forward_hooks or _module._global_forward_pre_hooks)
            or (_module._global_backward_hooks or _module._global_backward_pre_hooks)
        )
    except AttributeError:
        return True


def _is_proxy_of(module: object, types: tuple[type, ...]) -> bool:
    """`torch.export` traces each module as a subclass that has its class's name."""
    kind = type(module)
    return torch.compiler.is_exporting() and any(
        x in kind.__bases__ and (x.__module__, x.__name__) == (kind.__module__, kind.__name__)
        for x in types
    )
