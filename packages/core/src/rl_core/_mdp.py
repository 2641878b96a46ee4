"""Moving from one step to the next."""

from typing import Any

import torch
from tensordict import NestedKey, NonTensorStack, TensorDict, TensorDictBase, unravel_key

from rl_core._protocols import Env

_Keys = NestedKey | list[NestedKey]
_Path = tuple[str, ...]
OUTCOME = ("reward", "raw_reward", "done", "terminated", "truncated", "_reset")


def step_mdp(
    tensordict: TensorDictBase,
    next_tensordict: TensorDictBase | None = None,
    keep_other: bool = True,
    exclude_reward: bool = True,
    exclude_done: bool = False,
    exclude_action: bool = True,
    reward_keys: _Keys = "reward",
    done_keys: _Keys = "done",
    action_keys: _Keys = "action",
) -> TensorDictBase:
    """The following step's input: the entries of `next`, moved to the root. No tensor is copied.

    Args:
        tensordict: A step with `next` filled. It is left as it was.
        next_tensordict: Where to write the result, in place of a new TensorDict.
        keep_other: Keep the root entries that `next` does not replace.
        exclude_reward: Drop `reward_keys`.
        exclude_done: Drop `done_keys`.
        exclude_action: Drop `action_keys`.
        reward_keys: A key, or a list of keys; they may be nested.
        done_keys: Likewise.
        action_keys: Likewise.
    """
    excluded = {
        *(_paths(reward_keys) if exclude_reward else ()),
        *(_paths(done_keys) if exclude_done else ()),
        *(_paths(action_keys) if exclude_action else ()),
    }
    kept = None
    if keep_other:
        kept = tensordict.exclude("next")
    elif not exclude_action:
        kept = tensordict.select(*_paths(action_keys))
    result = _merge(kept, tensordict["next"], (), excluded)
    return result if next_tensordict is None else next_tensordict.update(result)


def _paths(keys: _Keys) -> list[_Path]:
    flat = map(unravel_key, keys if isinstance(keys, list) else [keys])
    return [(key,) if isinstance(key, str) else key for key in flat]


def _merge(
    old: TensorDictBase | None, new: TensorDictBase, path: _Path, excluded: set[_Path]
) -> TensorDictBase:
    """`new` over `old` at every depth, without excluded entries or the nodes they leave empty."""
    before = {} if old is None else dict(old.items())
    entries = {}
    for key, value in {**before, **dict(new.items())}.items():
        if (*path, key) in excluded:
            continue
        if isinstance(value, TensorDictBase) and not isinstance(value, NonTensorStack):
            under = before.get(key)
            under = under if isinstance(under, TensorDictBase) and under is not value else None
            value = _merge(under, value, (*path, key), excluded)
            if value.is_empty():
                continue
        entries[key] = value
    return TensorDict(entries, new.batch_size, device=new.device)


def reset(env: Env, td: TensorDictBase | None = None) -> TensorDictBase:
    """Reset `env` and return the first input for `step_and_maybe_reset`, marked `is_init`."""
    td = _observations(env, env.reset() if td is None else env.reset(td))
    device = next((x.device for x in td.values(True, True) if isinstance(x, torch.Tensor)), None)
    return td.set("is_init", torch.ones(*td.batch_size, 1, dtype=torch.bool, device=device))


def step_and_maybe_reset(env: Env, td: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
    """Step `env`, and return the finished step and the following step's input.

    In that input, the rows whose episode ended have restarted and are marked in `is_init`.
    What the policy wrote under `next`, such as a recurrent state, is in both.
    """
    td, carried = step(env, td)
    return td, advance(env, td, carried)


def step(env: Env, td: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase | None]:
    """The finished step, and the policy's own entries of `next`, which an env would replace."""
    carried: Any = td.pop("next") if "next" in td else None
    td = env.step(td)
    if carried is not None:
        td["next"].update(carried)
    return td, carried


def advance(env: Env, td: TensorDictBase, carried: TensorDictBase | None = None) -> TensorDictBase:
    following = _observations(env, td["next"])
    if getattr(env, "autoreset", False):
        return following.set("is_init", ~td["mask"])
    done = td["next"]["done"]
    if done.any():
        following = _observations(env, env.reset(following.set("_reset", done)))
        if carried is not None:
            following.update(carried)
    return following.set("is_init", done)


def _observations(env: Env, td: TensorDictBase) -> TensorDictBase:
    entries: dict[Any, Any] = {key: value for key, value in td.items() if key not in OUTCOME}
    for team in filter(None, env.groups):
        entries[team] = entries[team].exclude(*OUTCOME)
    return TensorDict(entries, td.batch_size)
