"""From prompts to tokens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rl_core import UsageError

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


def encode(
    tokenizer: PreTrainedTokenizerBase,
    vocab_size: int,
    prompts: Sequence[Any],
    places: Sequence[str],
    *,
    chat: bool | None,
    system: str | None = None,
) -> list[list[int]]:
    """The tokens of strings or lists of messages. `places` name them, for errors."""
    has_template = bool(getattr(tokenizer, "chat_template", None))
    if chat and not has_template:
        raise UsageError("chat is on, but the model's tokenizer has no chat template")
    chat = has_template if chat is None else chat
    lack = "chat is off" if has_template else "the model's tokenizer has no chat template"
    if system is not None and not chat:
        raise UsageError(f"there is a system message, but {lack}")
    texts = []
    for prompt, place in zip(prompts, places, strict=True):
        if not chat and not isinstance(prompt, str):
            raise UsageError(f"{place} is a list of messages, but {lack}")
        texts.append(_render(tokenizer, prompt, system, place) if chat else prompt)
    # A template writes its own special tokens. The caller, not the tokenizer, reports a length.
    chains = tokenizer(texts, add_special_tokens=not chat, verbose=False)["input_ids"]
    for chain, place in zip(chains, places, strict=True):
        if max(chain, default=0) >= vocab_size:
            raise UsageError(
                f"{place} has the token {max(chain)}, which the tokenizer knows but the model, "
                f"with {vocab_size:,}, does not"
            )
    return chains


def _render(
    tokenizer: PreTrainedTokenizerBase,
    prompt: str | list[dict[str, str]],
    system: str | None,
    place: str,
) -> str:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if system is not None and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    begun = messages[-1]["role"] == "assistant"
    try:
        return tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=not begun, continue_final_message=begun
        )
    except Exception as error:
        raise UsageError(f"the chat template refuses {place}: {error!r}") from error


def end_tokens(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, vocab_size: int
) -> list[int]:
    """The tokenizer's EOS, and any others at which the model's own `generate` stops."""
    own = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    ends = [tokenizer.eos_token_id, *(own if isinstance(own, list | tuple) else [own])]
    return [token for token in dict.fromkeys(ends) if token is not None and token < vocab_size]
