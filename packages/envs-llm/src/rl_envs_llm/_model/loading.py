"""Loading a Hugging Face model and tokenizer, and writing them back."""

from __future__ import annotations

import contextlib
import copy
import json
import logging
import os
import re
import sys
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors
import torch
from torch import nn

from rl_core import UsageError, atomic_write, find_file, import_extra, read_text, require_trust
from rl_envs_llm._model import adapters, migrations

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


log = logging.getLogger("rl_envs_llm")
_KINDS = {
    "causal language model": "AutoModelForCausalLM",
    "classifier": "AutoModelForSequenceClassification",
}


def load_model(
    source: str | os.PathLike[str],
    dtype: str,
    trust_remote_code: bool,
    kind: str = "causal language model",
    *,
    mapped: bool = False,
    supplied: Collection[str] = (),
    **options: Any,
) -> PreTrainedModel:
    """The model; or for an adapter, a `PeftModel` of that on its base.

    Args:
        source: A name or a folder.
        dtype: The name of one, or "auto" for that of the files.
        trust_remote_code: Let the model's repository run its own code.
        kind: What the model is to be.
        mapped: Leave the weights in the dtype of their files, so that they are mapped and not read.
        supplied: The weights that it may lack, since an adapter has them.
        options: For `from_pretrained`.
    """
    if (base := _base_of(source)) and not migrations.keeps_adapter_inside():
        return _load_adapter(source, base, dtype, trust_remote_code, kind, mapped=mapped, **options)
    model, report = _load(
        _KINDS[kind],
        source,
        dtype="auto" if mapped else dtype,
        trust_remote_code=trust_remote_code,
        use_safetensors=True,  # the other format is a pickle
        output_loading_info=True,
        **options,
    )
    if missing := sorted({*report["missing_keys"]} - {*supplied}):
        raise UsageError(
            f"{str(source)!r} is not a whole {kind}: it has no weights for "
            f"{missing[0]}{f' and {len(missing) - 1} more' if missing[1:] else ''}"
        )
    if mapped and model.dtype != getattr(torch, dtype):
        _remake_constants(model, getattr(torch, dtype))
    return model


def _load_adapter(
    source: str | os.PathLike[str],
    base: str,
    dtype: str,
    trust_remote_code: bool,
    kind: str,
    **options: Any,
) -> PreTrainedModel:
    """An adapter on its base, which gets as many labels and tokens as the adapter has."""
    peft = import_extra("peft", "peft")
    with _loading(source) as name:
        if (path := _find(name, "adapter_model.safetensors")) is None:
            raise OSError("an adapter's weights are read only from safetensors")
        with safetensors.safe_open(path, "pt") as file:
            shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
    shapes = {re.sub(r"^base_model\.model\.|\.base_layer", "", k): x for k, x in shapes.items()}
    for head in shapes.keys() & {"score.weight", "classifier.weight"}:
        options["num_labels"] = shapes[head][0]
    model = load_model(base, dtype, trust_remote_code, kind, supplied=shapes, **options)

    embedding = model.get_input_embeddings().weight
    key = next(key for key, weight in model.named_parameters() if weight is embedding)
    tokens = len(embedding)
    if key in shapes:
        tokens = shapes[key][0]
    elif _find(name, "tokenizer_config.json"):
        tokens = max(tokens, len(tokenizer_of(source, None, trust_remote_code)))
    if tokens != len(embedding):
        model.resize_token_embeddings(tokens, mean_resizing=False)
    with _loading(source):
        return peft.PeftModel.from_pretrained(model, name, is_trainable=True, torch_device="cpu")


def find_device(name: torch.device | str) -> torch.device:
    try:
        torch.empty(0, device=name)
    except Exception:  # each backend that is missing has its own kind of error
        raise UsageError(f"device {str(name)!r}: torch finds no such device here") from None
    return torch.device(name)


