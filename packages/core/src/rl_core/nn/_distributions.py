"""Action distributions. They check nothing at run time, so they are cheap and compile whole."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.nn.functional import softplus

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
LEAST_UNIFORM = 1e-30  # at 0, the only choice that a mask allows could lose


class ActionDistribution(torch.distributions.Distribution, ABC):
    """A `torch.distributions` distribution with one log-probability for a whole action."""

    arg_constraints: Any = {}  # noqa: RUF012
    _validate_args = False

    def __init__(self, shape: Sequence[int], event_dim: int) -> None:
        self.event_dim = event_dim
        split = len(shape) - event_dim
        self._batch_shape, self._event_shape = torch.Size(shape[:split]), torch.Size(shape[split:])

    @abstractmethod
    def sample(self, sample_shape: Sequence[int] = ()) -> Any: ...

    @property
    @abstractmethod
    def mode(self) -> Any:
        """The action to take when evaluating."""

    @property
    def deterministic_sample(self) -> Any:
        """The mode, by the name that `tensordict.nn` looks for."""
        return self.mode

    @abstractmethod
    def log_prob(self, value: Any) -> Tensor: ...

    @abstractmethod
    def entropy(self) -> Tensor: ...

    @abstractmethod
    def kl(self, other: Self) -> Tensor:
        """KL(self || other)."""


def _sum_last(x: Tensor, count: int) -> Tensor:
    return x.sum(tuple(range(-count, 0))) if count else x


def _never(logits: Tensor) -> float:
    """The logit of a choice that is ruled out: finite, since -inf times 0 is NaN."""
    return max(-1e9, torch.finfo(logits.dtype).min / 2)


class MaskedCategorical(ActionDistribution):
    """A choice along the last axis of `logits`.

    Args:
        logits: Unnormalised log-probabilities.
        mask: False for the choices that are not allowed. Where none is, all are.
        event_dim: How many axes before the last hold independent choices of one action.
    """

    def __init__(self, logits: Tensor, *, mask: Tensor | None = None, event_dim: int = 0) -> None:
        if mask is not None:
            mask = mask | ~mask.any(-1, keepdim=True)
            logits = logits.where(mask, _never(logits))
        self.scores = logits
        """The logits as given, but for the mask."""
        self._logits: Tensor | None = None
        super().__init__(logits.shape[:-1], event_dim)

    @property
    def logits(self) -> Tensor:
        """The log-probabilities."""
        if self._logits is None:
            self._logits = self.scores.clamp(min=_never(self.scores)).log_softmax(-1)
        return self._logits

    @property
    def probs(self) -> Tensor:
        return self.logits.exp()

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        # The Gumbel-max trick, from uniform numbers, which torch draws the fastest.
        scores = self.scores
        if sample_shape or scores.dtype.itemsize < 4:  # half precision would tie too often
            scores = scores.float().expand(*sample_shape, *scores.shape)
        uniform = torch.empty_like(scores).uniform_(LEAST_UNIFORM, 1)
        return (scores - uniform.log_().neg_().log_()).argmax(-1)

    @property
    def mode(self) -> Tensor:
        return self.scores.argmax(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        logits = self.logits
        if value.shape != logits.shape[:-1]:
            logits = logits.expand(*value.shape, -1)
        index = (value if value.dtype is torch.int64 else value.long()).unsqueeze(-1)
        return _sum_last(logits.gather(-1, index).squeeze(-1), self.event_dim)

    def entropy(self) -> Tensor:
        return -_sum_last(self.probs * self.logits, self.event_dim + 1)

    def kl(self, other: Self) -> Tensor:
        return _sum_last(self.probs * (self.logits - other.logits), self.event_dim + 1)


class IndependentNormal(ActionDistribution):
    """Independent normals over the last `event_dim` axes."""

    has_rsample = True

    def __init__(self, loc: Tensor, scale: Tensor, *, event_dim: int = 1) -> None:
        self.loc = loc
        self.scale = scale if scale.shape == loc.shape else scale.expand_as(loc)
        super().__init__(loc.shape, event_dim)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        noise = self.loc.new_empty((*sample_shape, *self.loc.shape)).normal_()
        return torch.addcmul(self.loc, self.scale, noise)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.rsample(sample_shape).detach()

    @property
    def mode(self) -> Tensor:
        return self.loc

    def log_prob(self, value: Tensor) -> Tensor:
        z = (value - self.loc) / self.scale
        energy = torch.addcmul(self.scale.log(), z, z, value=0.5)
        return _sum_last(-_HALF_LOG_2PI - energy, self.event_dim)

    def entropy(self) -> Tensor:
        return _sum_last(self.scale.log() + (0.5 + _HALF_LOG_2PI), self.event_dim)

    def kl(self, other: Self) -> Tensor:
        ratio, z = self.scale / other.scale, (self.loc - other.loc) / other.scale
        return _sum_last(0.5 * (ratio * ratio + z * z - 1) - ratio.log(), self.event_dim)


class TanhNormal(ActionDistribution):
    """A normal squashed by tanh into the range from `low` to `high`.

    Far from zero tanh rounds to 1, so an action no longer tells which value it came from, and
    inverting it gives a wildly wrong density. The distribution therefore keeps `pre_tanh`, the
    value behind its latest action; pass a stored one to score a stored action exactly.
    `log_prob` inverts the tanh only for an action that `pre_tanh` does not explain.
    """

    has_rsample = True

    def __init__(
        self,
        loc: Tensor,
        scale: Tensor,
        *,
        low: Tensor | float = -1.0,
        high: Tensor | float = 1.0,
        event_dim: int = 1,
        pre_tanh: Tensor | None = None,
    ) -> None:
        self.normal = IndependentNormal(loc, scale, event_dim=event_dim)
        super().__init__(loc.shape, event_dim)
        self.pre_tanh = pre_tanh
        self._latest: Tensor | None = None
        self.low, self.high = low, high
        self._range: tuple[Tensor, Tensor] | None = None

    def _centre_and_radius(self) -> tuple[Tensor, Tensor]:
        if self._range is None:
            loc = self.normal.loc
            radius = torch.as_tensor((self.high - self.low) / 2, dtype=loc.dtype, device=loc.device)
            self._range = self.low + radius, radius
        return self._range

    def _squash(self, pre_tanh: Tensor) -> Tensor:
        self.pre_tanh = pre_tanh
        self._latest = torch.addcmul(*self._centre_and_radius(), pre_tanh.tanh())
        return self._latest

    def _log_slope(self, pre_tanh: Tensor) -> Tensor:
        """log |d action / d pre_tanh|, in a form that holds for any size of `pre_tanh`."""
        _, radius = self._centre_and_radius()
        slope = torch.add((4 * radius).log(), pre_tanh - softplus(pre_tanh * 2), alpha=2)
        return _sum_last(slope, self.normal.event_dim)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._squash(self.normal.rsample(sample_shape))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._squash(self.normal.sample(sample_shape))

    @property
    def mode(self) -> Tensor:
        """The squashed mean."""
        return self._squash(self.normal.mode)

    def log_prob(self, value: Tensor) -> Tensor:
        pre_tanh = self.pre_tanh
        if pre_tanh is None or value is not self._latest:
            centre, radius = self._centre_and_radius()
            unit = (value - centre) / radius
            edge = 1 - torch.finfo(unit.dtype).eps
            inverse = unit.clamp(-edge, edge).atanh()
            if pre_tanh is not None and pre_tanh.shape == unit.shape:
                inverse = pre_tanh.where((pre_tanh.tanh() - unit).abs() < 1e-4, inverse)
            pre_tanh = inverse
        return self.normal.log_prob(pre_tanh) - self._log_slope(pre_tanh)

    def entropy(self) -> Tensor:
        """An unbiased estimate from one reparameterised sample; there is no closed form."""
        return self.normal.entropy() + self._log_slope(self.normal.rsample())

    def kl(self, other: Self) -> Tensor:
        return self.normal.kl(other.normal)  # the same squashing on both sides cancels


class Joint(ActionDistribution):
    """Independent parts of one action, which is a TensorDict of their values."""

    def __init__(self, parts: Mapping[str, ActionDistribution], batch_size: Sequence[int]) -> None:
        self.parts = parts
        super().__init__(batch_size, 0)

    def sample(self, sample_shape: Sequence[int] = ()) -> TensorDict:
        values = {name: part.sample(sample_shape) for name, part in self.parts.items()}
        return TensorDict(values, [*sample_shape, *self.batch_shape])

    @property
    def mode(self) -> TensorDict:
        return TensorDict({name: part.mode for name, part in self.parts.items()}, self.batch_shape)

    def log_prob(self, value: Any) -> Tensor:
        return _total([part.log_prob(value[name]) for name, part in self.parts.items()])

    def entropy(self) -> Tensor:
        return _total([part.entropy() for part in self.parts.values()])

    def kl(self, other: Self) -> Tensor:
        return _total([part.kl(other.parts[name]) for name, part in self.parts.items()])


def _total(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])
