"""The distribution over the tokens of a batch of completions."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rl_core import UsageError
from rl_core.nn import ActionDistribution
from rl_envs_llm._model import sampling
from rl_envs_llm._model.backbone import Backbone, Ints

_BLOCK = 2**18  # numbers at a time: a whole batch of vocabularies would not stay in the CPU's cache
MAX_KEPT, CHUNK = 2**26, 2**24  # logits


class TokenDistribution(ActionDistribution):
    """A choice of token at each of `[rows, time]` steps. A step that is not scored gives 0.

    Steps that follow the same prefix share their logits. If all of those would be too many to
    keep, they are computed in chunks, and again in the backward pass.

    Args:
        backbone: The model.
        hidden: The `[prefixes, size]` inputs of its head.
        prefixes: For each step, the one that it follows; or -1, if it is not scored.
        action: The `[rows, time]` tokens that were taken.
        temperature: Divides the logits.
        budget: The most prefixes to hold logits for.
    """

    def __init__(
        self,
        backbone: Backbone,
        hidden: Tensor,
        prefixes: Ints,
        action: Tensor,
        temperature: float,
        budget: int | None = None,
    ) -> None:
        self._backbone, self._temperature = backbone, temperature
        steps = np.flatnonzero(prefixes >= 0)
        steps = steps[np.argsort(prefixes.flat[steps], kind="stable")]
        used, self._host_prefixes = np.unique(prefixes.flat[steps], return_inverse=True)
        self._steps, self._prefixes, rows = backbone.upload(steps, self._host_prefixes, used)
        self._hidden, self._action = hidden[rows], action
        self._chunk = min(max(CHUNK // backbone.vocab_size, 1), budget or CHUNK)
        self._kept: Tensor | None = None
        if not len(used):
            self._kept = self._hidden.float()
        elif len(used) <= min(MAX_KEPT // backbone.vocab_size, budget or MAX_KEPT):
            self._kept = self._log_probs(self._hidden)
        else:
            self._version = backbone.weights_version()
            self._taken, self._entropy = self._in_chunks(action)

    def log_prob(self, value: Tensor) -> Tensor:
        if self._kept is not None:
            return self._padded(self._kept[self._prefixes, self._tokens(value)])
        if torch.equal(self._tokens(value), self._tokens(self._action)):
            return self._padded(self._taken)
        self._refuse_new_weights()
        return self._padded(self._in_chunks(value)[0])

    def entropy(self) -> Tensor:
        entropy = self._entropy if self._kept is None else _Entropy.apply(self._kept)
        return self._padded(entropy[self._prefixes])

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        if sample_shape:
            return torch.stack([self.sample(sample_shape[1:]) for _ in range(sample_shape[0])])
        log_probs = self._every().detach()
        sampling.refuse_nan(log_probs[:, 0])
        return self._padded(sampling.sample(log_probs, torch.rand(len(log_probs), 1)).squeeze(1))

    @property
    def mode(self) -> Tensor:
        return self._padded(self._every().argmax(1))

    def kl(self, other: Self) -> Tensor:
        ours, place = self._every(), self._steps.new_zeros(self._action.numel())
        place[other._steps] = torch.arange(len(other._steps), device=place.device)
        return self._padded((ours.exp() * (ours - other._every()[place[self._steps]])).sum(1))

    def _log_probs(self, hidden: Tensor) -> Tensor:
        return sampling.log_probs(self._backbone.logits(hidden), self._temperature)

    def _every(self) -> Tensor:
        """`[steps, vocabulary]`, however large."""
        if self._kept is not None:
            return self._kept[self._prefixes]
        self._refuse_new_weights()
        return self._log_probs(self._hidden)[self._prefixes]

    def _in_chunks(self, value: Tensor) -> tuple[Tensor, Tensor]:
        """Each step's log-probability of `value`, and each prefix's entropy."""

        def score(hidden: Tensor, prefixes: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
            log_probs = self._log_probs(hidden)
            return log_probs[prefixes, tokens], _Entropy.apply(log_probs)

        sizes = np.bincount(self._host_prefixes // self._chunk).tolist()
        columns = (
            self._hidden.split(self._chunk),
            (self._prefixes % self._chunk).split(sizes),
            self._tokens(value).split(sizes),
        )
        chunks = [
            checkpoint(score, *x, use_reentrant=False, preserve_rng_state=False)
            for x in zip(*columns, strict=True)
        ]
        log_prob, entropy = map(torch.cat, zip(*chunks, strict=True))
        return log_prob, entropy

    def _tokens(self, value: Tensor) -> Tensor:
        return value.flatten()[self._steps].long()

    def _padded(self, values: Tensor) -> Tensor:
        padded = values.new_zeros(self._action.numel()).index_put((self._steps,), values)
        return padded.view_as(self._action)

    def _refuse_new_weights(self) -> None:
        if self._version != self._backbone.weights_version():
            raise UsageError(
                "this distribution had too many logits to keep, and the weights have changed "
                "since; it can only give the entropy, and the batch's own log-probabilities"
            )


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
