"""What the user is shown of some episodes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rl_envs_llm._turns.episode import Episode

_PROMPT, _COMPLETION = 2000, 8000  # the most characters of a sample to show


def returns(episodes: Sequence[Episode]) -> dict[str, float]:
    """What any evaluation reports, over the episodes that a reward applies to."""
    scored = [x for x in episodes if x.scored]
    if not scored:
        return {"episodes": 0}
    totals = np.array([math.fsum(x.rewards) for x in scored])
    return {
        "return_mean": float(totals.mean()),
        "return_std": float(totals.std()),
        "episodes": len(scored),
        "length_mean": float(np.mean([len(x.tokens) for x in scored])),
    }


def metrics(
    episodes: Sequence[Episode], logged: Mapping[str, list[float]], *, turns: bool
) -> dict[str, float]:
    """The means of what the rewards logged, and how the episodes went."""
    columns: dict[str, Sequence[float]] = {**logged, "cut_fraction": [x.cut for x in episodes]}
    if turns:
        columns["turns_mean"] = [x.turn_count for x in episodes]
    means = {name: float(np.mean(values)) for name, values in columns.items() if values}
    if turns:
        means["cut_turns_fraction"] = sum(x.cut_turns for x in episodes) / sum(
            columns["turns_mean"]
        )
    if calls := sum(x.tool_calls for x in episodes):
        means["tool_calls_mean"] = calls / len(episodes)
        means["tool_error_fraction"] = sum(x.tool_errors for x in episodes) / calls
    return means


def group_returns(episodes: Sequence[Episode], size: int) -> list[list[float]]:
    """The returns of each `size` episodes in turn, less those that no reward applies to."""
    groups = (episodes[start : start + size] for start in range(0, len(episodes), size))
    return [[math.fsum(x.rewards) for x in group if x.scored] for group in groups]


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


def examples(episodes: Sequence[Episode], size: int, tokenizer: Any) -> list[dict[str, Any]]:
    """The best and the worst episode of the first group, as the model saw and wrote them."""
    ranked = sorted((x for x in episodes[:size] if x.scored), key=lambda x: -sum(x.rewards))
    shown = {tuple(x.tokens): x for x in ranked[:1] + ranked[-1:]}
    return [
        {
            "prompt": _shortened(tokenizer.decode(x.prompt), _PROMPT),
            "completion": _shortened(tokenizer.decode(x.tokens), _COMPLETION),
            "reward": math.fsum(x.rewards),
        }
        for x in shown.values()
    ]


def _shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]} [...] {text[-most // 2 :]}"
