"""Collecting in NumPy alone, where both the env and the policy offer to.

With a few envs and a small network, making tensors and TensorDicts is most of a step's cost.
"""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase


def collect_arrays(
    env: Any, module: Any, td: TensorDictBase, batch: TensorDictBase, start: int
) -> TensorDictBase | None:
    """Fill `batch` from step `start` on, and return the next input; None if it cannot be done."""
    simple = set(td.keys()) == {"observation", "is_init"}
    if not simple or start == batch.shape[1] or not batch["is_init"].is_cpu:
        return None
    if not (
        _offers(env, "array_step", "step", "reset") and _offers(module, "array_policy", "forward")
    ):
        return None
    if (act := module.array_policy()) is None:
        return None

    def by_time(node: TensorDictBase) -> dict[str, Any]:
        return {k: x.numpy().swapaxes(0, 1) for k, x in node.items() if isinstance(x, torch.Tensor)}

    steps, outcomes = by_time(batch), by_time(batch["next"])
    if "mask" in steps:
        outcomes["mask"] = steps["mask"]
    observation = td["observation"].numpy()
    for time in range(start, batch.shape[1]):
        steps["observation"][time] = observation
        chosen = act(observation)
        for key, value in chosen.items():
            steps[key][time] = value
        outcome, observation = env.array_step(chosen["action"])
        for key, value in outcome.items():
            outcomes[key][time] = value

    restarted = ~steps["mask"] if getattr(env, "autoreset", False) else outcomes["done"]
    steps["is_init"][start] = td["is_init"].numpy()
    steps["is_init"][start + 1 :] = restarted[start:-1]
    batch["action_log_prob"].copy_(module.build_dist_from_params(batch).log_prob(batch["action"]))
    following = {"observation": torch.tensor(observation), "is_init": torch.tensor(restarted[-1])}
    return TensorDict(following, td.batch_size)


def _offers(part: Any, shortcut: str, *replaced: str) -> bool:
    """Whether `part` has the shortcut, and no subclass, patch or hook changed what it replaces."""
    if getattr(part, "_forward_hooks", None) or getattr(part, "_forward_pre_hooks", None):
        return False
    for owner in (part, *type(part).__mro__):
        names = getattr(owner, "__dict__", {})
        if any(name in names for name in (shortcut, *replaced)):
            return shortcut in names
    return False