def quantization(bits: int, dtype: str, device: torch.device) -> dict[str, Any]:
    """The options of `load_model` for 8 bits, or for QLoRA's 4 (arXiv:2305.14314)."""
    import_extra("bitsandbytes", "bitsandbytes")
    config = import_extra("transformers", "transformers").BitsAndBytesConfig(
        load_in_4bit=bits == 4,
        load_in_8bit=bits == 8,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    return {"quantization_config": config, "device_map": {"": device}}


def to_float32(model: PreTrainedModel) -> None:
    """Make a model in half precision what loading it as float32 would have given."""
    nn.Module.float(model)  # transformers' own method refuses a model with quantized layers
    base = model.get_base_model() if adapters.has_adapter(model) else model
    _remake_constants(base, torch.float32)


def _remake_constants(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Compute in `dtype` the buffers that no file holds, such as Gemma's scale of embeddings."""
    model.config.dtype = dtype
    with torch.device("meta"):
        hollow = type(model)(copy.deepcopy(model.config))
    for name, buffer in list(hollow.named_non_persistent_buffers()):
        path, _, leaf = name.rpartition(".")
        new = torch.empty_like(buffer, device=model.get_buffer(name).device)
        for owner in (hollow, model):
            setattr(owner.get_submodule(path), leaf, new)
    hollow.initialize_weights()


def tokenizer_of(model: Any, source: Any, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    """The tokenizer that `source` is or names; or with none, that of a model or of its name."""
    if source is None:
        source = (
            model if isinstance(model, str | os.PathLike) else getattr(model, "name_or_path", "")
        )
        if not source:
            raise UsageError("this model was not loaded by name, so it needs a tokenizer")
    if not isinstance(source, str | os.PathLike):
        return _with_jinja(source)
    if (base := _base_of(source)) and not _find(_located(source), "tokenizer_config.json"):
        source = base
    tokenizer = _with_jinja(_load("AutoTokenizer", source, trust_remote_code=trust_remote_code))
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # made up from the config alone
        raise UsageError(f"{str(source)!r} has no tokenizer files; name a tokenizer as well")
    return tokenizer


def _with_jinja(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """Convert mistral-common's tokenizer, whose chat format is code, to one with a template."""
    if type(tokenizer).__name__ != "MistralCommonBackend":
        return tokenizer
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder, save_format="hf")
        converted = import_extra("transformers", "transformers").AutoTokenizer.from_pretrained(
            folder
        )
    converted.add_bos_token = True  # as the original does to raw text
    return converted


def _base_of(source: str | os.PathLike[str]) -> str | None:
    """The model that an adapter was trained on, if `source` is an adapter."""
    with _loading(source) as name:
        if (file := _find(name, "adapter_config.json")) is None or _find(name, "config.json"):
            return None
        base = json.loads(read_text(file, max_bytes=2**24)).get("base_model_name_or_path")
        if not base:
            raise ValueError("its adapter_config.json has no base_model_name_or_path")
        return base


def base_folder(source: str | os.PathLike[str] | None) -> str | None:
    """The folder of the model under any adapter. A run may have moved it since it was loaded."""
    if source is None or find_file(source) is None:
        return None
    base = _base_of(source)
    return base_folder(base) if base else _located(source)


def _find(name: str, file: str) -> str | None:
    """A file of a folder, or of a repository on the hub."""
    try:
        return import_extra("transformers", "transformers").utils.cached_file(name, file)
    except OSError:  # if the whole model is missing, loading it will say so
        return None


def _located(source: str | os.PathLike[str]) -> str:
    """The name or folder to load. A run's folder stands for its model, or else its adapter."""
    folder = find_file(source)
    if folder is None:
        return str(source)
    marks = (
        "config.json",
        "adapter_config.json",
        "model/config.json",
        "adapter/adapter_config.json",
    )
    return str(next(((folder / x).parent for x in marks if (folder / x).exists()), folder))


def warn_of_unused_adapter(source: object) -> None:
    """Warn if all weights of a run's merged model are to train, though that has an adapter."""
    folder = find_file(source) if isinstance(source, str | os.PathLike) else None
    if folder and (folder / "model").is_dir() and (folder / "adapter").is_dir():
        log.warning(
            "%s stands for that run's merged model, all of whose weights will train. To go on with "
            "its adapter, name %s.",
            source,
            folder / "adapter",
        )


def _load(loader: str, source: str | os.PathLike[str], **options: Any) -> Any:
    transformers = import_extra("transformers", "transformers")
    if options["trust_remote_code"]:
        require_trust("trust_remote_code")
    with _loading(source) as name:
        return getattr(transformers, loader).from_pretrained(name, **options)


@contextlib.contextmanager
def _loading(source: str | os.PathLike[str]) -> Iterator[str]:
    """Gives the name to load by, and reports any failure as the user's."""
    name = _located(source)
    try:
        with _no_bars():
            yield name
    except UsageError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:400]
        if "trust_remote_code" in str(error):
            reason = "it needs to run its own code, which only trust_remote_code allows"
        kind = "folder" if find_file(source) else "name, and there is no such folder"
        raise UsageError(f"cannot load {str(source)!r} as a model's {kind}: {reason}") from error


@contextlib.contextmanager
def _no_bars() -> Iterator[None]:
    """Hide transformers' progress bars, unless they go to a terminal."""
    logging = import_extra("transformers", "transformers").utils.logging
    hide = logging.is_progress_bar_enabled() and not sys.stderr.isatty()
    if hide:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        if hide:
            logging.enable_progress_bar()


def with_template(
    tokenizer: PreTrainedTokenizerBase, source: str | os.PathLike[str]
) -> PreTrainedTokenizerBase:
    """A copy of the tokenizer with another chat template."""
    text = str(source)
    if "{{" not in text:
        file = find_file(source)
        if file is None:
            raise UsageError(f"there is no chat template file {text!r}")
        text = read_text(file, max_bytes=2**20)
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = text
    return tokenizer


def end_tokens(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, vocab_size: int
) -> list[int]:
    """The tokenizer's EOS, and any others at which the model's own `generate` stops."""
    own = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    ends = [tokenizer.eos_token_id, *(own if isinstance(own, list | tuple) else [own])]
    return [token for token in dict.fromkeys(ends) if token is not None and token < vocab_size]


def export(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, path: Path) -> None:
    """Write a model, or a `PeftModel`'s adapter alone."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UsageError(f"{path} already exists; name a new or empty folder")
    path = path.resolve()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error
    with atomic_write(path) as draft, _no_bars():
        try:
            model.save_pretrained(draft)
            tokenizer.save_pretrained(draft)
            if adapters.has_adapter(model):  # PEFT leaves out where a turn ends
                model.generation_config.save_pretrained(draft)
        except Exception as error:  # libraries in Rust report a failed write as their own error
            if "os error" not in str(error):
                raise
            raise OSError(error) from error
