"""Collecting in NumPy alone, where both the env and the policy offer to."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase

from rl_core import array_stepper


def collect_arrays(
    env: Any, module: Any, td: TensorDictBase, batch: TensorDictBase, start: int
) -> TensorDictBase | None:
    """Fill `batch` from step `start` on, and return the next input; None if it cannot be done."""
    if "action_mask" in td or start == batch.shape[1] or not batch["is_init"].is_cpu:
        return None
    step = array_stepper(env)
    if step is None or not _offers_arrays(module) or (act := module.array_policy()) is None:
        return None

    def by_time(node: TensorDictBase) -> dict[str, Any]:
        return {k: x.numpy().swapaxes(0, 1) for k, x in node.items() if isinstance(x, torch.Tensor)}

    steps, outcomes = by_time(batch), by_time(batch["next"])
    if "mask" in steps:
        outcomes["mask"] = steps["mask"]
    now: dict[Any, Any] = {key: value.numpy() for key, value in td.items()}
    for time in range(start, batch.shape[1]):
        now.update(act(now["observation"]))
        for key, value in now.items():
            steps[key][time] = value
        outcome, now = step(now["action"])
        for key, value in outcome.items():
            outcomes[key][time] = value
    if "action_log_prob" in batch:
        dist = module.build_dist_from_params(batch)
        batch["action_log_prob"].copy_(dist.log_prob(batch["action"]))
    return TensorDict({key: torch.tensor(value) for key, value in now.items()}, td.batch_size)


def _offers_arrays(module: Any) -> bool:
    """Whether it has `array_policy`, and no subclass, patch or hook has changed `forward`."""
    if getattr(module, "_forward_hooks", None) or getattr(module, "_forward_pre_hooks", None):
        return False
    for owner in (module, *type(module).__mro__):
        names = getattr(owner, "__dict__", {})
        if "array_policy" in names or "forward" in names:
            return "array_policy" in names
    return False
