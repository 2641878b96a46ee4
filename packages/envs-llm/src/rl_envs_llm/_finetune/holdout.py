"""Which rows are kept for evaluation."""

import hashlib
import json
from collections.abc import Callable
from typing import Any

from rl_core import UsageError, remember
from rl_envs_llm._turns.messages import Prompt


def split(
    prompts: list[Prompt], share: float, is_usable: Callable[[Prompt], bool]
) -> tuple[list[Prompt], list[Prompt]]:
    """The rows to train on, and those to hold out.

    Only a prompt's text decides, so no seed, order or repeat lets it into both. Those whose hashes
    lie below a cut are held out, and one usable prompt at least. If all rows have one text, their
    other columns are hashed too. A run keeps its first cut, so that prompts which are added or
    removed move no other across it.
    """
    by_row = all(prompt.content == prompts[0].content for prompt in prompts)
    cut, keys = "", [_hash(prompt, by_row) for prompt in prompts if share]
    if share:
        ranked = sorted(dict(zip(keys, prompts, strict=True)).items())
        least = next((n for n, (_, prompt) in enumerate(ranked, 1) if is_usable(prompt)), 0)
        count = max(int(share * len(ranked)), least)
        if any(is_usable(prompt) for _, prompt in ranked[count:]):
            cut = ranked[count][0]
    choice = list[Any]([share, cut, *["by row"] * by_row])
    first_share, cut, *mode = remember("prompts: holdout", choice)
    if not share:
        return prompts, []
    if share != first_share:
        raise UsageError(
            f"this run holds out a share of {first_share} of its prompts and has trained on the "
            f"rest, so env.holdout cannot become {share}"
        )
    if bool(mode) != by_row:
        keys = [_hash(prompt, bool(mode)) for prompt in prompts]
    if max(keys) < cut:
        raise UsageError("all of these prompts are among those that the run holds out; add more")
    pairs = list(zip(prompts, keys, strict=True))
    return [x for x, key in pairs if key >= cut], [x for x, key in pairs if key < cut]


def _hash(prompt: Prompt, by_row: bool) -> str:
    text = ascii(prompt.content)
    if by_row:  # an object's own text may hold its address, which differs in each process
        columns = sorted((str(name), value) for name, value in prompt.columns.items())
        text += json.dumps([columns, prompt.answers], default=_plain, skipkeys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def _plain(value: Any) -> object:
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__
