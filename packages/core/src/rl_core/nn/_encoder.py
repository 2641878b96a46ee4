"""From an observation of any structure to one vector of floats."""

from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, distributed, nn

from rl_core._specs import Bounded, Categorical, Composite, Spec, Unbounded
from rl_core.nn._images import ImageFeatures, is_image


class RunningMoments(nn.Module):
    """The mean and variance of all samples so far. Calling it standardises, clipped to ±10."""

    count: Tensor
    mean: Tensor
    var: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("var", torch.ones(shape))

    @torch.no_grad()
    def update(self, samples: Tensor) -> None:
        """Add `samples`, stacked on the first axis, by Chan's formula for merging moments.

        Under torch.distributed every rank must call this, and each gets the samples of all.
        """
        parts: list[Any] = [None]
        if len(samples):
            parts = [(len(samples), *torch.var_mean(samples.to(self.mean), 0, correction=0))]
        if distributed.is_available() and distributed.is_initialized():
            own = parts[0] and (parts[0][0], parts[0][1].cpu(), parts[0][2].cpu())
            parts = [None] * distributed.get_world_size()
            distributed.all_gather_object(parts, own)
        for count, var, mean in filter(None, parts):
            self.count += count
            share = count / self.count
            delta = mean.to(self.mean) - self.mean
            self.mean += share * delta
            spread = (1 - share) * (self.var + share * delta * delta)
            self.var.copy_(spread + share * var.to(self.var))

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.mean) * (self.var + 1e-8).rsqrt()).clamp(-10, 10)


class ObservationEncoder(nn.Module):
    """Turns the entry `key` into `[*batch, out_features]`.

    Numbers are flattened, bytes that span 0 to 255 are scaled to 0 to 1, and choices are one-hot.
    An image of such bytes, 8 by 8 or larger and with its channels first or last, passes through
    convolutions that are this module's own. The parts of a composite are joined in order of key.

    Args:
        spec: The entry's spec, without batch axes.
        key: Where the entry is.
        normalize: Standardise the numbers by running moments, which `update_statistics` feeds.
    """

    def __init__(self, spec: Spec, key: str = "observation", *, normalize: bool = False) -> None:
        super().__init__()
        leaves = list(Composite({key: spec}).leaves())
        self.in_keys: list[NestedKey] = [path if len(path) > 1 else key for path, _ in leaves]
        parts = [ImageFeatures(x) if is_image(x) else _Features(x, normalize) for _, x in leaves]
        self.parts = nn.ModuleList(parts)
        self.out_features = sum(part.width for part in parts)
        vector = isinstance(spec, Bounded | Unbounded) and len(spec.shape) == 1
        self.is_vector = vector and spec.dtype is torch.float32  # type: ignore[attr-defined]

    def forward(self, td: TensorDictBase) -> Tensor:
        features = [part(td[key]) for key, part in zip(self.in_keys, self.parts, strict=True)]
        return features[0] if len(features) == 1 else torch.cat(features, -1)

    def update_statistics(self, batch: TensorDictBase) -> None:
        """Add the real steps of `batch` to the running moments."""
        for key, part in zip(self.in_keys, self.parts, strict=True):
            if isinstance(part.moments, RunningMoments):
                assert isinstance(part, _Features)
                samples = part.flatten(batch[key])
                mask = batch.get("mask", batch.get(("collector", "mask"), None))
                if mask is not None:  # an entry that a team shares counts while any agent does
                    samples = samples[mask.reshape(*samples.shape[:-1], -1).any(-1)]
                part.moments.update(samples.reshape(-1, samples.shape[-1]))


def _width(spec: Spec) -> int:
    if isinstance(spec, Categorical):
        return int(torch.as_tensor(spec.n).expand(spec.shape).sum())
    return spec.shape.numel()


class _Features(nn.Module):
    starts: Tensor | None
    like: Tensor

    def __init__(self, spec: Spec, normalize: bool) -> None:
        super().__init__()
        self.shape = spec.shape
        self.width = _width(spec)
        self.pixels = (
            isinstance(spec, Bounded) and spec.dtype == torch.uint8 and int(spec.high.max()) == 255
        )
        starts = None
        if isinstance(spec, Categorical):
            counts = torch.as_tensor(spec.n, device="cpu").expand(spec.shape).flatten()
            starts = counts.cumsum(0) - counts
        self.register_buffer("starts", starts, persistent=False)
        self.register_buffer("like", torch.empty(0), persistent=False)  # follows `.to(dtype)`
        self.moments = RunningMoments(self.width) if normalize and starts is None else None

    def flatten(self, x: Tensor) -> Tensor:
        batch_dims = x.ndim - len(self.shape)
        if batch_dims < 0 or x.shape[batch_dims:] != self.shape:
            raise ValueError(
                f"an observation has shape {list(x.shape)}, which should end in {list(self.shape)}"
            )
        if len(self.shape) != 1:
            x = x.reshape((*x.shape[:batch_dims], self.shape.numel()))
        if self.starts is not None:
            return self.like.new_zeros(*x.shape[:-1], self.width).scatter(-1, x + self.starts, 1.0)
        x = x.to(self.like.dtype)
        return x / 255 if self.pixels else x

    def forward(self, x: Tensor) -> Tensor:
        x = self.flatten(x)
        return x if self.moments is None else self.moments(x)
