"""Whether an env's step keeps to its specs."""

from collections.abc import Sequence

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rl_core import Categorical, Env, Unbounded, UsageError, convert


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
    for key, spec in env.observation_spec.leaves():
        if isinstance(spec, Categorical):
            for place in (key, ("next", *key)):
                convert.to_tensor(step[place], spec, f"the env's {'.'.join(place)!r}")
        if not torch.allclose(before[key], step[key], 0, 0, equal_nan=True):
            raise UsageError(
                f"{'.'.join(key)!r} was changed in place during a step, so the batch would hold "
                "the wrong one; the env must return a new tensor each time"
            )


def check_later_step(
    keys: Sequence[tuple[str, ...]], places: Sequence[Tensor], values: Sequence[Tensor]
) -> None:
    """Refuse a value that a copy to its place in the batch would broadcast or round."""
    for key, place, value in zip(keys, places, values, strict=True):
        if value.dtype is not place.dtype or value.shape != place.shape:
            name = f"the env's {'.'.join(key)!r}"
            if value.shape != place.shape:
                raise UsageError(
                    f"{name} has shape {list(value.shape)}, and had {list(place.shape)} at first"
                )
            convert.to_tensor(value, Unbounded(place.shape, dtype=place.dtype), name)
