"""The distribution over the tokens of a batch of completions."""

import math
from collections.abc import Callable, Sequence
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
MAX_KEPT, CHUNK = 2**26, 2**24  # the most logits to keep; and if there are more, to make at once


class TokenDistribution(ActionDistribution):
    """A choice of token at each of `[rows, time]` steps. A step that is not scored gives 0.

    Steps that follow the same prefix share their logits. If all of those would be too many to
    keep, they are computed in chunks, and again in the backward pass.

    Under `top_k` or `top_p`, a sampled step is scored among the tokens that sampling would keep.
    A token that was taken stays among them, so that its ratio is finite after an update.

    Args:
        backbone: The model.
        hidden: The `[prefixes, size]` inputs of its head.
        prefixes: For each step, the one that it follows; or -1, if it is not scored.
        action: The `[rows, time]` tokens that were taken.
        written: Which of those were not sampled, and so are scored among all tokens.
        settings: How the model samples.
        budget: The most prefixes to hold logits for.
    """

    def __init__(
        self,
        backbone: Backbone,
        hidden: Tensor,
        prefixes: Ints,
        action: Tensor,
        written: Ints,
        settings: sampling.Settings,
        budget: int | None = None,
    ) -> None:
        self._backbone, self._settings = backbone, settings
        self.aux_losses: dict[str, Tensor] = {}
        """Further terms that the model asks a loss to add, by the names of their entries."""
        steps = np.flatnonzero(prefixes >= 0)
        steps = steps[np.argsort(prefixes.flat[steps], kind="stable")]
        used, self._host_prefixes = np.unique(prefixes.flat[steps], return_inverse=True)
        self._steps, self._prefixes, rows, self._sampled = backbone.upload(
            steps, self._host_prefixes, used, ~written.flat[steps]
        )
        self._host_steps = steps
        self._hidden, self._action = hidden[rows], action
        self._chunk = min(max(CHUNK // backbone.vocab_size, 1), budget or CHUNK)
        self._kept: Tensor | None = None
        if len(used) <= min(MAX_KEPT // backbone.vocab_size, budget or MAX_KEPT):
            self._kept = backbone.logits(self._hidden) if len(used) else self._hidden
        self._version = backbone.weights_version()
        self._taken, self._entropy = self._score(action)

    def log_prob(self, value: Tensor) -> Tensor:
        if value is self._action or torch.equal(self._tokens(value), self._tokens(self._action)):
            return self._padded(self._taken)
        return self._padded(self._score(value)[0])

    def entropy(self) -> Tensor:
        return self._padded(self._entropy[self._prefixes])

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        if sample_shape:
            return torch.stack([self.sample(sample_shape[1:]) for _ in range(sample_shape[0])])
        log_probs = self._settings.log_probs(self._logits_at(self._prefixes).detach())
        sampling.refuse_nan(log_probs[:, 0])
        return self._padded(sampling.sample(log_probs, torch.rand(len(log_probs), 1)).squeeze(1))

    @property
    def mode(self) -> Tensor:
        return self._padded(self._logits_at(self._prefixes).argmax(1))

    def kl(self, other: Self) -> Tensor:
        """KL(self || other) at each step, over the whole vocabulary."""
        return self.divergence(other, kl_divergence)

    def divergence(self, other: Self, measure: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """A measure at each step of two distributions over one batch, a chunk of logits at a time.

        Args:
            other: Its vocabulary may be padded further, and those logits are left out.
            measure: From this one's and the other's `[n, vocabulary]` log-probabilities, to `[n]`.
        """
        prefix_in_other = np.zeros(self._action.numel(), np.int64)
        prefix_in_other[other._host_steps] = other._host_prefixes
        both = np.stack([self._host_prefixes, prefix_in_other[self._host_steps]])
        pairs, pair_of_step = self._backbone.upload(*np.unique(both, axis=1, return_inverse=True))
        if not pairs.numel():
            return self._padded(self._taken)

        def of_block(ours: Tensor, theirs: Tensor) -> Tensor:
            return measure(
                sampling.log_probs(ours, self._settings.temperature),
                sampling.log_probs(theirs, other._settings.temperature),
            )

        def of_chunk(rows: Tensor) -> Tensor:
            ours = self._logits_at(rows[0])
            theirs = other._logits_at(rows[1])[:, : ours.shape[1]]
            blocks = zip(_blocks(ours), _blocks(theirs), strict=True)
            return torch.cat([_recomputed(of_block, *block) for block in blocks])

        values = torch.cat([_recomputed(of_chunk, rows) for rows in pairs.split(self._chunk, 1)])
        return self._padded(values[pair_of_step.flatten()])

    def _logits_at(self, prefixes: Tensor) -> Tensor:
        return self._logits(self._hidden[prefixes]) if self._kept is None else self._kept[prefixes]

    def _logits(self, hidden: Tensor) -> Tensor:
        if self._version != self._backbone.weights_version():
            raise UsageError(
                "this distribution had too many logits to keep, and the weights have changed "
                "since; it can only give the entropy, and the batch's own log-probabilities"
            )
        return self._backbone.logits(hidden)

    def _score(self, value: Tensor) -> tuple[Tensor, Tensor]:
        """Each step's log-probability of `value`, and each prefix's entropy."""
        if self._kept is not None:
            return self._scores(self._kept, self._prefixes, self._tokens(value), self._sampled)

        def score(hidden: Tensor, *steps: Tensor) -> tuple[Tensor, Tensor]:
            return self._scores(self._logits(hidden), *steps)

        sizes = np.bincount(self._host_prefixes // self._chunk).tolist()
        columns = (
            self._hidden.split(self._chunk),
            (self._prefixes % self._chunk).split(sizes),
            self._tokens(value).split(sizes),
            self._sampled.split(sizes),
        )
        chunks = [_recomputed(score, *chunk) for chunk in zip(*columns, strict=True)]
        log_prob, entropy = map(torch.cat, zip(*chunks, strict=True))
        return log_prob, entropy

    def _scores(
        self, logits: Tensor, rows: Tensor, tokens: Tensor, sampled: Tensor
    ) -> tuple[Tensor, Tensor]:
        if self._settings.truncates:
            excluded = torch.cat([self._settings.excluded(block) for block in _blocks(logits)])
            excluded[rows, tokens] = excluded[rows[sampled == 0]] = False
            logits = logits.masked_fill(excluded, -math.inf)
        return _Scores.apply(logits, rows, tokens, self._settings.temperature)

    def _tokens(self, value: Tensor) -> Tensor:
        return value.flatten()[self._steps].long()

    def _padded(self, values: Tensor) -> Tensor:
        padded = values.new_zeros(self._action.numel()).index_put((self._steps,), values)
        return padded.view_as(self._action)


class _Scores(torch.autograd.Function):
    """The log-probabilities of `logits[rows, tokens]`, and each row's entropy.

    It keeps only the logits, where `log_softmax` would add two more tensors of their size.
    """

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, rows: Tensor, tokens: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor]:
        parts = []
        for block in _blocks(logits):
            log_probs = sampling.log_probs(block, temperature)
            peak = block.amax(1).to(log_probs.dtype) / temperature
            parts.append((peak - log_probs.amax(1), -log_probs.exp().mul_(log_probs).nansum(1)))
        log_total, entropy = map(torch.cat, zip(*parts, strict=True))
        ctx.temperature = temperature
        ctx.save_for_backward(logits, rows, tokens, entropy)
        return logits[rows, tokens].to(entropy.dtype) / temperature - log_total[rows], entropy

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, of_taken: Tensor, of_entropy: Tensor) -> tuple[Tensor | None, ...]:
        logits, rows, tokens, entropy = ctx.saved_tensors
        of_taken, of_entropy = of_taken / ctx.temperature, of_entropy / ctx.temperature
        of_row = (of_entropy * entropy).index_put_((rows,), of_taken, accumulate=True)
        has_bonus = not logits.is_cpu or bool(of_entropy.any())  # else it is only measured
        grad = torch.empty_like(logits, dtype=entropy.dtype)
        size = len(_blocks(logits)[0]) or 1
        columns = (x.split(size) for x in (logits, grad, of_row[:, None], of_entropy[:, None]))
        for block, out, factor, bonus in zip(*columns, strict=True):
            log_probs = sampling.log_probs(block, ctx.temperature)
            if has_bonus:
                factor = factor + bonus * log_probs.clamp(min=-1e4)  # a banned token has -inf
            torch.mul(log_probs.exp_(), -factor, out=out)
        grad.index_put_((rows, tokens), of_taken, accumulate=True)
        return grad.to(logits.dtype), None, None, None


def kl_divergence(log_p: Tensor, log_q: Tensor) -> Tensor:
    """KL(p || q) over the last axis."""
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def _recomputed(function: Callable[..., Any], *inputs: Tensor) -> Any:
    return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)


def _blocks(logits: Tensor) -> tuple[Tensor, ...]:
    return logits.split(max(_BLOCK // logits.shape[1], 1) if logits.is_cpu else 1024)
