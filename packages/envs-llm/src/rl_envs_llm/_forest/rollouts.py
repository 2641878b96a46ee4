"""The finished episodes of a rollout of the hashing env."""

import logging
from collections.abc import Iterator

from tensordict import TensorDictBase

from rl_core import UsageError
from rl_envs_llm._chains import token_chains

log = logging.getLogger("rl_envs_llm")


def finished(rollout: TensorDictBase) -> Iterator[tuple[list[int], int, float]]:
    """The chain, prompt's length and reward of each episode that ends in `[*batch, time]`."""
    if not rollout.ndim or ("next", "prompt_length") not in rollout:
        raise UsageError("a rollout must be of the hashing env, with `next` filled")
    has_ended = rollout["next", "done"].any(-2)
    if not has_ended.all():
        log.warning(
            "%d of the rollout's %d rows finished no episode, and are left out; roll out for "
            "longer, with break_when_any_done=False",
            (~has_ended).sum(),
            has_ended.numel(),
        )
    for step in rollout.unbind(-1):  # one at a time, since their chains differ in width
        after = step["next"]
        ended = (after["done"] & step.get("mask", True)).squeeze(-1)
        if ended.any():
            chains = token_chains.unpad(after["observation"][ended], after["attention_mask"][ended])
            columns = (after[key][ended].flatten().tolist() for key in ("prompt_length", "reward"))
            yield from zip(chains, *columns, strict=True)
