"""Whether a shortcut may stand in for a module. Only this file of the core uses torch's internals.

Where a later torch lacks one of them, the answer is no, and the plain path runs.
"""

import torch
from torch import nn
from torch.nn.modules import module as _module

_METHODS = ("forward", "get_dist", "build_dist_from_params", "dist", "params", "record")


def is_unmodified(module: nn.Module, *types: type) -> bool:
    """Whether `module` is exactly one of `types`, with no hook and no method replaced.

    Ask this before a shortcut does a module's work without calling it.
    """
    try:
        return (
            (type(module) in types or _is_proxy_of(module, types))
            and not (module._forward_hooks or module._forward_pre_hooks)
            and not (module._backward_hooks or module._backward_pre_hooks)
            and not (_module._global_forward_hooks or _module._global_forward_pre_hooks)
            and not (_module._global_backward_hooks or _module._global_backward_pre_hooks)
            and not any(name in vars(module) for name in _METHODS)
        )
    except AttributeError:
        return False


def _is_proxy_of(module: nn.Module, types: tuple[type, ...]) -> bool:
    """`torch.export` traces each module as a subclass that has its class's name."""
    kind = type(module)
    return torch.compiler.is_exporting() and any(
        x in kind.__bases__ and (x.__module__, x.__name__) == (kind.__module__, kind.__name__)
        for x in types
    )
