"""From logits to tokens."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from rl_core import UsageError
from rl_envs_llm._model.backbone import send


class Settings(NamedTuple):
    """How logits become a policy. `CausalLM` describes each."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0

    @property
    def truncates(self) -> bool:
        return bool(self.top_k) or self.top_p < 1

    def excluded(self, logits: Tensor) -> Tensor:
        """Which of `[rows, vocabulary]` tokens lie outside the top k, or then outside the top p."""
        every, size = log_probs(logits.detach(), self.temperature), logits.shape[1]
        best = every.topk(min(self.top_k or size, size)).values
        if self.top_p == 1:
            return every < best[:, -1:]
        total = best.exp().cumsum_(-1)
        return every < best.gather(1, _first_to_reach(total, self.top_p * total[:, -1:]))

    def log_probs(self, logits: Tensor) -> Tensor:
        """The log-probabilities with which tokens are sampled."""
        if self.truncates:
            logits = logits.masked_fill(self.excluded(logits), -math.inf)
        return log_probs(logits, self.temperature)


def log_probs(logits: Tensor, temperature: float) -> Tensor:
    logits = logits if logits.dtype.itemsize >= 4 else logits.float()
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)


def sample(log_prob: Tensor, noise: Tensor) -> Tensor:
    """A token for each row, `[rows, 1]`. A cumulative sum is far faster than `multinomial`.

    It does not wait for the device, so a row of NaN gives some token: see `refuse_nan`.

    Args:
        log_prob: `[rows, vocabulary]`.
        noise: `[rows, 1]`, uniform in [0, 1) and on the CPU.
    """
    total = log_prob.exp().cumsum_(-1)
    # Above 0 and at most the total, the first sum that reaches it never belongs to a zero.
    return _first_to_reach(total, (1 - send(noise, total.device)) * total[:, -1:])


def _first_to_reach(total: Tensor, level: Tensor) -> Tensor:
    return torch.searchsorted(total, level).clamp_(max=total.shape[1] - 1)


def refuse_nan(log_prob: Tensor) -> None:
    if log_prob.isnan().any():
        raise UsageError(
            "the model's logits are NaN; if it is in training, lower the learning rate"
        )
