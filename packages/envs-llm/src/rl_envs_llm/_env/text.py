"""Keeping a chain's text equal to its full decoding, while decoding only its last tokens.

A new token can change the end of the text: it may complete a character, spoil a run of bytes, or
make a space before it vanish. So the last few tokens are decoded with and without it, and the
difference is applied to the text. Where that window does not reach back to text that is certain
to stay, it is widened.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from os.path import commonprefix
from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_WINDOW = 4  # tokens
_ANCHOR = 4  # characters; the longest pattern that tokenizers' clean-up rewrites is " n't"
_BROKEN = "\N{REPLACEMENT CHARACTER}"
Decode = Callable[[list[int]], str]


def decoder(tokenizer: PreTrainedTokenizerBase) -> Decode:
    """`tokenizer.decode`; or its backend's, six times as fast, where the wrapper adds nothing."""
    methods = [
        getattr(getattr(tokenizer, x, None), "__qualname__", "") for x in ("decode", "_decode")
    ]
    plain = methods == ["PreTrainedTokenizerBase.decode", "TokenizersBackend._decode"]
    if plain and not tokenizer.clean_up_tokenization_spaces:
        return functools.partial(tokenizer.backend_tokenizer.decode, skip_special_tokens=False)
    return tokenizer.decode


def extend_texts(decode: Decode, texts: list[str], tokens: Tensor, mask: Tensor) -> list[str]:
    """The texts of `[rows, length]` chains, from their texts before the last column."""
    tails, real = tokens[:, -_WINDOW - 1 :].tolist(), mask[:, -_WINDOW - 1 :].tolist()
    result = []
    for row, text in enumerate(texts):
        if not real[row][-1]:
            result.append(text)
            continue
        extended = _splice(decode, text, tails[row]) if all(real[row]) else None
        if extended is None:
            extended = _widen(decode, text, tokens[row][mask[row]])
        result.append(extended)
    return result


def _widen(decode: Decode, text: str, chain: Tensor) -> str:
    window = 2 * _WINDOW + 1
    while window < len(chain):
        extended = _splice(decode, text, chain[-window:].tolist())
        if extended is not None:
            return extended
        window = 2 * window + 1
    return decode(chain.tolist())


def _splice(decode: Decode, text: str, tail: list[int]) -> str | None:
    """`text` after the last token of `tail`, or None if `tail` is too short to tell."""
    old, new = decode(tail[:-1]), decode(tail)
    kept = old if new.startswith(old) else commonprefix([old, new])  # noqa: RUF071
    start = len(kept.rstrip(_BROKEN)) - _ANCHOR
    if start < 0 or not text.endswith(old[start:]):
        return None
    return text[: len(text) - len(old) + len(kept)] + new[len(kept) :]
