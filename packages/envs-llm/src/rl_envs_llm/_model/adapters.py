"""PEFT adapters: adding them, going on from them, and merging them in."""

from __future__ import annotations

import copy
import logging
import warnings
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from rl_core import UsageError, did_you_mean, import_extra, refuse
from rl_envs_llm._model import migrations

if TYPE_CHECKING:
    from transformers import PreTrainedModel

log = logging.getLogger("rl_envs_llm")


def has_adapter(model: nn.Module) -> bool:
    """Whether it is a `PeftModel`."""
    return hasattr(model, "disable_adapter")


def prepare(
    model: PreTrainedModel, rank: int | None, alpha: float | None, modules: list[str] | None
) -> PreTrainedModel:
    """The model with the adapter that is to learn, if any: its own, or else a new one."""
    if has_adapter(model):
        _go_on_with(model, {"r": rank, "lora_alpha": alpha, "target_modules": modules})
        return model
    if getattr(model, "peft_config", None):
        if not migrations.keeps_adapter_inside():
            raise UsageError(
                "this model has an adapter inside it, which could not be saved apart; give the "
                "adapter's folder, or the PeftModel"
            )
        migrations.settle_inner_adapter(model, rank)
    if not rank:
        return model
    peft = import_extra("peft", "peft")
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=alpha or 2 * rank,
        target_modules=modules or "all-linear",
        task_type="CAUSAL_LM",
    )
    layers = {name.rpartition(".")[2] for name, x in model.named_modules() if not [*x.children()]}
    model = _adapted(model, config)
    try:
        for name in modules or ():
            if not _is_adapted(model, name):
                refuse(
                    f"lora_modules has {name!r}, which names no layer of this model. "
                    f"{did_you_mean(name, layers)}"
                )
    except UsageError:
        model.unload()  # so that a model which the user loaded can be given again
        raise
    return model


def _is_adapted(model: PreTrainedModel, name: str) -> bool:
    """Whether a name in `lora_modules` took effect. PEFT itself objects only if none does."""
    if model.targeted_parameter_names and name not in model.active_peft_config.target_modules:
        return True  # PEFT has replaced it by the name of the weight that holds all experts
    return any(f".{layer}".endswith(f".{name}") for layer in model.targeted_module_names)


def _adapted(model: PreTrainedModel, config: object) -> PreTrainedModel:
    try:
        with warnings.catch_warnings():  # of GPT-2's layers, and of a tied head, which we untie
            warnings.filterwarnings("ignore", "fan_in_fan_out|.*tie_word_embeddings")
            return import_extra("peft", "peft").get_peft_model(model, config)
    except ValueError as error:
        raise UsageError(f"cannot add LoRA: {error}") from error


def _go_on_with(model: PreTrainedModel, asked: dict[str, Any]) -> None:
    """Make a model's own adapter trainable, and say where it is not the one that was asked for."""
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
    """A copy with the adapter merged in: on the CPU, and in float32 so that no update is lost."""
    weights: dict[int, Any] = {
        id(x): nn.Parameter(x.detach().to("cpu", torch.float32, copy=True), x.requires_grad)
        for x in model.parameters()
        if type(x) is nn.Parameter  # a quantized weight is of another class
    }
    model = copy.deepcopy(model, weights).cpu()
    if getattr(model, "is_quantized", False):
        model = _dequantized(model)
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


def _dequantized(model: PreTrainedModel) -> PreTrainedModel:
    """The adapter on dequantized weights. Merging into quantized ones loses what was learnt."""
    peft, config = import_extra("peft", "peft"), model.active_peft_config
    adapter = peft.get_peft_model_state_dict(model, adapter_name=model.active_adapter)
    model = _adapted(model.unload().dequantize(torch.float32), config)
    peft.set_peft_model_state_dict(model, adapter)
    return model


def keep_differentiable(model: nn.Module) -> None:
    """Stop bitsandbytes from repacking 4-bit layers for a CPU kernel with no true gradient."""
    for layer in model.modules():
        if getattr(layer, "support_avx512bf16_for_cpu", False):
            vars(layer)["support_avx512bf16_for_cpu"] = False
            layer.state_dict()  # which unpacks a layer that has already run


def store_only_adapter(module: nn.Module) -> None:
    """Leave the frozen weights of `module.model` out of its state: they can be loaded by name."""
    module.register_state_dict_post_hook(_drop_frozen)
    module.register_load_state_dict_pre_hook(_supply_frozen)


def _frozen(module: nn.Module, prefix: str) -> dict[str, Tensor]:
    named = module.get_submodule("model").named_parameters(f"{prefix}model", remove_duplicate=False)
    return {name: parameter for name, parameter in named if not parameter.requires_grad}


def _drop_frozen(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Remove the frozen weights, and a quantized layer's scales, from a module's state."""
    own = {"prefix": prefix.removesuffix("."), "remove_duplicate": False}
    tensors = [*module.named_parameters(**own), *module.named_buffers(**own)]  # type: ignore[arg-type]
    kept = dict(tensors).keys() - _frozen(module, prefix).keys()
    for name in [name for name in state if name.startswith(f"{prefix}model.")]:
        if name not in kept:
            del state[name]


def _supply_frozen(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    for name, parameter in _frozen(module, prefix).items():
        state.setdefault(name, parameter)
