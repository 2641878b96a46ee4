"""Agents who win together, and their one reward."""

from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rl_core import UsageError, did_you_mean


class SideRewards:
    """Checks an env's sides, and gives each agent its side's reward: the mean over its agents.

    Args:
        sides: The agents of each side, each named once; or nothing, if they are not known.
        group_map: The agents of each team.
        device: Where the rewards are.
        individual_rewards: Each agent is paid for its own part, so an absent one counts with 0.
            If false, all are paid one reward, and the mean leaves the absent out. None takes
            that to be so, and raises an error once the rewards show otherwise where it matters.

    Attributes:
        sides: The agents of each side, in lists, for the env's attribute of that name.
        are_shared: Whether any side has several agents.
    """

    def __init__(
        self,
        sides: Mapping[str, Sequence[str]],
        group_map: Mapping[str, Sequence[str]],
        device: torch.device | str = "cpu",
        individual_rewards: bool | None = None,
    ) -> None:
        agents = [agent for team in group_map.values() for agent in team]
        _check(sides, agents)
        self.sides = {side: list(members) for side, members in sides.items()}
        self.are_shared = any(len(members) > 1 for members in sides.values())
        self._sizes = {team: len(members) for team, members in group_map.items()}
        side_of = {agent: i for i, members in enumerate(sides.values()) for agent in members}
        numbers = torch.tensor([side_of.get(agent, 0) for agent in agents], device=device)
        self._allies = numbers.unsqueeze(1) == numbers  # [agents, agents]
        self._individual, self._has_differed, self._has_lacked = individual_rewards, False, False

    def share(self, following: TensorDictBase, present: Tensor | None = None) -> None:
        """Replace each team's `reward` in the entries of `next`.

        If agents may be absent, `present` has a flag for each. The env then has no batch axis.
        """
        if not self.are_shared:
            return
        own = torch.cat([following[team, "reward"] for team in self._sizes], -2)
        counted = self._allies
        if present is not None and not self._individual:
            counted = counted & present
            if self._individual is None:
                self._check_paid_alike(own, counted & present.unsqueeze(1), present)
        shared = own.mT.where(counted, 0).sum(-1) / counted.sum(-1).clamp(min=1)
        by_team = shared.split([*self._sizes.values()], -1)
        for team, reward in zip(self._sizes, by_team, strict=True):
            following[team, "reward"] = reward.unsqueeze(-1)

    def _check_paid_alike(self, own: Tensor, pairs: Tensor, present: Tensor) -> None:
        self._has_differed |= bool((pairs & (own != own.T)).any())
        self._has_lacked |= bool((self._allies & ~present & (own != 0)).any())
        if self._has_differed and self._has_lacked:
            raise UsageError(
                "this env pays a side's agents unequally, and some are absent at times. If each is "
                "paid for its own part, set env.individual_rewards = true. If each is paid the "
                "side's reward, give or take, set it to false, which leaves the absent out"
            )


def _check(sides: Mapping[str, Sequence[str]], agents: Sequence[str]) -> None:
    for side, members in sides.items():
        if not side or "/" in side or not members:
            raise UsageError(f"sides cannot have a side {side!r} of {list(members)}")
        for agent in (agent for agent in members if agent not in agents):
            raise UsageError(f"sides names no agent {agent!r}. {did_you_mean(agent, agents)}")
    counts = Counter(agent for members in sides.values() for agent in members)
    for agent in (agent for agent in agents if sides and counts[agent] != 1):
        raise UsageError(f"sides must name {agent!r} once, not {counts[agent]} times")
