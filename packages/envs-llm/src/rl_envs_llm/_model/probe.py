"""Checking, once for each model, that a shortcut gives what the plain pass gives."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rl_envs_llm._env import token_chains
from rl_envs_llm._model import passes
from rl_envs_llm._model.backbone import Backbone, Output, joined
from rl_envs_llm._model.passes import Completions
from rl_envs_llm._model.prefix_cache import PrefixCache
from rl_envs_llm._model.sampling import Decoder

log = logging.getLogger("rl_envs_llm")
_STEPS = 4


def is_exact(backbone: Backbone, shortcut: str) -> bool:
    """Whether "training", "sampling" or "search" may take its shortcut. If not, this says so."""
    if shortcut not in backbone.exact:
        check, instead = _SHORTCUTS[shortcut]
        counted = backbone.tokens_computed
        with torch.inference_mode(False), torch.no_grad():
            try:
                fault = check(backbone, _example(backbone))
            except Exception as error:  # whatever is wrong will show again in the plain pass
                fault = f"it raised {type(error).__name__}: {' '.join(str(error).split())[:120]}"
        backbone.tokens_computed = counted
        backbone.exact[shortcut] = fault is None
        if fault:
            name = type(backbone.model).__name__
            log.warning(
                "%s cannot share prefixes in %s (%s), so %s", name, shortcut, fault, instead
            )
    return backbone.exact[shortcut]


def _example(backbone: Backbone) -> Completions:
    """Ragged prompts with repeats and early ends, which outgrow a short sliding window."""
    generator = torch.Generator().manual_seed(0)
    window = getattr(backbone.config, "sliding_window", None) or 0
    context = getattr(backbone.config, "max_position_embeddings", None) or 1024
    length = min(max(7, window + 2 if window <= 128 else 0), context - _STEPS)
    long, short, action = (
        torch.randint(backbone.vocab_size, shape, generator=generator)
        for shape in ((length,), (2,), (4, _STEPS))
    )
    real = torch.arange(_STEPS) < torch.tensor([[_STEPS], [_STEPS], [2], [1]])
    parts = (*token_chains.pad_left([long, short, short, long]), action, real)
    return Completions(*(x.to(backbone.device) for x in parts))


def _differs(what: str, found: Tensor, plain: Tensor, tolerance: float) -> str | None:
    error = float((found - plain).abs().max() / plain.abs().max().clamp(min=1e-30))
    return None if error <= tolerance else f"its {what} differ by {error:.1g} of their size"


def _tolerance(backbone: Backbone) -> float:
    eps = torch.finfo(backbone.head.weight.dtype).eps
    return max(8 * eps, 3e-5)


def _check_training(backbone: Backbone, batch: Completions) -> str | None:
    """The gradient is that of a vector added to every embedding, so that weights need none."""
    embedding = backbone.model.get_input_embeddings()
    nudge = embedding.weight.new_zeros(embedding.weight.shape[1]).requires_grad_()

    def measure(compute: Callable[[], Output]) -> tuple[Tensor, Tensor]:
        with torch.enable_grad(), embedding.register_forward_hook(lambda _, __, x: x + nudge):
            logits = compute().logits.float()
            score = logits.log_softmax(-1).gather(1, batch.action[batch.real].unsqueeze(1))
            return logits.detach(), torch.autograd.grad(score.sum(), nudge)[0].float()

    logits, gradient = measure(lambda: passes.shared(backbone, batch))
    plain_logits, plain_gradient = measure(lambda: passes.unshared(backbone, batch))
    tolerance = _tolerance(backbone)
    return _differs("logits", logits, plain_logits, tolerance) or _differs(
        "gradients", gradient, plain_gradient, min(30 * tolerance, 0.25)
    )


def _compare_steps(backbone: Backbone, batch: Completions, steps: list[Output]) -> str | None:
    """`steps` holds, for each time, the output of the rows that are real then."""
    by_time = torch.arange(batch.real.numel(), device=backbone.device).view_as(batch.real).T
    logits = joined(steps).logits[by_time[batch.real.T].argsort()]
    plain = passes.unshared(backbone, batch).logits
    return _differs("logits", logits.float(), plain.float(), _tolerance(backbone))


def _check_sampling(backbone: Backbone, batch: Completions) -> str | None:
    decoder = Decoder(backbone, batch.prompt, batch.prompt_mask, _STEPS, cached=True, share=True)
    steps = [decoder.output]
    for time in range(1, _STEPS):
        rows = decoder.rows
        decoder.advance(batch.action[rows, time - 1 : time], batch.real[rows, time].cpu())
        steps.append(decoder.output.rows(batch.real[decoder.rows, time]))
    return _compare_steps(backbone, batch, steps)


def _check_search(backbone: Backbone, batch: Completions) -> str | None:
    cache, prompts = (
        PrefixCache(backbone, None),
        token_chains.unpad(batch.prompt, batch.prompt_mask),
    )
    rows = list(zip(prompts, batch.action.tolist(), batch.real.tolist(), strict=True))
    steps = [
        cache([prompt + action[:time] for prompt, action, real in rows if real[time]])
        for time in range(_STEPS)
    ]
    return _compare_steps(backbone, batch, steps)


_SHORTCUTS: dict[str, tuple[Any, str]] = {
    "training": (_check_training, "each completion computes its own prompt"),
    "sampling": (_check_sampling, "each token computes its whole chain"),
    "search": (_check_search, "each token computes its whole chain"),
}
