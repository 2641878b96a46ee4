"""VMAS, the vectorised multi-agent simulator, behind the env protocol."""

import contextlib
import copy
import io
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from annotated_types import Interval
from numpy.typing import NDArray
from tensordict import TensorDict, TensorDictBase

import rl_core
from rl_core import (
    Bounded,
    Categorical,
    Composite,
    Env,
    Options,
    Spec,
    Unbounded,
    UsageError,
    checked,
    convert,
    did_you_mean,
    import_extra,
    optional,
)
from rl_marl._envs.ids import vmas_scenarios
from rl_marl._envs.limits import check_counts
from rl_marl._envs.sides import Sides, own_sides
from rl_marl._envs.teams import GroupMap, teams
from rl_marl._envs.vmas_randomness import Randomness

_NUMBER = Unbounded(1, dtype=torch.float32)
_FLAG = Unbounded(1, dtype=torch.bool)
_NO_ROOM = "It is taking many iterations to spawn"


class VmasEnv(Env):
    """Any VMAS scenario, with an entry for each team. Other options go to the scenario.

    Args:
        scenario: A scenario's name, or a `BaseScenario` of your own: the class, or one to copy.
        num_envs: How many worlds to simulate at once.
        max_steps: Truncate episodes after this many steps.
        continuous_actions: Forces, which are clipped to their range; or else discrete moves.
        group_map: Each team's agents. By default, agents whose names differ only in their number
            are a team, and a lone team of `agent_N` is called `agents`.
        sides: The agents of each side, who win together and share one reward. By default these are
            the scenario's own `sides`, if it has any.
        info_keys: Entries of each agent's info to carry under its team's `info`. Each is one
            number, whose mean at the agents' last steps is logged.
        device: Where to simulate.
    """

    recipe_fallbacks: ClassVar[Mapping[str, Any]] = {"module": {"name": "multi-agent"}}

    @checked
    def __init__(
        self,
        scenario: Any,
        *,
        num_envs: Annotated[int, Interval(ge=1, le=10**6)] = 64,
        max_steps: Annotated[int, Interval(ge=1, le=10**7)] | None = 100,
        continuous_actions: bool = True,
        group_map: GroupMap | None = None,
        sides: Sides | None = None,
        info_keys: Sequence[str] = (),
        device: torch.device | str = "cpu",
        **kwargs: Any,
    ) -> None:
        self.info_keys: Sequence[str] = tuple(info_keys)
        with contextlib.redirect_stderr(io.StringIO()):  # its import of gym prints a notice
            vmas = import_extra("vmas", "vmas")
        if isinstance(scenario, str) and ":" in scenario:
            scenario = rl_core.load("scenario", scenario)
        check_counts(kwargs if isinstance(scenario, str) else {"n_agents": kwargs.get("n_agents")})
        self._device = torch.device(device)
        self.set_seed(int(torch.randint(2**31, ())))
        with self._randomness.in_use(), _refusing_wrong_options(scenario, kwargs):
            self.vmas_env = vmas.make_env(
                # A scenario holds its world, so an env for evaluation must not share it.
                scenario() if isinstance(scenario, type) else copy.deepcopy(scenario),
                num_envs,
                device,
                continuous_actions,
                max_steps=max_steps,
                clamp_actions=True,
                terminated_truncated=True,
                **convert.copy_options(kwargs),
            )
        env = self.vmas_env
        names = [agent.name for agent in env.agents]
        spaces = {x: (env.observation_space[i], env.action_space[i]) for i, x in enumerate(names)}
        self.group_map = teams(spaces, group_map)
        if group_map is None and list(self.group_map) == ["agent"]:
            self.group_map = {"agents": self.group_map["agent"]}
        self._members = {
            t: [names.index(x) for x in agents] for t, agents in self.group_map.items()
        }
        self.groups, self.batch_size = list(self.group_map), torch.Size([num_envs])

        def spec_of_teams(key: str, each: Sequence[Any]) -> Composite:
            by_team = {
                team: Composite({key: _spec(each[members[0]], device)}).batched(len(members))
                for team, members in self._members.items()
            }
            return Composite(by_team).batched(num_envs)

        self.observation_spec = spec_of_teams("observation", env.observation_space)
        self.action_spec = spec_of_teams("action", env.action_space)
        self._observed = {  # one agent's spec, by team
            team: self.observation_spec[team, "observation"].unbatched(2) for team in self.groups
        }
        self._latest: TensorDictBase | None = None
        sides = own_sides(env.scenario) if sides is None else sides
        self.sides, self._side_rewards = dict(sides or {}), None
        if sides:
            share = rl_core.load("adapter", "side-rewards")
            self._side_rewards = share(sides, self.group_map, device)

    def set_seed(self, seed: int) -> None:
        self._randomness = Randomness(seed, self._device)

    def reset(self, td: TensorDictBase | None = None) -> TensorDictBase:
        marked = None if td is None else td.get("_reset", None)
        with self._randomness.in_use():
            if marked is None or self._latest is None or marked.all():
                self._latest = self._by_team(self.vmas_env.reset())
            else:
                for row in marked.flatten().nonzero().flatten().tolist():
                    self.vmas_env.reset_at(row, return_observations=False)
                # This observes every row again, and a scenario's observations may be noisy.
                (observations,) = self.vmas_env.get_from_scenario(True, False, False, False)
                fresh = self._by_team(observations)
                old = self._latest.select(*fresh.keys(True, True))
                self._latest = fresh.where(marked.flatten(), old)
        return self._latest.copy()

    def step(self, td: TensorDictBase) -> TensorDictBase:
        actions: dict[int, torch.Tensor] = {}
        for team, members in self._members.items():
            action, shape = td[team, "action"], self.action_spec[team, "action"].shape
            if action.shape != shape:
                raise UsageError(
                    f"'{team}.action' has shape {list(action.shape)}, expected {list(shape)}"
                )
            actions.update(zip(members, action.reshape(*shape[:2], -1).unbind(1), strict=True))
        with self._randomness.in_use():
            observations, rewards, terminated, truncated, infos = self.vmas_env.step(
                [actions[index] for index in sorted(actions)]
            )
        following = self._by_team(observations, rewards)
        if self._side_rewards:
            self._side_rewards.share(following)
        terminated = self._converted(terminated, _FLAG, "done")
        truncated = self._converted(truncated, _FLAG, "truncated")
        flags = {"terminated": terminated, "truncated": truncated, "done": terminated | truncated}
        for key, flag in flags.items():
            following.set(key, flag)
            for team, members in self._members.items():
                following[team].set(key, flag[:, None].repeat(1, len(members), 1))
        self._latest = following.copy()
        for key in self.info_keys:
            for team, members in self._members.items():
                columns = [self._info(infos[index], key) for index in members]
                following[team].set(("info", key), torch.stack(columns, 1))
        return td.set("next", following)

    def _info(self, info: Mapping[str, Any], key: str) -> torch.Tensor:
        if key not in info:
            return torch.full((*self.batch_size, 1), torch.nan, device=self._device)
        return self._converted(info[key], _NUMBER, f"info {key!r}")

    def set_attr(self, name: str, value: object) -> None:
        """Set an attribute of the scenario, or `max_steps`."""
        optional.Env(self.vmas_env if name == "max_steps" else self.vmas_env.scenario).set_attr(
            name, value.to(self._device) if isinstance(value, torch.Tensor) else value
        )

    def env_method(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of the scenario, which all the worlds share."""
        with self._randomness.in_use():
            return optional.Env(self.vmas_env.scenario).env_method(name, *args, **kwargs)

    def render(self) -> NDArray[np.uint8] | None:
        """An image of the first world. VMAS draws with OpenGL, which needs a display."""
        try:
            return self.vmas_env.render(mode="rgb_array")
        except Exception as error:  # pyglet has no one error for a missing display or library
            raise UsageError(
                f"VMAS cannot render: {error}. It needs OpenGL and a display, which xvfb-run gives."
            ) from error

    def _by_team(self, observations: list[Any], rewards: list[Any] | None = None) -> TensorDictBase:
        def stacked(team: str, key: str, values: list[Any], spec: Spec) -> torch.Tensor:
            each = [self._converted(values[i], spec, f"{team}.{key}") for i in self._members[team]]
            return torch.stack(each, 1)

        found = {}
        for team, members in self._members.items():
            own = {"observation": stacked(team, "observation", observations, self._observed[team])}
            if rewards is not None:
                own["reward"] = stacked(team, "reward", rewards, _NUMBER)
            found[team] = TensorDict(own, [*self.batch_size, len(members)])
        return TensorDict(found, self.batch_size)

    def _converted(self, value: object, spec: Spec, name: str) -> Any:
        return convert.to_tensor(value, spec, f"the scenario's {name}", batch=self.batch_size)


def _spec(space: Any, device: torch.device | str) -> Spec:
    """VMAS's spaces are the old gym's, so they are told apart by what they have."""
    if hasattr(space, "spaces"):
        return Composite({key: _spec(part, device) for key, part in space.spaces.items()})
    if hasattr(space, "n") or hasattr(space, "nvec"):
        return Categorical(space.nvec.tolist() if space.shape else int(space.n), device=device)
    if np.isinf(space.low).all():
        return Unbounded(space.shape, device=device)
    return Bounded(space.low, space.high, device=device)


@contextlib.contextmanager
def _refusing_wrong_options(scenario: Any, options: Mapping[str, Any]) -> Iterator[None]:
    """Refuse an unused option or a world with no room for an agent, of which VMAS only warns."""
    known = list(Options(VmasEnv))
    if isinstance(scenario, str):
        files = vmas_scenarios()
        if scenario not in files:
            raise UsageError(f"VMAS has no scenario {scenario!r}. {did_you_mean(scenario, files)}")
        source = files[scenario].read_text(encoding="utf-8")
        known += re.findall(r"kwargs\.(?:pop|get)\(\s*\"(\w+)", source)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Scenario kwargs")
            warnings.filterwarnings("error", _NO_ROOM)
            yield
    except UserWarning as warning:
        if str(warning).startswith(_NO_ROOM):
            raise UsageError(
                f"the scenario finds no room for its agents and objects with {dict(options)}; "
                "take fewer, or a larger world"
            ) from None
        name = next((name for name in options if repr(name) in str(warning)), str(warning))
        raise UsageError(
            f"the scenario has no option {name!r}. {did_you_mean(name, known)}"
        ) from None
