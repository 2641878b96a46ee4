"""What the user is shown of some episodes."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rl_envs_llm._finetune.batches import lay_out
from rl_envs_llm._model.tree import common_length
from rl_envs_llm._turns.episode import Call, Episode

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_PROMPT, _COMPLETION = 2000, 8000  # the most characters of a sample to show


def returns(episodes: Sequence[Episode], *, rewarded: bool) -> dict[str, float]:
    """What any evaluation reports, over the episodes that a reward applies to."""
    scored = [episode for episode in episodes if episode.reward is not None]
    if not scored:
        return {"episodes": 0}
    totals = np.array([episode.total_reward for episode in scored])
    spread = {"return_mean": float(totals.mean()), "return_std": float(totals.std())}
    length = float(np.mean([len(lay_out(episode)) for episode in scored]))
    return {**(spread if rewarded else {}), "episodes": len(scored), "length_mean": length}


def metrics(episodes: Sequence[Episode]) -> dict[str, float]:
    """The means of the episodes' own metrics, and the shares that were cut or failed."""
    columns = collections.defaultdict[str, list[float]](list)
    for episode in episodes:
        for name, value in {**episode.metrics, "cut_fraction": episode.truncated}.items():
            columns[name].append(value)
    means = {name: float(np.mean(values)) for name, values in columns.items()}
    for part, whole, share in (
        ("cut_turns", "turns_mean", "cut_turns_fraction"),
        ("tool_errors", "tool_calls_mean", "tool_error_fraction"),
    ):
        if means.pop(part, None) is not None and means.get(whole):
            means[share] = sum(columns[part]) / sum(columns[whole])
    return means


def group_returns(episodes: Sequence[Episode]) -> list[list[float]]:
    """The returns of each group's episodes, less those that no reward applies to."""
    groups: dict[int, list[float]] = {episode.group: [] for episode in episodes}
    for episode in (episode for episode in episodes if episode.reward is not None):
        groups[episode.group].append(episode.total_reward)
    return list(groups.values())


def pass_at_k(groups: Sequence[Sequence[float]], size: int, threshold: float) -> dict[str, float]:
    """The chance that one of k samples passes, for k = 1, 2, 4, ... and `size`.

    It is the unbiased estimate 1 - C(failed, k) / C(size, k) (Chen et al. 2021, arXiv:2107.03374).
    """
    threshold -= 1e-6 * abs(threshold)  # weights of 0.7, 0.2 and 0.1 add up to less than 1
    failed = [size - sum(x >= threshold for x in group) for group in groups if group]
    return {
        f"pass@{k}": float(np.mean([1 - math.comb(n, k) / math.comb(size, k) for n in failed]))
        for k in sorted({*(2**power for power in range(size.bit_length())), size})
        if failed
    }


def examples(
    episodes: Sequence[Episode], tokenizer: PreTrainedTokenizerBase, *, rewarded: bool
) -> list[dict[str, Any]]:
    """The best and the worst episode of the first group. Each chain of its calls is a paragraph."""
    group = (x for x in episodes if x.group == episodes[0].group and x.reward is not None)
    ranked, shown = sorted(group, key=lambda episode: -episode.total_reward), {}
    for episode in ranked[:1] + ranked[-1:]:
        prompt, chains = episode.calls[0].context, list[list[int]]()
        for call in episode.calls:
            if chains and _is_continued(chains[-1], call, tokenizer):
                chains.pop()
            chains.append([*call.context, *call.tokens])
        starts = [common_length(np.array(prompt), np.array(chain)) for chain in chains]
        texts = [tokenizer.decode(x[start:]) for x, start in zip(chains, starts, strict=True)]
        for index, start in enumerate(starts[1:], 1):
            shared = f"the first {start:,} of the prompt's {len(prompt):,} tokens"
            texts[index] = f"[another context, after {shared}]\n{texts[index]}"
        shown[tuple(texts)] = {
            "prompt": _shortened(tokenizer.decode(prompt[: starts[0]]), _PROMPT),
            "completion": _shortened("\n\n".join(texts), _COMPLETION),
            **({"reward": episode.total_reward} if rewarded else {}),
        }
    return list(shown.values())


def _is_continued(chain: list[int], call: Call, tokenizer: PreTrainedTokenizerBase) -> bool:
    return tokenizer.decode(call.context).startswith(tokenizer.decode(chain))


def _shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]} [...] {text[-most // 2 :]}"
