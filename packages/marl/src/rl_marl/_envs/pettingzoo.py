"""PettingZoo's envs, behind the env protocol."""

import functools
import importlib
import inspect
import itertools
import logging
import pkgutil
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import TensorDict, TensorDictBase

import rl_core
from rl_core import (
    Composite,
    Env,
    Options,
    Unbounded,
    UsageError,
    checked,
    convert,
    did_you_mean,
    import_extra,
    optional,
)
from rl_marl._envs.limits import check_counts
from rl_marl._envs.pettingzoo_state import state_converter
from rl_marl._envs.pettingzoo_team import Team
from rl_marl._envs.sides import HeldInfos, Sides, known_sides, own_sides
from rl_marl._envs.teams import GroupMap, teams
from rl_marl._envs.turns import Turns

_REWARD = Unbounded((), dtype=torch.float32)
_YES = torch.tensor(True)
_FLAG = Unbounded((), dtype=torch.bool)


class PettingZooWrapper(Env):
    """Wraps a PettingZoo env, parallel or turn-based. It has no batch axis; `SerialEnv` batches it.

    Each team has `observation`, `mask` (false for an agent that is dead or not yet there) and, if
    the env gives them in its observations or its infos, `action_mask`. An agent's flags end its
    own trace, even if it stays in the env's `agents`; the root flags are set once no agent is left.
    `acted` is false for an agent that waits: for its turn, or with a mask that allows nothing.
    One that leaves a side also waits until the last has left, and so shares what the others earn.

    Args:
        env: The env.
        group_map: Each team's agents. By default, agents whose names differ only in their number
            are a team.
        sides: The agents of each side, who win together and share one reward. By default these are
            the env's own `sides`, or those of an MPE or classic game; `{}` leaves them unknown.
        individual_rewards: Whether a side's agents are each paid for their own part, so that one
            who has left counts with 0 in their mean. By default, they are taken to get one reward.
        return_state: Give the env's global state as `state`, if it has one. True gives only a
            state that has a `state_space`.
        action_mask: Whether to give an `action_mask`. By default, if the env has that key in its
            first infos or in the agents' Dict observations. True also takes later ones.
        info_keys: Entries of each agent's info to carry under its team's `info`. Each is one
            number, whose mean at the agents' last steps is logged.
    """

    recipe_fallbacks: ClassVar[Mapping[str, Any]] = {"module": {"name": "multi-agent"}}

    @checked
    def __init__(
        self,
        env: Any,
        *,
        group_map: GroupMap | None = None,
        sides: Sides | None = None,
        individual_rewards: bool | None = None,
        return_state: bool | Literal["auto"] = "auto",
        action_mask: bool | None = None,
        info_keys: Sequence[str] = (),
    ) -> None:
        self.info_keys: Sequence[str] = tuple(info_keys)
        env = Turns(env) if hasattr(type(env), "agent_iter") else env
        self.pettingzoo_env: Any = env
        self.batch_size = torch.Size()
        self._seed: int | None = None
        self._finished: set[Any] = set()  # agents whose episode is over, but which are still listed
        self.render_fps = env.metadata.get("render_fps") or 30
        observations, infos = _dicts(env.reset(), "reset", "observations", "infos")
        ids = {str(agent): agent for agent in env.possible_agents}
        spaces = {name: (env.observation_space(x), env.action_space(x)) for name, x in ids.items()}
        self.group_map = teams(spaces, group_map)
        self.groups = list(self.group_map)
        self._known = set(ids.values())
        game = getattr(env, "unwrapped", env)
        sides = own_sides(game) if sides is None else sides
        given = known_sides(game, [*ids]) if sides is None else sides
        share = rl_core.load("adapter", "side-rewards")
        self._side_rewards = share(given, self.group_map, individual_rewards=individual_rewards)
        self.sides = self._side_rewards.sides
        # The known games' agents never leave early, so they need not be able to wait.
        self._allies = [{ids[x] for x in side} for side in (sides or {}).values() if side[1:]]
        self._waiting: set[Any] = set()  # agents that have left a side which plays on
        self._infos = HeldInfos()
        masks = any(isinstance(x, Mapping) and "action_mask" in x for x in infos.values())
        self._teams = {
            team: Team(
                team,
                [ids[name] for name in names],
                *spaces[names[0]],
                masks_in_info=masks,
                action_mask=action_mask,
                may_wait=isinstance(env, Turns) or bool(self._allies),
            )
            for team, names in self.group_map.items()
        }
        specs = {name: team.observation_spec for name, team in self._teams.items()}
        self._state = state_converter(env, infer=return_state == "auto") if return_state else None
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
            result = self.pettingzoo_env.reset(seed=seed)
            self._finished, self._waiting, self._infos = set(), set(), HeldInfos()
            self._latest = self._observe(*_dicts(result, "reset", "observations", "infos"))
        return self._latest.copy()

    def step(self, td: TensorDictBase) -> TensorDictBase:
        env = self.pettingzoo_env
        acting = self._alive()
        if not acting:
            raise UsageError("the episode has ended; reset the env before the next step")
        actions = {}
        for name, team in self._teams.items():
            actions.update(team.actions(td[name, "action"]))
        result = env.step({agent: actions[agent] for agent in env.agents})
        observations, rewards, *flagged, infos = _dicts(
            result, "step", "observations", "rewards", "terminations", "truncations", "infos"
        )
        terminated, truncated = map(self._flagged, flagged, ("termination", "truncation"))
        self._finished = (self._finished | terminated | truncated) & set(env.agents)
        alive = self._alive()
        left = acting - alive
        cut = (left & truncated) - terminated
        paid = acting | {x for x in self._waiting if np.any(rewards.get(x, 0))}
        ends = self._endings(left, cut)
        self._latest = self._observe(observations, infos, cut=cut)
        if cut and not any(self._latest.get((x, "acted"), _YES).any() for x in self._teams):
            # The env has emptied its masks, as many do at an episode's end.
            self._latest = self._observe(observations, infos, cut=cut, masked=alive)
        following = self._latest.copy()
        if (unknown := rewards.keys() - self._known) and acting - rewards.keys():
            raise UsageError(
                f"the env's rewards have the key {unknown.pop()!r}, which is not in its "
                f"possible_agents, and none for {(acting - rewards.keys()).pop()!r}"
            )
        if any(np.any(rewards.get(agent, 0)) for agent in self._known - paid):
            _warn_of_lost_reward()
        for name, team in self._teams.items():
            rows = [rewards.get(x, 0.0) if x in paid else 0.0 for x in team.agents]
            reward = convert.to_array(rows, _REWARD, f"the env's {name}.reward", batch=(len(rows),))
            following[name].set("reward", torch.from_numpy(reward[:, None]))
            for key, ended in ends.items():
                following[name].set(key, team.flags(ended))
            for key in self.info_keys:
                column = self._infos.column(infos, key, team.agents, self._waiting)
                following[name].set(("info", key), torch.from_numpy(column))
        if self._side_rewards.are_shared:
            present = torch.cat([team.flags(paid)[:, 0] for team in self._teams.values()])
            self._side_rewards.share(following, present)
        over = not alive
        flags = {"done": over, "terminated": over and not cut, "truncated": over and bool(cut)}
        return td.set("next", following.update({k: torch.tensor([x]) for k, x in flags.items()}))

    def _endings(self, left: Set[Any], cut: Set[Any]) -> dict[str, Set[Any]]:
        """The agents whose own trace ends in this step, by flag."""
        alive = self._alive()
        self._waiting -= alive
        for side in self._allies:
            if side & alive:
                self._waiting |= side & left
                left, cut = left - side, cut - side
            else:
                ending = side & (left | self._waiting)
                self._waiting -= side
                left, cut = left | ending, cut | ending if side & cut else cut
        return {"done": left, "terminated": left - cut, "truncated": cut}

    def _alive(self) -> set[Any]:
        return set(self.pettingzoo_env.agents) - self._finished

    def _flagged(self, flags: Mapping[Any, Any], name: str) -> set[Any]:
        agents = [agent for agent in flags if agent in self._known]
        rows = [flags[agent] for agent in agents]
        values = convert.to_array(rows, _FLAG, f"the env's {name}", batch=(len(rows),))
        return set(itertools.compress(agents, values))

    def _observe(
        self,
        observations: Mapping[Any, Any],
        infos: Mapping[Any, Any],
        *,
        cut: Set[Any] = frozenset(),
        masked: Set[Any] | None = None,
    ) -> TensorDictBase:
        """The entries of every team, and the state.

        Args:
            observations: The env's, by agent.
            infos: The env's, by agent.
            cut: The agents whose time has just run out. They are valued as if they went on.
            masked: The agents whose action masks count; by default, the living and those in `cut`.
        """
        alive = self._alive()
        if unknown := alive - self._known:
            raise UsageError(f"the env's agent {unknown.pop()!r} is not in its possible_agents")
        env = self.pettingzoo_env
        seen = alive | ((cut - self._waiting) & observations.keys())
        moving = alive & {env.agent_selection} if isinstance(env, Turns) else seen
        masked = seen if masked is None else masked
        entries = {
            name: team.observe(observations, infos, alive, self._waiting, moving, masked)
            for name, team in self._teams.items()
        }
        if self._state:
            entries["state"] = self._state.from_rows([env.state()], "the env's state")
        return TensorDict(entries)

    def set_attr(self, name: str, value: object) -> None:
        """Set an attribute of the outermost wrapper that has it, or of the env."""
        self._owner(name).set_attr(name, value)

    def env_method(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of the outermost wrapper that has it, or of the env."""
        return self._owner(name).env_method(name, *args, **kwargs)

    def _simulator(self) -> Any:
        return self.pettingzoo_env

    def _owner(self, name: str) -> optional.Env:
        env = self._simulator()
        core = getattr(env, "unwrapped", env)
        while env is not core and inspect.getattr_static(env, name, env) is env:
            env = vars(env).get("aec_env") or vars(env).get("env") or core
        return optional.Env(env)

    def render(self) -> NDArray[np.uint8] | None:
        """An image, if the env was made with `render_mode="rgb_array"`."""
        return self.pettingzoo_env.render()

    def close(self) -> None:
        self.pettingzoo_env.close()


@functools.cache
def _warn_of_lost_reward() -> None:
    logging.getLogger("rl_marl").warning(
        "the env rewards an agent that has left or has not yet acted, which counts for nothing; "
        "to credit it, keep the agent in the game with an action mask that allows nothing"
    )


def _dicts(result: Any, method: str, *names: str) -> list[Mapping[Any, Any]]:
    """What `method` returned, which must be a dict by agent for each of `names`."""
    whole = isinstance(result, tuple | list) and len(result) == len(names)
    if not whole or not all(isinstance(part, Mapping) for part in result):
        raise UsageError(
            f"the env's {method} must return ({', '.join(names)}), each a dict by agent, "
            f"not {reprlib.repr(result)}"
        )
    return list(result)


class PettingZooEnv(PettingZooWrapper):
    """Any PettingZoo environment, with an entry for each team. Other options go to it.

    Args:
        id: An id in PettingZoo's registry, such as `sisl/pursuit-v6` or `classic/tictactoe-v3`;
            a module that has `parallel_env` or `env`, such as `mpe2.simple_spread_v4`; or
            `module:name` of a class or function that makes one. From Python, also that class or
            function itself. A game's parallel form is taken where it has one.
        group_map: Each team's agents. By default, agents whose names differ only in their number
            are a team.
        sides: The agents of each side, who win together and share one reward. By default these are
            the env's own `sides`, or those of an MPE or classic game; `{}` leaves them unknown.
        individual_rewards: Whether a side's agents are each paid for their own part, so that one
            who has left counts with 0 in their mean. By default, they are taken to get one reward.
        return_state: Give the env's global state as `state`, if it has one. True gives only a
            state that has a `state_space`.
        action_mask: Whether to give an `action_mask`. By default, if the env has that key in its
            first infos or in the agents' Dict observations. True also takes later ones.
        info_keys: Entries of each agent's info to carry under its team's `info`. Each is one
            number, whose mean at the agents' last steps is logged.
        render_mode: "rgb_array" makes `render` work.
    """

    @checked
    def __init__(
        self,
        id: str | Callable[..., Any],
        *,
        group_map: GroupMap | None = None,
        sides: Sides | None = None,
        individual_rewards: bool | None = None,
        return_state: bool | Literal["auto"] = "auto",
        action_mask: bool | None = None,
        info_keys: Sequence[str] = (),
        render_mode: str | None = None,
        **kwargs: Any,
    ) -> None:
        if isinstance(id, str) and id.startswith(("mpe/", "mpe2")):
            import_extra("mpe2", "mpe2")  # which brings PettingZoo, and registers its envs there
        import_extra("pettingzoo", "pettingzoo")
        source, registered = _registered(id)
        make, raw = _find(source)
        if render_mode is not None:
            kwargs["render_mode"] = render_mode
        options = Options(raw)
        for name in kwargs:
            if name not in options and not options.open:
                known = {*options, *Options(PettingZooEnv), "num_envs"} - {name}
                raise UsageError(f"{id} has no option {name!r}. {did_you_mean(name, known)}")
        kwargs |= {k: None for k, x in kwargs.items() if k in options and options[k].means_none(x)}
        if getattr(raw, "__module__", "").partition(".")[0] in ("mpe2", "pettingzoo"):
            check_counts(registered | kwargs)
        super().__init__(
            make(**convert.copy_options(registered | kwargs)),
            group_map=group_map,
            sides=sides,
            individual_rewards=individual_rewards,
            return_state=return_state,
            info_keys=info_keys,
            action_mask=action_mask,
        )


def _registered(id: str | Callable[..., Any]) -> tuple[str | Callable[..., Any], dict[str, Any]]:
    """The entry point and the options of an id in PettingZoo's registry; any other id as it is."""
    if not isinstance(id, str) or ".py:" in id:
        return id, {}
    pettingzoo = importlib.import_module("pettingzoo")
    registry = {**pettingzoo.aec_registry, **pettingzoo.parallel_registry}
    if id not in registry:
        if "/" in id:
            raise UsageError(f"PettingZoo has no env {id!r}. {did_you_mean(id, registry)}")
        return id, {}
    spec = registry[id]
    limit = {} if spec.max_cycles in (None, -1) else {"max_cycles": spec.max_cycles}
    return spec.entry_point, limit | spec.kwargs


def _find(id: str | Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """What makes the env, and the class or function whose signature has its options."""
    if not isinstance(id, str) or ".py:" in id:
        make = rl_core.load("env", id) if isinstance(id, str) else id
        if not callable(make):
            raise UsageError(
                f"id must be a name, or a class or function that makes an env, not {id!r}"
            )
        return make, make
    path, _, name = id.partition(":")
    if not re.fullmatch(r"(pettingzoo|mpe2)\.[\w.]+_v\d+", id):
        rl_core.require_trust(id)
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
        if path in near and package.startswith("pettingzoo."):  # it is there, but needs an extra
            hint = f"Run: pip install 'pettingzoo[{package.split('.')[1]}]'"
        raise UsageError(f"cannot import the env {id!r}: {error}. {hint}") from error
    usual = ("parallel_env", "env")
    names = [x for x in ([name] if name else usual) if callable(getattr(module, x, None))]
    if not names:
        raise UsageError(f"{path} has no {name or ' or '.join(usual)}, so it is not such an env")
    make = getattr(module, names[0])
    return make, getattr(module, "raw_env", make) if names[0] in usual else make
