"""Tensor envs with teams."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rl_core import Bounded, Composite, Spec, Unbounded, UsageError, checked
from rl_envs._sides import SideRewards
from rl_envs._specs import on_device
from rl_envs._tensor.env import TensorEnv, mask_spec
from rl_envs._tensor.task import TensorTask

_FLAG = Bounded(False, True, 1, dtype=torch.bool)
_OF_ALL = ("terminated", "truncated", "done")


class TeamTask(TensorTask):
    """A `TensorTask` for teams, which `TensorTeamEnv` runs.

    Its two specs are a `Composite` with one agent's for each team. Its actions, observations,
    rewards and action masks are dicts by team, whose tensors have a first axis for the agents.
    `terminated` is one flag for all. An agent whose mask allows nothing waits, as for its turn.
    """

    group_map: Mapping[str, Sequence[str]]
    """The names of each team's agents."""
    sides: Mapping[str, Sequence[str]] = MappingProxyType({})
    """The agents of each side, who win together and share the mean of their rewards."""
    state_spec: Spec | None = None
    """That of `global_state`, if the task has one."""

    def global_state(self, state: Any) -> Any:
        """What a centralised critic or a mixer sees; by default, the state itself."""
        return state


class TensorTeamEnv(TensorEnv):
    """An env with teams that is written in torch. Other options go to its task.

    Args:
        id: A task: "simple_spread_v4", "simple_speaker_listener_v4", "simple_tag_v4" or
            "connect_four_v3" from rl-marl, or `file.py:Class` for a `TeamTask` of your own.
        sides: The agents of each side, who win together and share one reward. By default these are
            the task's; `{}` leaves them unknown.
        return_state: Give the task's global state as `state`, if it has one.
    """

    recipe_fallbacks: ClassVar[Mapping[str, Any]] = {"module": {"name": "multi-agent"}}
    task: Any
    _observation: Any
    _action: Any
    _for_teams = True

    @checked
    def __init__(
        self,
        id: str | Callable[..., TeamTask] | TeamTask,
        *,
        sides: Mapping[str, Sequence[str]] | None = None,
        return_state: bool = True,
        **options: Any,
    ) -> None:
        self._return_state = return_state
        super().__init__(id, **options)
        sides = self.task.sides if sides is None else sides
        self._side_rewards = SideRewards(sides, self.group_map, self.device)
        self.sides = self._side_rewards.sides

    def _make_specs(self, num_envs: int) -> None:
        task = self.task
        self.group_map = {team: list(agents) for team, agents in task.group_map.items()}
        self.groups, sizes = list(self.group_map), {k: len(x) for k, x in self.group_map.items()}
        for name, spec in (("observation", self._observation), ("action", self._action)):
            if not isinstance(spec, Composite) or spec.keys() != sizes.keys():
                raise UsageError(
                    f"the {name}_spec of {type(task).__name__} must be a Composite, with one "
                    f"agent's spec for each of the teams {self.groups}"
                )

        def for_all(one: Callable[[str], Spec]) -> Composite:
            each = {team: on_device(one(team), self.device) for team in sizes}
            return Composite({team: spec.batched(sizes[team]) for team, spec in each.items()})

        def seen(team: str) -> Composite:
            waits = task.action_mask is not None
            masks = {"action_mask": mask_spec(self._action[team]), "acted": _FLAG} if waits else {}
            return Composite({"observation": self._observation[team], **masks})

        specs: dict[str, Spec] = dict(for_all(seen).items())
        if self._return_state and task.state_spec is not None:
            specs["state"] = on_device(task.state_spec, self.device)
        self._of_one = Composite(specs)
        self.observation_spec = self._of_one.batched(num_envs)
        self.action_spec = for_all(lambda x: Composite(action=self._action[x])).batched(num_envs)
        if task.action_mask is not None:
            self._masks = for_all(lambda team: mask_spec(self._action[team]))
        self._rewards = for_all(lambda _: Unbounded((), dtype=torch.float32))
        self._observation, self._action = (
            for_all(spec.__getitem__) for spec in (self._observation, self._action)
        )

    def step(self, td: TensorDictBase) -> TensorDictBase:
        td = super().step(td)
        self._side_rewards.share(td["next"])
        return td

    def _actions(self, td: TensorDictBase) -> Any:
        return {team: td[team, "action"] for team in self.groups}

    def _observe(self, state: Any) -> dict[str, Any]:
        observed = self._fitted(self._observation, self.task.observe(state), "observation")
        seen: dict[Any, Any] = {team: {"observation": observed[team]} for team in self.groups}
        if self.task.action_mask is not None:
            masks = self._fitted(self._masks, self.task.action_mask(state), "action_mask")
            for team, mask in masks.items():
                seen[team] |= {"action_mask": mask, "acted": mask.flatten(1).any(1, keepdim=True)}
        if "state" in self._of_one:
            whole = self.task.global_state(state)
            seen["state"] = self._fitted(self._of_one["state"], whole, "global_state")
        return seen

    def _add_reward(self, seen: dict[str, Any], reward: Any) -> None:
        for team, own in self._fitted(self._rewards, reward, "reward").items():
            seen[team]["reward"] = own.unsqueeze(-1)

    def _entries(self, seen: dict[str, Any]) -> TensorDictBase:
        info = seen.pop("info", {})
        for team, agents in self.group_map.items():
            own = seen[team] | {x: _for_each(seen[x], len(agents)) for x in _OF_ALL if x in seen}
            if info:
                own["info"] = {key: _for_each(x, len(agents)) for key, x in info.items()}
            seen[team] = TensorDict(own, (*self.batch_size, len(agents)))
        return TensorDict(seen, self.batch_size)


def _for_each(value: Tensor, agents: int) -> Tensor:
    return value.unsqueeze(1).repeat(1, agents, 1)
