"""Plain Gymnasium envs, stepped in turn."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from rl_core import UsageError
from rl_envs._gym.infos import UNMERGED
from rl_envs._gym.outcomes import reset_result
from rl_envs._gym.spaces import row_of, unbatched


class Copies(VectorEnv[Any, Any, Any]):
    """A `SyncVectorEnv` without autoreset, which leaves rows as they are and infos unmerged.

    Merging infos takes longer than a step of many envs does.
    """

    _share_a_buffer = False

    def __init__(self, envs: Sequence[gymnasium.Env[Any, Any]]) -> None:
        self.envs, self.num_envs, first = list(envs), len(envs), envs[0]
        self.metadata = {**first.metadata, "autoreset_mode": AutoresetMode.DISABLED}
        self.single_observation_space = first.observation_space
        self.single_action_space = first.action_space
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise UsageError(f"the rows would share one {first}; each call must make a new env")
        for env in envs[1:]:
            for kind, alike in (
                ("observation_space", _read_alike(first.observation_space, env.observation_space)),
                ("action_space", first.action_space == env.action_space),
            ):
                if not alike:
                    raise UsageError(
                        f"the copies of {first} differ in their {kind.replace('_', ' ')}s: "
                        f"{getattr(first, kind)} and {getattr(env, kind)}"
                    )
        self._nested_observations, self._nested_actions = (
            isinstance(space, spaces.Dict | spaces.Tuple)
            for space in (first.observation_space, first.action_space)
        )
        self._rows: Sequence[Any] = [None] * len(envs)

    @functools.cached_property
    def observation_space(self) -> spaces.Space[Any]:  # type: ignore[override]
        """The batched space. It is made on demand, since it has the bounds of every row."""
        return batch_space(self.single_observation_space, self.num_envs)

    @functools.cached_property
    def action_space(self) -> spaces.Space[Any]:  # type: ignore[override]
        return batch_space(self.single_action_space, self.num_envs)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        marked = options["reset_mask"].tolist() if options else [True] * self.num_envs
        rows: list[Any] = list(self._rows)
        infos: list[Any] = [{}] * self.num_envs
        previous = None
        for index, env in enumerate(self.envs):
            if marked[index]:
                result = reset_result(env.reset(seed=None if seed is None else seed + index))
                arrays = _arrays_in(result[0]) + _arrays_in(result[1].get("action_mask"))
                if previous and any(map(np.may_share_memory, arrays, previous)):
                    self._share_a_buffer = True
                rows[index], infos[index] = _snapshot(*result)
                previous = arrays
        return self._batch(rows), _unmerged(infos)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        if self._nested_actions:
            actions = [row_of(self.single_action_space, actions, i) for i in range(self.num_envs)]
        step = _step_and_snapshot if self._share_a_buffer else None
        steps = [  # indexing an array is much faster than iterating over it
            step(env, actions[index]) if step else env.step(actions[index])
            for index, env in enumerate(self.envs)
        ]
        rows, rewards, terminated, truncated, infos = zip(*steps, strict=True)
        return self._batch(rows), rewards, terminated, truncated, _unmerged(infos)

    def _batch(self, rows: Sequence[Any]) -> Any:
        self._rows = rows
        return unbatched(rows) if self._nested_observations else rows

    def call(self, name: str) -> tuple[Any, ...]:
        return tuple(env.get_wrapper_attr(name)() for env in self.envs)

    def render(self) -> Any:
        return (self.envs[0].render(),)

    def close_extras(self, **options: dict[str, Any] | None) -> None:
        for env in self.envs:
            env.close()


def _read_alike(one: spaces.Space[Any], other: spaces.Space[Any]) -> bool:
    """Whether values of both spaces are converted in the same way. A Box's bounds play no part."""
    if isinstance(one, spaces.Dict) and isinstance(other, spaces.Dict):
        return {*one} == {*other} and all(_read_alike(one[key], other[key]) for key in one)
    if isinstance(one, spaces.Tuple) and isinstance(other, spaces.Tuple):
        return len(one) == len(other) and all(map(_read_alike, one, other))
    if isinstance(one, spaces.Box) and isinstance(other, spaces.Box):
        return one.shape == other.shape
    return one == other


def _arrays_in(value: object) -> list[Any]:
    if isinstance(value, np.ndarray):
        return [value]
    if value is None or not isinstance(value, Mapping | tuple):
        return []
    parts = value.values() if isinstance(value, Mapping) else value
    return [array for part in parts for array in _arrays_in(part)]


def _snapshot(observation: Any, info: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Copy an observation and its mask, in case all envs write theirs into one array."""
    masks = {"action_mask": _cloned(info["action_mask"])} if "action_mask" in info else {}
    return _cloned(observation), {**info, **masks}


def _cloned(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, Mapping):
        return {key: _cloned(part) for key, part in value.items()}
    return tuple(map(_cloned, value)) if isinstance(value, tuple) else value


def _step_and_snapshot(env: gymnasium.Env[Any, Any], action: Any) -> tuple[Any, ...]:
    observation, reward, terminated, truncated, info = env.step(action)
    observation, info = _snapshot(observation, info or {})
    return observation, reward, terminated, truncated, info


def _unmerged(infos: Sequence[Any]) -> dict[str, Any]:
    for info in infos:
        if info and "action_mask" in info:
            return {UNMERGED: infos, "action_mask": [(x or {}).get("action_mask") for x in infos]}
    return {UNMERGED: infos}
