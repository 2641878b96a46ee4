"""What we use of torch's private functions."""

import torch
from torch import Tensor


def has_onednn_linear() -> bool:
    on_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    is_on = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return bool(on_x86 and is_on and hasattr(torch.ops.mkldnn, "_linear_pointwise"))


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`nn.functional.linear`, with no gradient."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
