"""Whether an env's step keeps to its specs."""

import torch
from tensordict import TensorDictBase

from rl_core import Env, UsageError


def check_step(env: Env, before: TensorDictBase, step: TensorDictBase) -> None:
    """Later steps are copied into this one's layout, which would hide a wrong shape or dtype."""
    wanted = {}
    for key, spec in env.observation_spec.leaves():
        wanted[key] = wanted["next", *key] = (spec.shape, spec.dtype)
    for group in dict.fromkeys([(), *env.groups]):
        shape = torch.Size([*env.observation_spec[group].shape, 1])
        path = ("next", group) if group else ("next",)
        wanted |= {
            (*path, flag): (shape, torch.bool) for flag in ("done", "terminated", "truncated")
        }
        if group in env.groups:
            wanted[*path, "reward"] = (shape, None)
    for key, (shape, dtype) in wanted.items():
        value = step.get(key, None)
        if value is None:
            raise UsageError(f"the env's step has no entry {'.'.join(key)!r}")
        if value.shape != shape or not (
            value.dtype == dtype if dtype else value.is_floating_point()
        ):
            raise UsageError(
                f"the env's {'.'.join(key)!r} is {value.dtype} of shape {list(value.shape)}, "
                f"expected {dtype or 'floating point'} of shape {list(shape)}"
            )
    for key, _ in env.observation_spec.leaves():
        if not torch.allclose(before[key], step[key], 0, 0, equal_nan=True):
            raise UsageError(
                f"{'.'.join(key)!r} was changed in place during a step, so the batch would hold "
                "the wrong one; the env must return a new tensor each time"
            )
