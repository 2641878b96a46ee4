"""From logits to tokens."""

import torch
from torch import Tensor

from rl_core import UsageError
from rl_envs_llm._model.backbone import send


def log_probs(logits: Tensor, temperature: float) -> Tensor:
    logits = logits if logits.dtype.itemsize >= 4 else logits.float()
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)


def sample(log_prob: Tensor, noise: Tensor, top_k: int | None = None, top_p: float = 1.0) -> Tensor:
    """A token for each row, `[rows, 1]`. A cumulative sum is far faster than `multinomial`.

    It does not wait for the device, so a row of NaN gives some token: see `refuse_nan`.

    Args:
        log_prob: `[rows, vocabulary]`.
        noise: `[rows, 1]`, uniform in [0, 1) and on the CPU.
        top_k: Draw only from so many of the likeliest tokens.
        top_p: Of those, only from the fewest that hold this share of their probability.
    """
    tokens = None
    if top_k or top_p < 1:
        log_prob, tokens = log_prob.topk(min(top_k or log_prob.shape[1], log_prob.shape[1]))
    total = log_prob.exp().cumsum_(-1)
    mass = total[:, -1:]
    if top_p < 1:
        mass = total.gather(1, _first_to_reach(total, top_p * mass))
    # Above 0 and at most the total, the first sum that reaches it never belongs to a zero.
    drawn = _first_to_reach(total, (1 - send(noise, total.device)) * mass)
    return drawn if tokens is None else tokens.gather(1, drawn)


def _first_to_reach(total: Tensor, level: Tensor) -> Tensor:
    return torch.searchsorted(total, level).clamp_(max=total.shape[1] - 1)


def refuse_nan(log_prob: Tensor) -> None:
    if log_prob.isnan().any():
        raise UsageError(
            "the model's logits are NaN; if it is in training, lower the learning rate"
        )
