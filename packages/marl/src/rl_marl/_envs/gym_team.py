"""Gymnasium envs whose spaces are a tuple with a part for each agent."""

import math
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
from annotated_types import Interval

import rl_core
from rl_core import Options, UsageError, checked, convert, import_extra
from rl_marl._envs.ids import GYM_TEAM_LIBRARIES
from rl_marl._envs.pettingzoo import PettingZooWrapper
from rl_marl._envs.sides import Sides, own_sides
from rl_marl._envs.teams import GroupMap

# These libraries report their own time limit as a termination, from which nothing bootstraps.
_OWN_LIMITS = {"lbforaging": "_max_episode_steps", "rware": "max_steps"}


class GymTeamEnv(PettingZooWrapper):
    """A Gymnasium env with a tuple of agents, as lbforaging and rware are. Other options go to it.

    Its reward and its flags may each be one for all agents, or one for each. The agents are called
    `agent_0`, `agent_1` and so on. If there is one reward, all share it to the episode's end.

    Args:
        id: A registered id, such as `Foraging-5x5-2p-1f-v3`, or `file.py:Class`. From Python, also
            a class or function that makes the env.
        max_episode_steps: The step at which an episode is truncated.
        group_map: Each team's agents. By default, those with equal spaces are a team.
        sides: The agents of each side, who win together and share one reward. By default these are
            the env's own `sides`, if it has any.
        individual_rewards: Whether a side's agents are each paid for their own part, so that one
            who has left counts with 0 in their mean. By default, they are taken to get one reward.
        return_state: Give what the env's method `state()` returns as `state`, if it has one.
        action_mask: Whether to keep to an `action_mask` in the info, which has a part for each
            agent. By default, if the first info has one.
        info_keys: Entries of `info` to carry under each team's `info`. Each is one number, whose
            mean at episodes' ends is logged.
        render_mode: "rgb_array" makes `render` work.
    """

    @checked
    def __init__(
        self,
        id: str | Callable[..., Any],
        *,
        max_episode_steps: Annotated[int, Interval(ge=1)] | None = None,
        group_map: GroupMap | None = None,
        sides: Sides | None = None,
        individual_rewards: bool | None = None,
        return_state: bool | Literal["auto"] = "auto",
        action_mask: bool | None = None,
        info_keys: Sequence[str] = (),
        render_mode: str | None = None,
        **kwargs: Any,
    ) -> None:
        if render_mode is not None:
            kwargs["render_mode"] = render_mode
        env = _make(id, max_episode_steps, convert.copy_options(kwargs))
        super().__init__(
            _ByAgent(env),
            group_map=group_map,
            sides=own_sides(env.unwrapped) if sides is None else sides,
            individual_rewards=individual_rewards,
            return_state=return_state,
            action_mask=action_mask,
            info_keys=info_keys,
        )
        self.set_seed(secrets.randbits(32))

    def _simulator(self) -> Any:
        return self.pettingzoo_env.env


def _make(id: str | Callable[..., Any], limit: int | None, options: dict[str, Any]) -> Any:
    gymnasium = import_extra("gymnasium", "gymnasium")
    try:
        if not isinstance(id, str) or ".py:" in id:
            make = rl_core.load("env", id) if isinstance(id, str) else id
            if limit and "max_episode_steps" in Options(make):
                options["max_episode_steps"] = limit
            return _with_time_limit(make(**options), limit)
        if id.rpartition(":")[0] not in ("", *GYM_TEAM_LIBRARIES.values()):  # it is imported
            rl_core.require_trust(id)
        for library in (x for start, x in GYM_TEAM_LIBRARIES.items() if id.startswith(start)):
            import_extra(library, library)
        return _with_time_limit(gymnasium.make(id, disable_env_checker=True, **options), limit)
    except (gymnasium.error.Error, ModuleNotFoundError) as error:
        raise UsageError(f"cannot make the env {id!r}: {error}") from error
    except TypeError as error:
        if "unexpected keyword" not in str(error):
            raise
        raise UsageError(f"cannot make the env {id!r}: {error}") from error


