"""Transforms of an episode's steps and rewards."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import torch
from annotated_types import Interval

from rl_core import Bounded, Composite, Spec, Unbounded, UsageError, checked
from rl_envs._transforms.transformed_env import Entries, Transform, device_of, under


def with_specs(spec: Composite, changes: Mapping[Any, Spec]) -> Composite:
    """A copy of `spec` with other or further leaves."""
    for key, leaf in changes.items():
        first, *rest = (key,) if isinstance(key, str) else key
        inner = with_specs(spec[first], {tuple(rest): leaf}) if rest else leaf
        spec = Composite({**dict(spec.items()), first: inner}, shape=spec.shape)
    return spec


class StepCounter(Transform):
    """Counts an episode's steps in `step_count`, and may truncate it.

    Args:
        max_steps: Truncate an episode after this many steps.
    """

    @checked
    def __init__(self, max_steps: Annotated[int, Interval(ge=1, le=2**62)] | None = None) -> None:
        self.max_steps = max_steps
        self.ends_episodes = max_steps is not None

    def transform_spec(self, spec: Composite, groups: Sequence[Any]) -> Composite:
        self._teams = [group for group in groups if group]
        shape, most = (*spec.shape, 1), self.max_steps or 2**62
        self._spec = Bounded(0, most, shape, dtype=torch.int64, device=device_of(spec))
        return with_specs(spec, {"step_count": self._spec})

    def reset(self, entries: Entries) -> Entries:
        return {"step_count": self._spec.zero()}

    def step(self, entries: Entries, before: Entries) -> Entries:
        count = before["step_count"] + 1
        written: Entries = {"step_count": count}
        if self.max_steps is None:
            return written
        if count.is_cpu and not torch.compiler.is_compiling() and int(count.max()) < self.max_steps:
            return written
        cut = count >= self.max_steps
        for flag in ("truncated", "done"):
            written[flag] = entries[flag] | cut
            for team in self._teams:  # an agent that has left keeps its own flags
                present = entries.get((team, "mask"), True)
                written[team, flag] = entries[team, flag] | (cut.unsqueeze(-2) & present)
        return written


class RewardSum(Transform):
    """Sums an episode's rewards so far in `episode_reward`, for each team if there are teams."""

    def transform_spec(self, spec: Composite, groups: Sequence[Any]) -> Composite:
        self._sums = {
            under(group, "episode_reward"): Unbounded(
                (*spec[group].shape, 1), device=device_of(spec)
            )
            for group in groups
        }
        self._rewards = [under(group, "reward") for group in groups]
        return with_specs(spec, self._sums)

    def reset(self, entries: Entries) -> Entries:
        return {key: spec.zero() for key, spec in self._sums.items()}

    def step(self, entries: Entries, before: Entries) -> Entries:
        return {
            key: before[key] + entries[reward].to(before[key].dtype)
            for key, reward in zip(self._sums, self._rewards, strict=True)
        }


class RewardClipping(Transform):
    """Clips the rewards that are learnt from.

    Args:
        clamp_min: The least reward.
        clamp_max: The greatest reward.
    """

    @checked
    def __init__(self, clamp_min: float | None = None, clamp_max: float | None = None) -> None:
        if clamp_min is None and clamp_max is None:
            raise UsageError("reward clipping needs clamp_min, clamp_max or both")
        if clamp_min is not None and clamp_max is not None and clamp_min > clamp_max:
            raise UsageError(f"clamp_min, {clamp_min}, is above clamp_max, {clamp_max}")
        self.clamp_min, self.clamp_max = clamp_min, clamp_max

    def transform_spec(self, spec: Composite, groups: Sequence[Any]) -> Composite:
        self._keys = [under(group, "reward") for group in groups]
        return spec

    def step(self, entries: Entries, before: Entries) -> Entries:
        return {key: entries[key].clamp(self.clamp_min, self.clamp_max) for key in self._keys}
