"""Whether a shortcut may stand in for a module. Only this file of the core uses torch's internals.

Where a later torch lacks one of them, the answer is no, and the plain path runs.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as _module

_METHODS = frozenset(["forward", "get_dist", "build_dist_from_params", "dist", "params", "record"])
onednn_linear: Callable[..., Tensor] | None = getattr(torch.ops.mkldnn, "_linear_pointwise", None)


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
            and _METHODS.isdisjoint(vars(module))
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


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """`named_parameters(recurse=False)`, without its generators."""
    return vars(module).get("_parameters") or dict(module.named_parameters(recurse=False))


def is_ordinary(x: Tensor) -> bool:
    """Whether this is a float32 CPU tensor, outside any tracing, transform or autocast."""
    try:
        return (
            type(x) is Tensor
            and x.is_cpu
            and x.dtype is torch.float32
            and not torch.is_autocast_enabled("cpu")
            and not torch._C._are_functorch_transforms_active()
            and not torch._C._get_tracing_state()
            and not torch._C._len_torch_dispatch_stack()
            and forward_ad._current_level < 0
        )
    except AttributeError:
        return False
