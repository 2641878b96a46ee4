"""From episodes to a training batch, in which each is a row and its calls follow one another."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor

from rl_core import UsageError
from rl_core.batch import to_device
from rl_envs_llm._chains import token_chains
from rl_envs_llm._model.causal_lm import CausalLM
from rl_envs_llm._model.tree import common_length
from rl_envs_llm._turns.episode import Episode

_STEP = np.dtype(
    [
        *((name, np.int64) for name in ("action", "rewind", "call")),
        *((name, np.float32) for name in ("action_log_prob", "state_value", "reward")),
        *((name, np.bool_) for name in ("acted", "written", "unvalued")),
    ]
)
_PROMPT_KEYS = ("observation", "attention_mask")
_ID_KEYS = ("group_id", ("collector", "traj_ids"))


def lay_out(episode: Episode) -> NDArray[np.void]:
    """An episode's steps after its first context.

    A call's steps are the part of its context that the chain so far lacks, and then its own
    tokens. `rewind` says how many tokens come off that chain's end before the first of them.
    """
    if not (episode.calls and all(call.context and call.tokens for call in episode.calls)):
        raise UsageError("an episode needs calls, each of which has a context and tokens")
    chain, parts = np.array(episode.calls[0].context), []
    for number, call in enumerate(episode.calls):
        whole = np.array([*call.context, *call.tokens])
        kept = common_length(chain, whole[: len(call.context)])
        steps = np.zeros(len(whole) - kept, _STEP)
        steps["action"], steps["call"], steps["rewind"][0] = whole[kept:], number, len(chain) - kept
        own = steps[-len(call.tokens) :]
        own["acted"], own["written"] = call.trained, call.log_probs is None
        own["unvalued"] = call.values is None
        for name, numbers in (("action_log_prob", call.log_probs), ("state_value", call.values)):
            if numbers is not None and len(numbers) != len(own):
                raise UsageError(f"a call has {len(own)} tokens, and {len(numbers)} of {name}")
            own[name] = numbers or 0
        own["reward"][-1] = call.reward
        chain = whole
        parts.append(steps)
    parts[-1]["reward"][-1] += episode.reward or 0
    return np.concatenate(parts)


def make_batch(
    model: CausalLM, episodes: Sequence[Episode], *, rewarded: bool = True
) -> TensorDictBase:
    """A batch for any loss, on the model's device, with a row for each episode.

    To filter it, index it by rows, as in `batch[keep]`.

    Args:
        model: The policy. It scores the calls that have no `log_probs`, so their ratios start at 1,
            and values those that have no `values`.
        episodes: Their calls may be from any source.
        rewarded: If false, as for imitation, the batch has no rewards and no call is scored.
    """
    if not episodes:
        raise UsageError("there are no episodes to make a batch of")
    laid_out, pad = [*map(lay_out, episodes)], next(iter(model.eos_token_ids), 0)
    for call in (call for episode in episodes for call in episode.calls):
        model.check_fits(len(call.context), len(call.tokens), "a call's context")
    length = torch.tensor([len(steps) for steps in laid_out])
    times = torch.arange(int(length.max())).expand(len(episodes), -1)
    filled, done = times < length.unsqueeze(1), times == length.unsqueeze(1) - 1
    table = np.zeros(filled.shape, _STEP)
    table["action"], table[filled.numpy()] = pad, np.concatenate(laid_out)
    steps = {name: torch.from_numpy(table[name].copy()) for name in _STEP.names or ()}

    real = filled & torch.tensor([[x.reward is not None or not rewarded] for x in episodes])
    truncated = torch.tensor([[episode.truncated] for episode in episodes])
    groups = {group: n for n, group in enumerate(dict.fromkeys(x.group for x in episodes))}
    prompts, mask = token_chains.pad_left([episode.calls[0].context for episode in episodes], pad)
    for tokens in (prompts, steps["action"]):
        token_chains.check_range(tokens, model.vocab_size, "a call")
    outcome: dict[NestedKey, Tensor] = {
        "mask": real,
        "acted": steps["acted"] & real,
        "is_init": times == 0,
        "state_value": steps["state_value"],
        ("next", "done"): done,
        ("next", "terminated"): done & ~truncated,
        ("next", "truncated"): done & truncated,
        **({("next", "reward"): steps["reward"]} if rewarded else {}),
    }
    entries: dict[Any, Tensor] = {
        "observation": prompts,
        "attention_mask": mask,
        "prompt_index": torch.tensor([[episode.prompt_index] for episode in episodes]),
        "group_id": torch.tensor([groups[episode.group] for episode in episodes]),
        "completion_length": length,
        **{key: steps[key] for key in ("action", "action_log_prob", "rewind", "call", "written")},
        **{key: flags.unsqueeze(-1) for key, flags in outcome.items()},
    }
    batch = TensorDict(entries, [len(episodes)])
    if rewarded:
        _fill_in_scores(model, batch, steps["unvalued"])
    # The tokens of a reply have no value of their own. They lead to the next turn, and take its.
    following = times.where(steps["acted"] | ~filled | done, times.shape[1] - 1)
    value = batch["state_value"][..., 0].gather(1, following.flip(1).cummin(1).values.flip(1))
    batch["state_value"] = value.unsqueeze(-1)
    batch["next", "state_value"] = value.roll(-1, 1).where(filled & ~done, 0).unsqueeze(-1)
    return to_device(batch, model.backbone.device)


@torch.no_grad()
def _fill_in_scores(model: CausalLM, batch: TensorDictBase, unvalued: Tensor) -> None:
    """Compute the log-probabilities and values that calls lack. An untrained value head gives 0."""
    lacking = written = batch["written"]
    if unvalued.any() and any(weight.any() for weight in model.value_head.parameters()):
        lacking = written | unvalued
    if not lacking.any():
        return
    inputs = batch.exclude("action_log_prob").set("acted", lacking.unsqueeze(-1))
    inputs = to_device(inputs, model.backbone.device)
    log_prob = model.get_dist(inputs).log_prob(inputs["action"]).cpu()
    batch["action_log_prob"] = log_prob.where(written, batch["action_log_prob"])
    value = inputs["state_value"].cpu()
    batch["state_value"] = value.where(lacking.unsqueeze(-1), batch["state_value"])


def join_batches(batches: Sequence[TensorDictBase]) -> TensorDictBase:
    """The rows of several batches as one. Groups of different batches stay apart.

    Args:
        batches: As `make_batch` or a collector gives them, with the same entries. Any entry of
            your own with more than one axis must have time as its second.
    """
    keys = [{*batch.keys(True, True)} for batch in batches]
    if not keys or (odd := set.union(*keys) - set.intersection(*keys)):
        fault = f"only some of them have {min(odd, key=str)!r}" if keys else "there are none"
        raise UsageError(f"these batches cannot be joined: {fault}")
    entries: dict[Any, Tensor] = {}
    for key in batches[0].keys(True, True):
        parts = [batch[key] for batch in batches if len(batch)] or [batches[0][key]]
        for index in range(1, len(parts)) if key in _ID_KEYS else ():
            parts[index] = parts[index] - parts[index].min() + parts[index - 1].max() + 1
        if parts[0].ndim > 1:
            width = max(part.shape[1] for part in parts)
            parts = [_padded(part, width, on_left=key in _PROMPT_KEYS) for part in parts]
        entries[key] = torch.cat(parts)
    return TensorDict(entries, [sum(map(len, batches))], device=batches[0].device)


def _padded(entry: Tensor, width: int, *, on_left: bool) -> Tensor:
    zeros = entry.new_zeros(len(entry), width - entry.shape[1], *entry.shape[2:])
    return torch.cat([zeros, entry] if on_left else [entry, zeros], 1)
