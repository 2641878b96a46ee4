"""The distribution over the tokens of a batch of completions."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from rl_core.nn import ActionDistribution
from rl_envs_llm._model.sampling import refuse_nan, sample

_BLOCK = 2**18  # numbers at a time: a whole batch of vocabularies would not stay in the CPU's cache


class TokenDistribution(ActionDistribution):
    """A choice of token at each of `[rows, time]` steps. Padding holds no logits, and gives 0.

    Args:
        log_probs: `[steps, vocabulary]`, for the real steps row by row.
        real: Which steps those are.
    """

    def __init__(self, log_probs: Tensor, real: Tensor) -> None:
        self._log_probs, self._real = log_probs, real

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        if sample_shape:
            return torch.stack([self.sample(sample_shape[1:]) for _ in range(sample_shape[0])])
        refuse_nan(self._log_probs[:, 0])
        return padded(sample(self._log_probs.detach(), None).squeeze(1), self._real)

    @property
    def mode(self) -> Tensor:
        return padded(self._log_probs.argmax(1), self._real)

    def log_prob(self, value: Tensor) -> Tensor:
        chosen = value[self._real].long().unsqueeze(1)
        return padded(self._log_probs.gather(1, chosen).squeeze(1), self._real)

    def entropy(self) -> Tensor:
        return padded(_Entropy.apply(self._log_probs), self._real)

    def kl(self, other: Self) -> Tensor:
        ours = self._log_probs
        return padded((ours.exp() * (ours - other._log_probs)).sum(1), self._real)


def padded(values: Tensor, real: Tensor) -> Tensor:
    return values.new_zeros(real.shape).masked_scatter(real, values)


class _Entropy(torch.autograd.Function):
    """Keeps nothing but the log-probabilities, which their own backward pass keeps anyway."""

    @staticmethod
    def forward(ctx: Any, log_probs: Tensor) -> Tensor:
        ctx.save_for_backward(log_probs)
        rows = max(_BLOCK // log_probs.shape[1], 1) if log_probs.is_cpu else 1024
        return -torch.cat([x.exp().mul_(x).nansum(1) for x in log_probs.split(rows)])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor | None:
        (log_probs,) = ctx.saved_tensors
        if grad.is_cpu and not grad.any():  # the entropy is only being measured
            return None
        return (log_probs.exp() * (log_probs + 1)).nan_to_num_(0.0) * -grad.unsqueeze(1)
