"""Moving from one step to the next."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import NestedKey, NonTensorStack, TensorDict, TensorDictBase, unravel_key

from rl_core._protocols import Env
from rl_core._specs import Composite

_Keys = NestedKey | list[NestedKey]
_Path = tuple[str, ...]
_OUTCOME = ("reward", "done", "terminated", "truncated", "_reset")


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
    """
    td = env.step(td)
    return td, advance(env, td)


def advance(env: Env, td: TensorDictBase) -> TensorDictBase:
    following = _observations(env, td["next"])
    if getattr(env, "autoreset", False):
        return following.set("is_init", ~td["mask"])
    done = td["next"]["done"]
    if done.any():
        following = _observations(env, env.reset(following.set("_reset", done)))
    return following.set("is_init", done)


def _observations(env: Env, td: TensorDictBase) -> TensorDictBase:
    entries: dict[Any, Any] = {key: value for key, value in td.items() if key not in _OUTCOME}
    for team in filter(None, env.groups):
        entries[team] = entries[team].exclude(*_OUTCOME)
    return TensorDict(entries, td.batch_size)


def rollout(
    env: Env,
    max_steps: int,
    policy: Callable[[TensorDictBase], TensorDictBase] | None = None,
    *,
    break_when_any_done: bool = True,
    tensordict: TensorDictBase | None = None,
) -> TensorDictBase:
    """Reset `env`, run `policy` in it and return the steps, of shape `[*env.batch_size, time]`.

    Args:
        env: The env.
        max_steps: The most steps to take.
        policy: Writes the action into the TensorDict it is given. By default, a random one.
        break_when_any_done: Stop when an episode ends. If false, ended rows restart.
        tensordict: Passed to the first reset.
    """
    if max_steps < 1:
        raise ValueError(f"max_steps must be at least 1, not {max_steps}")
    td = reset(env, tensordict)
    steps = []
    while True:
        td = env.step(_act_at_random(env, td) if policy is None else policy(td))
        steps.append(td)
        if len(steps) == max_steps or (break_when_any_done and td["next", "done"].any()):
            return TensorDict.maybe_dense_stack(steps, td.ndim)
        td = advance(env, td)


def _act_at_random(env: Env, td: TensorDictBase) -> TensorDictBase:
    action = env.action_spec.rand()
    return td.update(action) if isinstance(env.action_spec, Composite) else td.set("action", action)
