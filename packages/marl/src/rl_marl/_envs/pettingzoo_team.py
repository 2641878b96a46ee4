"""One team of a PettingZoo env: from dicts by agent to tensors with an agent axis, and back."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

import rl_core
from rl_core import Bounded, Categorical, Composite


class Team:
    def __init__(self, agents: list[Any], observed: Any, actions: Any, masks_in_info: bool) -> None:
        from gymnasium import spaces, vector

        self.agents, self._vector, size = agents, vector.utils, torch.Size([len(agents)])
        self._wrapped = isinstance(observed, spaces.Dict) and "action_mask" in observed.spaces
        if self._wrapped:
            rest = {key: part for key, part in observed.items() if key != "action_mask"}
            self._key = "observation" if list(rest) == ["observation"] else None
            observed = rest[self._key] if self._key else spaces.Dict(rest)
        self._observed, self._batched_actions = observed, vector.utils.batch_space(actions, size[0])
        self._observations, self._actions = converter(observed, size), converter(actions, size)
        self._absent = copy.deepcopy(observed).sample()  # only its form matters
        entries = {"observation": self._observations.spec, "mask": _flags(*size, 1)}
        choice = self._actions.spec
        self._choices = None
        if (self._wrapped or masks_in_info) and isinstance(choice, Categorical):
            self._choices = (*choice.shape, int(torch.as_tensor(choice.n).max()))
            entries["action_mask"] = _flags(*self._choices)
        self.observation_spec = Composite(entries, shape=size)
        self.action_spec = Composite(action=self._actions.spec, shape=size)

    def observe(
        self, observations: Mapping[Any, Any], infos: Mapping[Any, Any], alive: set[Any]
    ) -> TensorDictBase:
        rows = [
            self._unwrap(observations[x]) if x in observations else self._absent
            for x in self.agents
        ]
        out: Any = self._vector.create_empty_array(self._observed, len(rows))
        observation = self._observations.to_torch(
            self._vector.concatenate(self._observed, rows, out)
        )
        td = TensorDict(observation=observation, mask=self.flags(alive), batch_size=[len(rows)])
        if absent := [i for i, agent in enumerate(self.agents) if agent not in observations]:
            td["observation"][absent] = 0
        if self._choices:
            allowed = np.ones(self._choices, bool)
            for row, agent in zip(allowed, self.agents, strict=True):
                source = (observations if self._wrapped else infos).get(agent, {})
                if agent in alive and "action_mask" in source:
                    _fill(row, source["action_mask"])
            td["action_mask"] = torch.from_numpy(allowed)
        return td

    def _unwrap(self, observation: Any) -> Any:
        return observation[self._key] if self._wrapped and self._key else observation

    def actions(self, action: Any) -> dict[Any, Any]:
        each = self._vector.iterate(self._batched_actions, self._actions.to_gym(action))
        return dict(zip(self.agents, each, strict=True))

    def flags(self, agents: set[Any]) -> torch.Tensor:
        return torch.tensor([[agent in agents] for agent in self.agents])


def _fill(row: Any, mask: Any) -> None:
    """A MultiDiscrete's mask has a part for each choice, and the shorter ones are padded."""
    if row.ndim == 1:
        row[: len(mask)], row[len(mask) :] = mask, False
    else:
        for inner, part in zip(row, mask, strict=True):
            _fill(inner, part)


def _flags(*shape: int) -> Bounded:
    return Bounded(False, True, shape, dtype=torch.bool)


def converter(space: Any, batch: torch.Size) -> Any:
    return rl_core.load("converter", "gym-space")(space, batch)
