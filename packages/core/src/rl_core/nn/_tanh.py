"""The default activation. On AMD's processors, NumPy's tanh is five times as fast as torch's."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl_core._stock import runs_eagerly

_FEWEST_NUMBERS = 8192  # that repay the longer way
_MOST_THREADS = 4  # of torch's, against NumPy's one


class Tanh(nn.Tanh):
    def forward(self, input: Tensor) -> Tensor:
        plain = runs_eagerly() and type(input) is Tensor and input.is_cpu
        large = plain and input.dtype is torch.float32 and input.numel() >= _FEWEST_NUMBERS
        if large and torch.get_num_threads() <= _MOST_THREADS:
            return _InNumpy.apply(input)
        return input.tanh()


class _InNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor) -> Tensor:
        output = torch.empty_like(input)
        np.tanh(input.detach().numpy(), output.numpy())
        ctx.save_for_backward(output)
        return output

    @staticmethod
    def backward(ctx: Any, *gradient: Tensor) -> Tensor:
        return torch.ops.aten.tanh_backward.default(*gradient, *ctx.saved_tensors)