def _with_time_limit(env: Any, limit: int | None) -> Any:
    """The env with `limit`, if there is one, in place of any of its own."""
    from gymnasium import Wrapper
    from gymnasium.wrappers import TimeLimit

    packages = {kind.__module__.partition(".")[0] for kind in type(env.unwrapped).__mro__}
    for name in (_OWN_LIMITS[x] for x in packages & _OWN_LIMITS.keys()):
        limit = limit or getattr(env.unwrapped, name)
        setattr(env.unwrapped, name, math.inf)
    if not limit:
        return env
    env = TimeLimit(env, limit)
    layer: Any = env
    while isinstance(layer, Wrapper):
        while isinstance(layer.env, TimeLimit):
            layer.env = layer.env.env
        layer = layer.env
    return env


class _ByAgent:
    """Gives such an env PettingZoo's parallel interface."""

    def __init__(self, env: Any) -> None:
        from gymnasium.spaces import Tuple

        observed, actions = env.observation_space, env.action_space
        tuples = isinstance(observed, Tuple) and isinstance(actions, Tuple)
        if not tuples or len(observed) != len(actions):
            raise UsageError(
                f"the env's spaces are {observed} and {actions}, and not two Tuples with a part "
                'for each agent. An env of one agent needs env.name = "gym".'
            )
        self.env, self.metadata, self._was_reset = env, env.metadata, False
        self.render, self.close = env.render, env.close
        self.agents = self.possible_agents = [f"agent_{index}" for index in range(len(actions))]

    def observation_space(self, agent: str) -> Any:
        return self.env.observation_space[self.agents.index(agent)]

    def action_space(self, agent: str) -> Any:
        return self.env.action_space[self.agents.index(agent)]

    def state(self) -> Any:
        state = getattr(self.env.unwrapped, "state", None)
        return state() if callable(state) else None

    @property
    def state_space(self) -> Any:
        return getattr(self.env.unwrapped, "state_space", None)

    def reset(self, seed: int | None = None) -> tuple[dict[str, Any], dict[str, Any]]:
        # The first reset only shows the env's form. lbforaging's next depends on it, so seed it.
        seed, self._was_reset = seed if self._was_reset else 0, True
        observations, info = self.env.reset(seed=seed)
        self._terminated = self._truncated = np.False_  # by agent, once the env has said
        return self._each(observations, "observation"), self._infos(info)

    def step(self, actions: Mapping[str, Any]) -> tuple[dict[str, Any], ...]:
        observations, *outcome, info = self.env.step(tuple(actions.values()))
        count, names = len(self.agents), ("reward", "terminated", "truncated")
        if not np.ndim(outcome[0]):
            outcome[1:] = self._ending_of_all(*outcome[1:])
        by_agent = [
            self._each(x if np.ndim(x) else [x] * count, name)
            for x, name in zip(outcome, names, strict=True)
        ]
        return self._each(observations, "observation"), *by_agent, self._infos(info)

    def _ending_of_all(self, terminated: Any, truncated: Any) -> tuple[bool, bool]:
        """Agents who are paid as one go on until the last has ended."""
        self._terminated = np.logical_or(self._terminated, terminated)
        self._truncated = np.logical_or(self._truncated, truncated)
        over = bool(np.all(self._terminated | self._truncated))
        return bool(np.all(self._terminated)), over and not np.all(self._terminated)

    def _each(self, values: Any, name: str) -> dict[str, Any]:
        if len(values) != len(self.agents):
            raise UsageError(
                f"the env's {name} has {len(values)} parts for {len(self.agents)} agents"
            )
        return dict(zip(self.agents, values, strict=True))

    def _infos(self, info: Mapping[str, Any]) -> dict[str, Any]:
        if "action_mask" not in info:
            return dict.fromkeys(self.agents, info)
        masks = self._each(info["action_mask"], "action_mask")
        return {agent: {**info, "action_mask": mask} for agent, mask in masks.items()}
