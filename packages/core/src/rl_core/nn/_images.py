"""From an image, kept as bytes, to features."""

import math

import torch
from torch import Tensor, nn

from rl_core._specs import Bounded, Spec
from rl_core.nn._layers import ConvNet

_SMALLEST, _SMALLEST_FOR_STRIDES = 8, 36


def is_image(spec: Spec) -> bool:
    """Whether these are bytes from 0 to 255, with two to four axes and at least 8 by 8 pixels."""
    if not isinstance(spec, Bounded) or spec.dtype != torch.uint8 or not 2 <= len(spec.shape) <= 4:
        return False
    axis = _height_axis(spec.shape)
    return int(spec.high.max()) == 255 and min(spec.shape[axis : axis + 2]) >= _SMALLEST


def _height_axis(shape: torch.Size) -> int:
    """Height and width are neighbours: equal ones, or else the largest. The rest are channels."""

    def merit(axis: int) -> tuple[bool, int, int]:
        height, width = shape[axis : axis + 2]
        return height == width >= _SMALLEST, height * width, axis

    return max(range(len(shape) - 1), key=merit)


class ImageFeatures(nn.Module):
    """The convolutions of Mnih et al. 2015 (doi:10.1038/nature14236); finer ones under 36 by 36."""

    moments = None

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.shape, self.axis = spec.shape, _height_axis(spec.shape)
        self.size = spec.shape[self.axis : self.axis + 2]
        self.channels = spec.shape.numel() // self.size.numel()
        if min(self.size) >= _SMALLEST_FOR_STRIDES:
            self.width, layers = 512, ([32, 64, 64], [8, 4, 3], [4, 2, 1], [0, 0, 0])
        else:
            self.width, layers = 128, ([16, 32, 32], [3, 3, 3], [1, 2, 2], [1, 1, 1])
        self.convolutions = ConvNet(self.channels, None, *layers, activation_class=nn.ReLU)
        with torch.no_grad():
            flat = self.convolutions(torch.zeros(self.channels, *self.size))
        self.linear = nn.Linear(len(flat), self.width)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.orthogonal_(layer.weight, math.sqrt(2))
                nn.init.zeros_(layer.bias)  # type: ignore[arg-type]

    def forward(self, x: Tensor) -> Tensor:
        batch = x.shape[: max(x.ndim - len(self.shape), 0)]
        if x.shape[len(batch) :] != self.shape:
            raise ValueError(
                f"an image has shape {list(x.shape)}, which should end in {list(self.shape)}"
            )
        # Channels go last in memory, where convolutions are fastest, while they are still bytes.
        x = x.reshape(-1, *self.shape).movedim((self.axis + 1, self.axis + 2), (1, 2))
        x = x.reshape(-1, *self.size, self.channels).contiguous().permute(0, 3, 1, 2)
        x = self.convolutions(x.to(self.linear.weight.dtype) / 255)
        return self.linear(x).relu().reshape(*batch, self.width)
