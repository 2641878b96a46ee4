"""From an observation of any structure to one vector of floats."""

import fnmatch
from collections.abc import Sequence

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor, nn

from rl_core import distributed
from rl_core._errors import UsageError, did_you_mean
from rl_core._sources import refuse
from rl_core._specs import Bounded, Categorical, Composite, Spec, Unbounded
from rl_core.batch import real_steps
from rl_core.nn._extractor import Encoder, make_extractor, output_size
from rl_core.nn._images import ImageFeatures, is_image
from rl_core.nn._statistics import HEARD, update_statistics


class RunningMoments(nn.Module):
    """The mean and variance of all samples so far. Calling it standardises, clipped to ±10.

    An input that has never varied gives 0 whatever it is, since nothing has been learnt about it.
    """

    count: Tensor
    mean: Tensor
    var: Tensor
    frozen = False
    """Set it to keep the moments as they are, whatever `update` is given."""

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
        if self.frozen:
            return
        own = None
        if len(samples):
            # Faster than `var_mean`. Measured from the first sample, a constant has no variance.
            first = samples[0].to(self.mean)
            offsets = samples.to(first) - first
            mean = offsets.mean(0)
            own = len(samples), offsets.sub_(mean).square_().mean(0).cpu(), (first + mean).cpu()
        for count, var, mean in filter(None, distributed.all_gather(own)):
            self.count += count
            share = count / self.count
            delta = mean.to(self.mean) - self.mean
            self.mean += share * delta
            spread = (1 - share) * (self.var + share * delta * delta)
            self.var.copy_(spread + share * var.to(self.var))

    @property
    def scale(self) -> Tensor:
        """What a sample's distance from the mean is multiplied by."""
        return (self.var + 1e-8).rsqrt() * (self.var > 1e-14)

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.mean) * self.scale).clamp(-10, 10)


