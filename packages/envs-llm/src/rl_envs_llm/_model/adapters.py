"""PEFT adapters: adding them, going on from them, and merging them in."""

from __future__ import annotations

import copy
import logging
import warnings
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from rl_core import UsageError, import_extra, remember

if TYPE_CHECKING:
    from transformers import PreTrainedModel

log = logging.getLogger("rl_envs_llm")


def has_adapter(model: nn.Module) -> bool:
    """Whether it is a `PeftModel`."""
    return hasattr(model, "disable_adapter")


def is_old_run() -> bool:
    """Version 0.1.0 let transformers load an adapter, and its runs' weights fit only that model."""
    return remember("begun by 0.1.0", False)


def prepare(
    model: PreTrainedModel, rank: int | None, alpha: float | None, modules: list[str] | None
) -> PreTrainedModel:
    """The model with the adapter that is to learn, if any: its own, or else a new one."""
    if has_adapter(model):
        _go_on_with(model, {"r": rank, "lora_alpha": alpha, "target_modules": modules})
        return model
    if getattr(model, "peft_config", None):
        if not is_old_run():
            raise UsageError(
                "this model has an adapter inside it, which could not be saved apart; give the "
                "adapter's folder, or the PeftModel"
            )
        fault = "replaced the model's adapter by a new one" if rank else "froze the model's adapter"
        log.warning("version 0.1.0 began this run and %s; a new run would train it", fault)
        if rank:  # or the merged model would be saved as an adapter
            del model.peft_config
            model._hf_peft_config_loaded = False
    if not rank:
        return model
    peft = import_extra("peft", "peft")
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=alpha or 2 * rank,
        target_modules=modules or "all-linear",
        task_type="CAUSAL_LM",
    )
    try:
        with warnings.catch_warnings():  # of GPT-2's layers, and of a tied head, which we untie
            warnings.filterwarnings("ignore", "fan_in_fan_out|.*tie_word_embeddings")
            model = peft.get_peft_model(model, config)
    except ValueError as error:
        raise UsageError(f"cannot add LoRA: {error}") from error
    for name in modules or ():
        if not any(f".{layer}".endswith(f".{name}") for layer in model.targeted_module_names):
            log.warning("lora_modules has %r, which names no layer of this model", name)
    return model


def _go_on_with(model: PreTrainedModel, asked: dict[str, Any]) -> None:
    config = model.active_peft_config
    if config.is_prompt_learning:
        raise UsageError(
            f"a {config.peft_type.value} adapter adds virtual tokens, which are not supported; "
            "use one that changes layers, such as LoRA"
        )
    if not any(x.requires_grad for x in model.parameters()):  # as PEFT loads one by default
        model.set_adapter(model.active_adapter)
    for name, value in asked.items():
        own = getattr(config, name, None)
        if value is not None and own not in (value, isinstance(value, list) and set(value)):
            log.warning("the model's adapter goes on learning with its own %s, %s", name, own)


def merged(model: PreTrainedModel) -> PreTrainedModel:
    """A copy on the CPU, in float32, where no small update rounds away."""
    weights: dict[int, Any] = {
        id(x): nn.Parameter(x.detach().to("cpu", torch.float32, copy=True), x.requires_grad)
        for x in model.parameters()
    }
    model = copy.deepcopy(model, weights).cpu()
    ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    # An adapter on the head or the embedding does not act on the other, though they are tied.
    if untie := any(hasattr(x, "base_layer") or hasattr(x, "original_module") for x in ends):
        head = getattr(ends[1], "base_layer", ends[1])
        if not hasattr(head, "original_module"):
            head.weight = nn.Parameter(head.weight.detach().clone())
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*tie_word_embeddings")
        model = model.merge_and_unload()
    if untie:
        model.config.tie_word_embeddings = False
    return model
