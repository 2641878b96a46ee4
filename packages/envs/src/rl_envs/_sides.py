"""Agents who win together, and their one reward."""

from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rl_core import UsageError, did_you_mean


class SideRewards:
    """For an env with teams: checks its sides, and gives each agent its side's reward.

    That is the mean over the side's agents. An env that has always paid them alike gives one reward
    for all, so the mean then leaves out those that are not there.

    Args:
        sides: The agents of each side, each named once; or nothing, if they are not known.
        group_map: The agents of each team.
        device: Where the rewards are.

    Attributes:
        sides: As lists, for the env's attribute of that name.
        are_shared: Whether any side has several agents.
    """

    def __init__(
        self,
        sides: Mapping[str, Sequence[str]],
        group_map: Mapping[str, Sequence[str]],
        device: torch.device | str = "cpu",
    ) -> None:
        agents = [agent for team in group_map.values() for agent in team]
        _check(sides, agents)
        self.sides = {side: list(members) for side, members in sides.items()}
        self.are_shared = any(len(members) > 1 for members in sides.values())
        self._sizes = {team: len(members) for team, members in group_map.items()}
        side_of = {agent: i for i, members in enumerate(sides.values()) for agent in members}
        numbers = torch.tensor([side_of.get(agent, 0) for agent in agents], device=device)
        self._allies = numbers.unsqueeze(1) == numbers  # [agents, agents]
        self._paid_alike = torch.ones_like(self._allies)

    def share(self, following: TensorDictBase, present: Tensor | None = None) -> None:
        """Replace each team's `reward` in the entries of `next`.

        If agents may be absent, `present` has a flag for each. The env then has no batch axis.
        """
        if not self.are_shared:
            return
        own = torch.cat([following[team, "reward"] for team in self._sizes], -2)
        counted = self._allies
        if present is not None:
            there = counted & present
            differs = (there & present.unsqueeze(1) & (own != own.T)).any(1)
            self._paid_alike &= ~(counted & differs).any(1, keepdim=True)
            counted = there.where(self._paid_alike, counted)
        shared = own.mT.where(counted, 0).sum(-1) / counted.sum(-1).clamp(min=1)
        for team, reward in zip(
            self._sizes, shared.split([*self._sizes.values()], -1), strict=True
        ):
            following[team, "reward"] = reward.unsqueeze(-1)


def _check(sides: Mapping[str, Sequence[str]], agents: Sequence[str]) -> None:
    for side, members in sides.items():
        if not side or "/" in side or not members:
            raise UsageError(f"sides cannot have a side {side!r} of {list(members)}")
        for agent in (agent for agent in members if agent not in agents):
            raise UsageError(f"sides names no agent {agent!r}. {did_you_mean(agent, agents)}")
    counts = Counter(agent for members in sides.values() for agent in members)
    for agent in (agent for agent in agents if sides and counts[agent] != 1):
        raise UsageError(f"sides must name {agent!r} once, not {counts[agent]} times")