class ObservationEncoder(nn.Module):
    """Turns the entry `key` into `[*batch, out_features]`.

    Numbers are flattened, bytes that span 0 to 255 are scaled to 0 to 1, and choices are one-hot.
    An image of such bytes, 8 by 8 or larger and with its channels first or last, passes through
    convolutions that are this module's own. The parts of a composite are joined in order of key.

    Args:
        spec: The entry's spec, without batch axes.
        key: Where the entry is.
        normalize: Standardise the numbers by running moments, which a run feeds with each batch.
        encoder: A feature extractor of your own, in place of the flattening and the convolutions:
            an `nn.Module`, a class or function that makes one, or its name as "file.py:Class".
            A parameter `spec` of that class is given this one. The module is called with one
            batch axis, on a tensor, or a TensorDict if the observation has parts. Numbers keep
            their shape, and are floats scaled as above; choices are indices.
        agent_ids: Add each agent's one-hot index, for a team of this size. The agents are the last
            batch axis, or vary fastest in a flat batch.
        keys: The parts of a composite to read, by default all. "arm.speed" names a nested one,
            "!arm" leaves one out, and one with a wildcard, such as "!critic*", need match none.
    """

    is_normalizer = True

    def __init__(
        self,
        spec: Spec,
        key: str = "observation",
        *,
        normalize: bool = False,
        encoder: Encoder | None = None,
        agent_ids: int = 0,
        keys: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        spec = selected(spec, keys)
        self._extracts, self.agent_ids = encoder is not None, agent_ids
        leaves = list(Composite({key: spec}).leaves())
        self.in_keys: list[NestedKey] = [path if len(path) > 1 else key for path, _ in leaves]
        parts: list[ImageFeatures | _Features] = [
            ImageFeatures(x)
            if is_image(x) and encoder is None
            else _Features(x, normalize and not is_image(x))
            for _, x in leaves
        ]
        self.parts = nn.ModuleList(parts)
        self.out_features = sum(part.width for part in parts)
        vector = isinstance(spec, Bounded | Unbounded) and len(spec.shape) == 1
        self.is_vector = vector and spec.dtype is torch.float32 and encoder is None  # type: ignore[attr-defined]
        if encoder is not None:
            self.extractor = make_extractor(encoder, spec)
            example = Composite({key: spec}).zero(2).to("cpu")
            self.out_features = output_size(self.extractor, self._prepare(example)[0])
        if agent_ids:
            self.is_vector = False
            self.out_features += agent_ids

    def forward(self, td: TensorDictBase) -> Tensor:
        x, count = self._features(td), self.agent_ids
        if not count:
            return x
        if x.ndim > 2 and x.shape[-2] != count:
            raise ValueError(f"there are agent ids for {count} agents, and not for {x.shape[-2]}")
        rows = x.reshape(-1, count, x.shape[-1])
        ids = torch.eye(count, dtype=x.dtype, device=x.device).expand(rows.shape[0], -1, -1)
        return torch.cat([rows, ids], -1).reshape(*x.shape[:-1], self.out_features)

    def _features(self, td: TensorDictBase) -> Tensor:
        if self._extracts:
            rows, batch = self._prepare(td)
            return self.extractor(rows).reshape(*batch, self.out_features)
        features = [part(td[key]) for key, part in zip(self.in_keys, self.parts, strict=True)]
        return features[0] if len(features) == 1 else torch.cat(features, -1)

    def _prepare(self, td: TensorDictBase) -> tuple[Tensor | TensorDict, torch.Size]:
        """The extractor's input, which has one batch axis, and the axes that this stands for."""
        entries = {}
        for key, part in zip(self.in_keys, self.parts, strict=True):
            assert isinstance(part, _Features)
            x = td[key]
            batch = part.batch_shape(x)
            x = part(x) if part.starts is None else x
            entries[key[1:]] = rows = x.reshape(-1, *part.shape)
        if isinstance(self.in_keys[0], str):
            return rows, batch
        return TensorDict(entries, rows.shape[:1]), batch

    def update_statistics(self, batch: TensorDictBase) -> None:
        """Add the real steps of `batch` to the running moments."""
        HEARD.get(set()).add(self)
        if self._extracts:
            update_statistics(batch, self.extractor)
        for key, part in zip(self.in_keys, self.parts, strict=True):
            if isinstance(part.moments, RunningMoments) and not part.moments.frozen:
                assert isinstance(part, _Features)
                if key not in batch:
                    refuse(
                        f"an ObservationEncoder is to normalise {key!r}, which is not in the "
                        "batch; let the module's update_statistics(batch) give it that entry"
                    )
                    continue
                samples = part.flatten(batch[key])
                if (real := real_steps(batch)) is not None:
                    # An entry that a team shares counts while any of its agents is there.
                    samples = samples[real.reshape(*samples.shape[:-1], -1).any(-1)]
                part.moments.update(samples.reshape(-1, samples.shape[-1]))


def selected(spec: Spec, keys: Sequence[str] | None) -> Spec:
    """The parts of an observation that `ObservationEncoder` reads, given these `keys`."""
    if keys is None:
        return spec
    paths = [path for path, _ in spec.leaves()] if isinstance(spec, Composite) else []
    names = {path: {".".join(path[: end + 1]) for end in range(len(path))} for path in paths}
    known = set[str]().union(*names.values())
    wanted, unwanted = set[str](), set[str]()
    for key in keys:
        found = fnmatch.filter(known, name := key.removeprefix("!"))
        if not found and "*" not in name:
            hint = did_you_mean(name, known) if known else "It is not a dict."
            raise UsageError(f"the observation has no entry {name!r} for a network's keys. {hint}")
        (wanted if name == key else unwanted).update(found)
    wanted = known if all(key.startswith("!") for key in keys) else wanted
    kept = [path for path in paths if names[path] & wanted and not names[path] & unwanted]
    if not keys or (paths and not kept):
        raise UsageError(f"the keys {list(keys)} leave a network nothing to read")
    return _pruned(spec, kept)


def _pruned(spec: Spec, paths: list[tuple[str, ...]]) -> Spec:
    if not isinstance(spec, Composite):
        return spec
    inner = {key: [path[1:] for path in paths if path[0] == key] for key in spec}
    return Composite({k: _pruned(spec[k], x) for k, x in inner.items() if x}, shape=spec.shape)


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

    def batch_shape(self, x: Tensor) -> torch.Size:
        batch_dims = x.ndim - len(self.shape)
        if batch_dims < 0 or x.shape[batch_dims:] != self.shape:
            raise ValueError(
                f"an observation has shape {list(x.shape)}, which should end in {list(self.shape)}"
            )
        return x.shape[:batch_dims]

    def flatten(self, x: Tensor) -> Tensor:
        batch = self.batch_shape(x)
        if len(self.shape) != 1:
            x = x.reshape((*batch, self.shape.numel()))
        if self.starts is not None:
            return self.like.new_zeros(*x.shape[:-1], self.width).scatter(-1, x + self.starts, 1.0)
        x = x.to(self.like.dtype)
        return x / 255 if self.pixels else x

    def forward(self, x: Tensor) -> Tensor:
        x = self.flatten(x)
        return x if self.moments is None else self.moments(x)


STOCK_PARTS = (ObservationEncoder, nn.ModuleList, _Features, RunningMoments)
"""All that an encoder of vectors is made of, unless a user has changed it."""
