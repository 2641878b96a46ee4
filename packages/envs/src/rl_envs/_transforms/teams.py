"""Transforms for teams."""

from collections.abc import Sequence
from typing import Any, Literal

import torch

from rl_core import Composite, Env, UsageError, checked, refuse, sides_by_team
from rl_envs._transforms.transformed_env import Entries, Transform

_FLAGS = ("done", "terminated", "truncated")


class CommonReward(Transform):
    """Every agent of a team learns from the team's reward, until the whole episode ends.

    An agent that has left goes on as one that waits, with `acted` false, so that its last actions
    are credited with what the others earn later. Returns are still reported from the env's rewards.

    Args:
        reduction: How the agents' rewards make the team's.
    """

    @checked
    def __init__(self, reduction: Literal["sum", "mean"] = "sum") -> None:
        self.reduction = reduction

    def check_env(self, env: Env) -> None:
        for team, side in sides_by_team(env).items():
            if side.is_split:
                refuse(f"a common reward would mix the rewards of the sides in the team {team!r}")

    def transform_spec(self, spec: Composite, groups: Sequence[Any]) -> Composite:
        if not all(groups):
            raise UsageError("a common reward needs an env with teams")
        self._teams = list(groups)
        self._leaving = [team for team in groups if "mask" in spec[team]]
        entries: dict[str, Any] = dict(spec.items())
        for team in self._leaving:
            own = entries[team]
            entries[team] = Composite({**own, "acted": own["mask"]}, shape=own.shape)
        return Composite(entries, shape=spec.shape)

    def reset(self, entries: Entries) -> Entries:
        written: Entries = {}
        for team in self._leaving:
            present = entries[team, "mask"]
            written[team, "acted"] = entries.get((team, "acted"), present) & present
            written[team, "mask"] = torch.ones_like(present)
        return written

    def step(self, entries: Entries, before: Entries) -> Entries:
        written = self.reset(entries)
        for team in self._teams:
            reward = entries[team, "reward"]
            common = getattr(reward, self.reduction)(-2, keepdim=True)
            written[team, "reward"] = common.expand_as(reward).contiguous()
            for flag in _FLAGS:
                written[team, flag] = entries[flag].unsqueeze(-2).expand_as(reward).contiguous()
        return written
