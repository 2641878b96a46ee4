"""Whether a compiled loop may stand in for torch. Only this file here uses torch's internals."""

import torch
from torch.autograd import forward_ad


def runs_eagerly() -> bool:
    """Whether no compiler, tracer or functional transform is watching; false if we cannot tell."""
    if torch.compiler.is_compiling():
        return False
    try:
        transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
        return not (transformed or torch._C._get_tracing_state())
    except AttributeError:
        return False
