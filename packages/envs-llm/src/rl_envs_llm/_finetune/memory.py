"""How much memory a fine-tuning run needs. docs/large-models.md explains the terms."""

import logging
from typing import Any, NamedTuple

from rl_core import UsageError, check_memory, distributed
from rl_envs_llm._model import adapters, distribution, packing
from rl_envs_llm._model.causal_lm import CausalLM

log = logging.getLogger("rl_envs_llm")


class Sizes(NamedTuple):
    """A batch at its largest.

    Attributes:
        prompts: How many it has.
        samples: The episodes of each.
        prompt_tokens: The longest prompt's.
        new_tokens: The most that an episode adds.
        sampled_rows: How many episodes are generated at once.
        reference: Whether a reference model is kept.
    """

    prompts: int
    samples: int
    prompt_tokens: int
    new_tokens: int
    sampled_rows: int
    reference: bool


class Estimate(NamedTuple):
    """In bytes. The peak is `state` and the larger of the other two."""

    state: float
    update: float
    sampling: float

    @property
    def peak(self) -> float:
        return self.state + max(self.update, self.sampling)


def estimate(lm: CausalLM, sizes: Sizes) -> Estimate:
    backbone = lm.backbone
    ranks, weights = distributed.world_size() if backbone.shards else 1, backbone.weights
    every = sum(x.numel() * x.element_size() for x in weights)
    trained = sum(x.numel() * x.element_size() for x in weights if x.requires_grad)
    casts = every / 2 if backbone.mixed and not backbone.shards else 0
    state = (every + trained * (3 + sizes.reference)) / ranks + casts
    number = 2 if backbone.mixed else backbone.head.weight.element_size()
    hidden, inner, layers, keys = _shape(backbone.config)

    chain, steps = sizes.prompt_tokens + sizes.new_tokens, sizes.samples * sizes.new_tokens
    tree = sizes.prompts * (sizes.prompt_tokens + steps)
    budget = lm.token_budget or tree
    if backbone.shards and backbone.sharing["training"] == "packed":  # it holds a pass at a time
        budget = min(budget, sizes.prompt_tokens + packing.packed_size(backbone))
    held = min(tree, max(budget, chain))
    layer = 10 * hidden + 4 * inner
    token = layers * (hidden + keys) + layer if backbone.checkpoints else layers * layer
    logits = min(sizes.prompts * (steps or chain), lm.token_budget or tree) * backbone.vocab_size
    logits = logits if logits <= distribution.MAX_KEPT else distribution.CHUNK
    update = number * held * token + 8 * logits
    cached = (
        sizes.sampled_rows * chain + min(sizes.prompts, sizes.sampled_rows) * sizes.prompt_tokens
    )
    sampling = number * cached * layers * keys
    if backbone.shards:
        gathered = backbone.shards.most_gathered
        forks = 2 * number * sizes.prompts * sizes.prompt_tokens * layers * keys
        update, sampling = update + forks + gathered * (1 + trained / every), sampling + gathered
    return Estimate(state, update, sampling)


def check(lm: CausalLM, sizes: Sizes) -> str:
    """A line that gives the estimate. It refuses what cannot fit, and warns of what may not."""
    most, device = estimate(lm, sizes), lm.backbone.device
    least = estimate(lm, sizes._replace(prompts=1, samples=1, new_tokens=1, sampled_rows=0))
    check_memory(least.peak, "this fine-tuning", _advice(lm, most, of_state=True), device=device)
    try:
        what = "with its longest prompts and completions, this fine-tuning"
        check_memory(most.peak, what, _advice(lm, most, of_state=False), device=device)
    except UsageError as error:
        log.warning("%s", error)
    parts = f"{most.state / 1e9:,.1f} for the weights and optimiser, and {most.update / 1e9:,.1f}"
    sampling = f" or {most.sampling / 1e9:,.1f} for sampling" * bool(sizes.sampled_rows)
    peak = f"{most.peak / 1e9:,.1f} GB{' on each rank' * (distributed.world_size() > 1)}"
    return f"Memory: up to about {peak}; {parts} for an update{sampling}."


def _advice(lm: CausalLM, most: Estimate, *, of_state: bool) -> str:
    backbone = lm.backbone
    whole, wide = not adapters.has_adapter(lm.model), backbone.head.weight.element_size() > 2
    settings = {
        "more ranks": bool(backbone.shards),
        "module.shard (under torchrun)": not backbone.shards,
        "module.lora_rank": whole,
        'module.dtype = "bfloat16" (with LoRA)': wide and not backbone.mixed,
        "module.load_in_4bit (with LoRA)": not (backbone.is_quantized or backbone.shards),
        "module.token_budget": not of_state and most.update >= most.sampling,
        "module.activation_checkpointing": not backbone.checkpoints,
        "collector.micro_batch_size": not of_state and most.sampling > most.update,
        "a smaller model": True,
    }
    return "these would help: " + ", ".join(name for name, helps in settings.items() if helps)


def _shape(config: Any) -> tuple[int, int, int, int]:
    """The hidden size, the MLP's, the layers, and a token's keys and values in one of them."""
    hidden, heads = config.hidden_size, getattr(config, "num_attention_heads", None) or 1
    inner = getattr(config, "intermediate_size", None)
    size = getattr(config, "head_dim", None) or hidden // heads
    keys = 2 * size * (getattr(config, "num_key_value_heads", None) or heads)
    return hidden, inner if isinstance(inner, int) else 4 * hidden, config.num_hidden_layers, keys
