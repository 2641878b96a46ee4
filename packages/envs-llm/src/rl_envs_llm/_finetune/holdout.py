"""Which prompts are kept for evaluation."""

import hashlib
from typing import Any

from rl_core import UsageError, remember
from rl_envs_llm._finetune.prompt_files import Prompt


def split(prompts: list[Prompt], share: float) -> tuple[list[Prompt], list[Prompt]]:
    """Training's and evaluation's, by the text alone: no seed, order or repeat lets one leak.

    Those whose hashes lie below a cut are held out. A run keeps its first cut, so that prompts
    which are added or removed move no other across it.
    """
    keys = [hashlib.sha256(ascii(x.content).encode()).hexdigest() for x in prompts if share]
    cut = sorted(set(keys))[int(share * len(set(keys)))] if share else ""
    first_share, cut = remember("prompts: holdout", list[Any]([share, cut]))
    if share and share != first_share:
        raise UsageError(
            f"this run holds out a share of {first_share} of its prompts and has trained on the "
            f"rest, so env.holdout cannot become {share}"
        )
    if not share:
        return prompts, []
    pairs = list(zip(prompts, keys, strict=True))
    if max(keys) < cut:
        raise UsageError("all of these prompts are among those that the run holds out; add more")
    return [x for x, key in pairs if key >= cut], [x for x, key in pairs if key < cut]
