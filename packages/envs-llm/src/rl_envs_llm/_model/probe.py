"""Finding, once for each model, the most sharing that still gives what the plain pass gives."""

import logging
from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from rl_envs_llm._model import packing
from rl_envs_llm._model.backbone import Backbone, Sharing
from rl_envs_llm._model.decoder import CachedDecoder, Decoder, PlainDecoder
from rl_envs_llm._model.sharded_walk import walk_for
from rl_envs_llm._model.tree import Tree
from rl_envs_llm._model.walk import Walk

log = logging.getLogger("rl_envs_llm")
Task = Literal["training", "sampling"]
_Check = Callable[[Backbone, Sharing, list[list[int]]], str | None]
_STEPS = 2


def sharing(backbone: Backbone, task: Task) -> Sharing | None:
    """How the model can take a tree; None, if not even with a cache. It warns of what is lost."""
    if task not in backbone.sharing:
        counted, mixed = backbone.tokens_computed, backbone.mixed
        backbone.mixed &= bool(backbone.shards)  # rounding hides small faults; FSDP2 always casts
        with torch.inference_mode(False), torch.no_grad():
            found, fault = _first_exact(backbone, task)
        backbone.tokens_computed, backbone.mixed, backbone.sharing[task] = counted, mixed, found
        if found in ("chains", None):
            log.warning(
                "%s cannot share prefixes in %s (%s), so each %s computes its whole chain",
                type(backbone.model).__name__,
                task,
                fault,
                "token" if found is None and task == "sampling" else "completion",
            )
    return backbone.sharing[task]


def make_decoder(
    backbone: Backbone,
    *,
    share: bool = True,
    max_bytes: int | None = None,
    budget: int | None = None,
) -> Decoder:
    if found := sharing(backbone, "sampling"):
        return CachedDecoder(backbone, found, share=share, max_bytes=max_bytes, budget=budget)
    return PlainDecoder(backbone)


def _first_exact(backbone: Backbone, task: Task) -> tuple[Sharing | None, str | None]:
    check, levels = _CHECKS[task]
    reason = None
    for level in levels:
        try:
            if level == "packed" and not packing.can_pack(backbone):
                continue
            fault = check(backbone, level, _example(backbone))
        except Exception as error:  # whatever is wrong will show again in the plain pass
            fault = f"it raised {type(error).__name__}: {' '.join(str(error).split())[:120]}"
        if fault is None:
            return level, reason
        reason = fault
    return None, reason


def _example(backbone: Backbone) -> list[list[int]]:
    """Ragged chains with forks at several depths, which outgrow a short sliding window."""
    window = getattr(backbone.config, "sliding_window", None) or 0
    context = getattr(backbone.config, "max_position_embeddings", None) or 1024
    length = max(min(max(5, window if window <= 128 else 0), context - 10), 1)
    stem = np.random.default_rng(0).integers(backbone.vocab_size, size=length + 4).tolist()
    stem, (a, b, c, d) = stem[4:], [(x + stem[0]) % backbone.vocab_size for x in range(4)]
    return [[*stem, a, b, c, d], [*stem, a, c, d], [*stem, b, a, c], [stem[0] ^ 1, a, b]]


def _differs(what: str, found: Tensor, plain: Tensor, tolerance: float) -> str | None:
    found, plain = found.float(), plain.float()
    error = float((found - plain).abs().max() / plain.abs().max().clamp(min=1e-30))
    return None if error <= tolerance else f"its {what} differ by {error:.1g} of their size"


def _tolerance(backbone: Backbone) -> float:
    return max(8 * backbone.precision, 3e-5)


def _check_training(backbone: Backbone, level: Sharing, chains: list[list[int]]) -> str | None:
    """How a tree's logits, or their gradient in the embeddings, differ from its chains'."""
    embedding = backbone.model.get_input_embeddings()
    nudge = backbone.zeros(embedding.weight.shape[1]).requires_grad_()

    def measure(level: Sharing) -> tuple[Tensor, Tensor]:
        tree = Tree(chains, share=level != "chains")
        # The budget parts the stem from its branches, and `forward` keeps one graph for all.
        budget = None if level == "chains" else len(chains[0]) + 3
        walk = walk_for(backbone)(backbone, tree, np.arange(len(tree)), level, budget)
        (steps,) = backbone.upload(np.concatenate([path[-3:] for path in tree.paths]))
        with torch.enable_grad(), embedding.register_forward_hook(lambda _, __, x: x + nudge):
            logits = backbone.logits(walk.forward()[steps]).float()
            score = logits.log_softmax(-1)[:, chains[0][0]].sum()
            nudge.grad = None
            score.backward(inputs=None if backbone.shards else [nudge])
            return logits.detach(), torch.as_tensor(nudge.grad)

    (logits, gradient), (plain_logits, plain_gradient) = measure(level), measure("chains")
    tolerance = _tolerance(backbone)
    return _differs("logits", logits, plain_logits, tolerance) or _differs(
        "gradients", gradient, plain_gradient, min(30 * tolerance, 0.25)
    )


def _check_sampling(backbone: Backbone, level: Sharing, chains: list[list[int]]) -> str | None:
    """How cached logits differ from plain ones, as chains fork, end and go on after a reply."""
    a, b = chains[0][-2:]
    decoder = CachedDecoder(backbone, level)
    later = [[*chains[0], b, a, a, b, a], chains[1]]
    outputs = [
        decoder.start(chains, _STEPS),
        decoder.advance([3, 0, 0], [a, a, b]),
        decoder.advance([0, 2], [b, a]),
        decoder.start(later, 0),
    ]
    first, last = chains[0], chains[3]
    grown = [[*last, a], [*first, a], [*first, b], [*last, a, b], [*first, b, a]]
    tree = Tree([*chains, *grown, *later], share=False)
    ends = np.array([path[-1] for path in tree.paths])
    hidden = Walk(backbone, tree, np.sort(ends), "chains", None).forward()
    plain = backbone.logits(hidden[backbone.upload(ends.argsort().argsort())[0]])
    return _differs("logits", torch.cat([x.logits for x in outputs]), plain, _tolerance(backbone))


_CHECKS: dict[Task, tuple[_Check, tuple[Sharing, ...]]] = {
    "training": (_check_training, ("packed", "runs")),
    "sampling": (_check_sampling, ("packed", "runs", "chains")),
}
