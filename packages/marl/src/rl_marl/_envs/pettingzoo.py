"""PettingZoo's parallel envs, behind the env protocol."""

import importlib
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import TensorDict, TensorDictBase

import rl_core
from rl_core import (
    Composite,
    Env,
    Options,
    UsageError,
    checked,
    did_you_mean,
    import_extra,
)
from rl_marl._envs.pettingzoo_team import Team, converter
from rl_marl._envs.teams import GroupMap, teams


class PettingZooWrapper(Env):
    """Wraps a `pettingzoo.ParallelEnv`. It has no batch axis; `SerialEnv` batches it.

    Each team has `observation`, `mask` (false for an agent that is dead or not yet there) and, if
    the env gives them in its observations or its infos, `action_mask`. An agent's flags end its
    own trace; the root flags are set once no agent is left.

    Args:
        env: The env.
        group_map: Each team's agents. By default, agents whose names differ only in their number
            are a team.
        return_state: Give the env's global state as `state`, if it has one.
    """

    recipe_defaults: ClassVar[Mapping[str, Any]] = {"module": {"name": "multi-agent"}}

    def __init__(
        self, env: Any, *, group_map: GroupMap | None = None, return_state: bool = True
    ) -> None:
        self.pettingzoo_env, self.batch_size = env, torch.Size()
        self._seed: int | None = None
        self.render_fps = env.metadata.get("render_fps") or 30
        observations, infos = env.reset()
        ids = {str(agent): agent for agent in env.possible_agents}
        spaces = {name: (env.observation_space(x), env.action_space(x)) for name, x in ids.items()}
        self.group_map = teams(spaces, group_map)
        self.groups = list(self.group_map)
        masks = any("action_mask" in info for info in infos.values())
        self._teams = {
            team: Team([ids[name] for name in names], *spaces[names[0]], masks_in_info=masks)
            for team, names in self.group_map.items()
        }
        specs = {name: team.observation_spec for name, team in self._teams.items()}
        self._state = _state_converter(env) if return_state else None
        self.observation_spec = Composite(
            specs | ({"state": self._state.spec} if self._state else {})
        )
        self.action_spec = Composite({name: team.action_spec for name, team in self._teams.items()})
        self._latest = self._observe(observations, infos)

    def set_seed(self, seed: int) -> None:
        self._seed = seed

    def reset(self, td: TensorDictBase | None = None) -> TensorDictBase:
        if td is None or "_reset" not in td or td["_reset"].any():
            seed, self._seed = self._seed, None
            self._latest = self._observe(*self.pettingzoo_env.reset(seed=seed))
        return self._latest.copy()

    def step(self, td: TensorDictBase) -> TensorDictBase:
        env = self.pettingzoo_env
        acting = set(env.agents)
        if not acting:
            raise UsageError("the episode has ended; reset the env before the next step")
        actions = {}
        for name, team in self._teams.items():
            actions.update(team.actions(td[name, "action"]))
        observations, rewards, terminated, truncated, infos = env.step(
            {agent: actions[agent] for agent in env.agents}
        )
        self._latest = self._observe(observations, infos)
        following, left = self._latest.copy(), acting - set(env.agents)
        cut = {x for x in left if truncated.get(x) and not terminated.get(x)}
        for name, team in self._teams.items():
            reward = [[float(rewards.get(x, 0)) if x in acting else 0.0] for x in team.agents]
            following[name].set("reward", torch.tensor(reward))
            for key, ended in (("done", left), ("terminated", left - cut), ("truncated", cut)):
                following[name].set(key, team.flags(ended))
        over = not env.agents
        flags = {"done": over, "terminated": over and not cut, "truncated": over and bool(cut)}
        return td.set("next", following.update({k: torch.tensor([x]) for k, x in flags.items()}))

    def _observe(self, observations: Mapping[Any, Any], infos: Mapping[Any, Any]) -> TensorDictBase:
        alive = set(self.pettingzoo_env.agents)
        entries = {k: team.observe(observations, infos, alive) for k, team in self._teams.items()}
        if self._state:
            entries["state"] = self._state.to_torch(self.pettingzoo_env.state())
        return TensorDict(entries)

    def render(self) -> NDArray[np.uint8] | None:
        """An image, if the env was made with `render_mode="rgb_array"`."""
        return self.pettingzoo_env.render()

    def close(self) -> None:
        self.pettingzoo_env.close()


def _state_converter(env: Any) -> Any:
    try:
        space, _ = env.state_space, env.state()
    except (AttributeError, NotImplementedError):
        return None
    return converter(space, torch.Size())


class PettingZooEnv(PettingZooWrapper):
    """Any PettingZoo parallel environment, with an entry for each team. Other options go to it.

    Args:
        id: A module that has `parallel_env`, such as `mpe2.simple_spread_v4`; an id in
            PettingZoo's registry, such as `sisl/pursuit-v6`; or `module:name` of a class or
            function that makes one. From Python, also that class or function itself.
        group_map: Each team's agents. By default, agents whose names differ only in their number
            are a team.
        return_state: Give the env's global state as `state`, if it has one.
        render_mode: "rgb_array" makes `render` work.
    """

    @checked
    def __init__(
        self,
        id: str | Callable[..., Any],
        *,
        group_map: GroupMap | None = None,
        return_state: bool = True,
        render_mode: str | None = None,
        **kwargs: Any,
    ) -> None:
        import_extra("pettingzoo", "pettingzoo")
        make, raw = _find(id)
        if render_mode is not None:
            kwargs["render_mode"] = render_mode
        options = Options(raw)
        for name in kwargs:
            if name not in options and not options.open:
                known = {*options, *Options(PettingZooEnv), "num_envs"} - {name}
                raise UsageError(f"{id} has no option {name!r}. {did_you_mean(name, known)}")
        super().__init__(make(**kwargs), group_map=group_map, return_state=return_state)


def _find(id: str | Callable[..., Any]) -> tuple[Any, Any]:
    """What makes the env, and the class or function whose signature has its options."""
    if not isinstance(id, str) or ".py:" in id:
        make = rl_core.load("env", id) if isinstance(id, str) else id
        if not callable(make):
            raise UsageError(
                f"id must be a name, or a class or function that makes an env, not {id!r}"
            )
        return make, make
    if "/" in id:
        entry_point = _entry_point(id)
        if callable(entry_point):
            return entry_point, entry_point
        id = entry_point
    path, _, name = id.partition(":")
    if path.startswith("mpe2"):
        import_extra("mpe2", "mpe2")
    try:
        module = importlib.import_module(path)
    except (ImportError, ValueError) as error:
        package = path.rpartition(".")[0] or "mpe2"
        try:
            folders = importlib.import_module(package).__path__
        except (ImportError, AttributeError):
            folders = []
        near = [f"{package}.{found.name}" for found in pkgutil.iter_modules(folders)]
        hint = did_you_mean(path, near) if near and path not in near else ""
        raise UsageError(f"cannot import the env {id!r}: {error}. {hint}") from error
    make = getattr(module, name or "parallel_env", None)
    if make is None:
        raise UsageError(f"{path} has no {name or 'parallel_env'}, so it is not a parallel env")
    return make, getattr(module, "raw_env", make) if name in ("", "parallel_env") else make


def _entry_point(id: str) -> Any:
    if id.startswith("mpe/"):
        import_extra("mpe2", "mpe2")  # which registers its envs
    registry = importlib.import_module("pettingzoo").parallel_registry
    if id not in registry:
        raise UsageError(f"PettingZoo has no parallel env {id!r}. {did_you_mean(id, registry)}")
    return registry[id].entry_point
