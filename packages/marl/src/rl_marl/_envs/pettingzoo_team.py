"""One team of a PettingZoo env: from dicts by agent to tensors with an agent axis, and back."""

import copy
from collections.abc import Mapping, Set
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase

import rl_core
from rl_core import Bounded, Composite, UsageError, convert, refuse


class Team:
    """Agents that have the same spaces.

    Args:
        name: The team's name.
        agents: Their ids in the env.
        observed: One agent's observation space.
        actions: One agent's action space.
        masks_in_info: Whether the env's first infos had an `action_mask`.
        action_mask: Whether to give an action mask; by default, if the env offers one.
        may_wait: Whether an agent may wait though it has no action mask, as for its turn.
    """

    def __init__(
        self,
        name: str,
        agents: list[Any],
        observed: Any,
        actions: Any,
        *,
        masks_in_info: bool,
        action_mask: bool | None,
        may_wait: bool,
    ) -> None:
        from gymnasium import spaces, vector

        self.name, self.agents, size = name, agents, torch.Size([len(agents)])
        self._wrapped = isinstance(observed, spaces.Dict) and "action_mask" in observed.spaces
        if self._wrapped:
            rest = {key: part for key, part in observed.items() if key != "action_mask"}
            self._key = "observation" if list(rest) == ["observation"] else None
            observed = rest[self._key] if self._key else spaces.Dict(rest)
        self._batched_actions = vector.utils.batch_space(actions, size[0])
        self._observations, self._actions = converter(observed, size), converter(actions, size)
        self._absent = copy.deepcopy(observed).sample()  # only its form matters
        entries = {
            "observation": self._observations.spec,
            "mask": Bounded(False, True, (*size, 1), dtype=torch.bool),
        }
        self._watch_for_mask = action_mask is None
        if action_mask is None:
            offered = self._wrapped or masks_in_info
            action_mask = offered and convert.ActionMasks(self._actions.row_spec).spec is not None
        self._masks = convert.ActionMasks(self._actions.row_spec) if action_mask else None
        if self._masks and self._masks.spec is not None:
            entries["action_mask"] = self._masks.spec.batched(*size)
        self._waits = may_wait or "action_mask" in entries
        if self._waits:
            entries["acted"] = entries["mask"]
        self.observation_spec = Composite(entries, shape=size)
        self.action_spec = Composite(action=self._actions.spec, shape=size)

    def observe(
        self,
        observations: Mapping[Any, Any],
        infos: Mapping[Any, Any],
        alive: set[Any],
        waiting: Set[Any],
        moving: Set[Any],
        masked: Set[Any],
    ) -> TensorDictBase:
        """The team's entries. Only `moving` agents act, and only those in `masked` have a mask."""
        absent = [i for i, x in enumerate(self.agents) if x not in observations or x in waiting]
        for index in absent:
            if self.agents[index] in alive:
                raise UsageError(
                    f"the env gave no observation for its agent {self.agents[index]!r}"
                )
        rows = [self._unwrap(x, observations) for x in self.agents]
        observation = self._observations.from_rows(rows, f"the env's {self.name}.observation")
        present = self.flags(alive | waiting)
        td = TensorDict(observation=observation, mask=present, batch_size=[len(rows)])
        if absent:
            td["observation"][absent] = 0
        masks = [self._mask(x, observations, infos) if x in masked else None for x in self.agents]
        if self._masks:
            name = f"the env's {self.name}.action_mask"
            if (allowed := self._masks.to_array(masks, name, batch=(len(rows),))) is not None:
                td["action_mask"] = allowed
        elif self._watch_for_mask and any(mask is not None for mask in masks):
            refuse(
                f"the env gives the team {self.name!r} an action mask that it did not give at its "
                "first reset, or for actions that are no choices; set env.action_mask to true to "
                "keep to it, or to false to ignore it"
            )
        if self._waits:
            td["acted"] = self.flags(moving) & _allows_any(td)
        return td

    def _unwrap(self, agent: Any, observations: Mapping[Any, Any]) -> Any:
        observation = observations.get(agent, self._absent)
        if not self._wrapped or agent not in observations:
            return observation
        if not isinstance(observation, Mapping) or (self._key and self._key not in observation):
            raise UsageError(f"the env's observation for {agent!r} is not the Dict of its space")
        if self._key:
            return observation[self._key]
        return {key: part for key, part in observation.items() if key != "action_mask"}

    def _mask(self, agent: Any, observations: Mapping[Any, Any], infos: Mapping[Any, Any]) -> Any:
        if self._wrapped and "action_mask" in observations[agent]:
            return observations[agent]["action_mask"]
        info = infos.get(agent)
        return info.get("action_mask") if isinstance(info, Mapping) else None

    def actions(self, action: Any) -> dict[Any, Any]:
        from gymnasium.vector.utils import iterate

        each = iterate(self._batched_actions, self._actions.to_gym(action))
        return dict(zip(self.agents, each, strict=True))

    def flags(self, agents: Set[Any]) -> torch.Tensor:
        return torch.tensor([[agent in agents] for agent in self.agents])


def _allows_any(td: TensorDictBase) -> torch.Tensor | bool:
    masks = [x.flatten(1) for x in td.select("action_mask", strict=False).values(True, True)]
    return torch.cat(masks, 1).any(1, keepdim=True) if masks else True


def converter(space: Any, batch: torch.Size) -> Any:
    return rl_core.load("converter", "gym-space")(space, batch)
