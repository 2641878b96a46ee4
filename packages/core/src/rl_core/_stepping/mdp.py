"""Moving from one step to the next."""

import functools
import itertools
from typing import Any

import torch
from tensordict import NestedKey, NonTensorStack, TensorDict, TensorDictBase, unravel_key

from rl_core import optional
from rl_core._protocols import Env
from rl_core.batch import blank

_Keys = NestedKey | list[NestedKey]
_Tree = dict[str, Any]
_NOTHING: _Tree = {}
_OUTCOME = ("reward", "raw_reward", "done", "terminated", "truncated", "_reset")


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
        reward_keys: The rewards, as a key or a list of keys; they may be nested.
        done_keys: The flags that end an episode, given in the same way.
        action_keys: The actions, given in the same way.
    """
    rewards = (*reward_keys,) if isinstance(reward_keys, list) else (reward_keys,)
    flags = (*done_keys,) if isinstance(done_keys, list) else (done_keys,)
    actions = (*action_keys,) if isinstance(action_keys, list) else (action_keys,)
    kept, dropped = _plan(
        keep_other,
        exclude_action,
        rewards if exclude_reward else (),
        flags if exclude_done else (),
        actions,
    )
    new = tensordict["next"]
    entries = _merge(tensordict if kept else None, kept, new, dropped)
    result = TensorDict(entries, new.batch_size, device=new.device)
    return result if next_tensordict is None else next_tensordict.update(result)


@functools.lru_cache(maxsize=256)
def _plan(
    keep_other: bool,
    exclude_action: bool,
    rewards: tuple[NestedKey, ...],
    flags: tuple[NestedKey, ...],
    actions: tuple[NestedKey, ...],
) -> tuple[_Tree | bool, _Tree]:
    """What to keep of the root, and what to drop from the result."""
    kept = bool(keep_other) or (not exclude_action and _tree(actions))
    return kept, _tree(rewards, flags, actions if exclude_action else (), ("next",))


def _tree(*lists: tuple[NestedKey, ...]) -> _Tree:
    """Keys as nested dicts, whose leaves are true."""
    tree: _Tree = {}
    for key in map(unravel_key, itertools.chain(*lists)):
        *path, name = (key,) if isinstance(key, str) else key
        node: Any = tree
        for part in path:
            node = node.setdefault(part, {}) if node is not True else node
        if node is not True:
            node[name] = True
    return tree


def _merge(
    old: TensorDictBase | None, kept: Any, new: TensorDictBase | None, dropped: _Tree
) -> dict[str, Any]:
    """`new` over what is `kept` of `old`, at every depth, less `dropped` and emptied nodes."""
    before: dict[str, Any] = {} if old is None else dict(old.items())
    merged = before.copy() if kept is True else {key: before[key] for key in kept or ()}
    merged.update(() if new is None else new.items())
    for key, value in list(merged.items()):
        inner = dropped.get(key, _NOTHING)
        if inner is True:
            del merged[key]
        elif type(value) is not torch.Tensor and _is_node(value):
            under: Any = before.get(key) if kept is True or key in (kept or ()) else None
            under = under if under is not None and _is_node(under) else None
            own = under is not None and (kept is True or kept[key])
            if entries := _merge(under, own, None if under is value else value, inner):
                merged[key] = TensorDict(entries, value.batch_size, device=value.device)
            else:
                del merged[key]
    return merged


def _is_node(value: object) -> bool:
    if type(value) is TensorDict:  # much faster than asking an abstract class
        return True
    return isinstance(value, TensorDictBase) and not isinstance(value, NonTensorStack)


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
    if optional.Env(env).autoreset:
        return following.set("is_init", ~td["mask"])
    done = td["next"]["done"]
    # Looking at `done` would break a graph, or wait for the device. A pure env needs no look.
    blind = torch.compiler.is_compiling() or not done.is_cpu
    if (blind and optional.Env(env).pure) or done.any():
        following = _observations(env, env.reset(following.set("_reset", done)))
        if carried is not None:
            following.update(carried)
    return following.set("is_init", done)


def outcome_keys(env: Env) -> tuple[str, ...]:
    """The entries of `next` that are no part of the following step's input."""
    return (*_OUTCOME, "info") if optional.Env(env).info_keys else _OUTCOME


def _observations(env: Env, td: TensorDictBase) -> TensorDictBase:
    outcome = outcome_keys(env)
    entries: dict[Any, Any] = {key: value for key, value in td.items() if key not in outcome}
    for team in filter(None, env.groups):
        entries[team] = own = entries[team].exclude(*outcome)
        if "mask" in own and "observation" in own:  # a policy acts on what a loss will show it
            own.set("observation", blank(own["observation"], own["mask"].squeeze(-1)))
    return TensorDict(entries, td.batch_size)
