"""Plain Gymnasium envs, stepped in turn."""

from collections.abc import Sequence
from typing import Any

import gymnasium
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from rl_core import UsageError


class Copies(VectorEnv[Any, Any, Any]):
    """A `SyncVectorEnv` without autoreset, which leaves batches as lists and infos unmerged.

    Merging infos takes longer than a step of many envs does. Only `action_mask` is passed on.
    """

    def __init__(self, envs: Sequence[gymnasium.Env[Any, Any]]) -> None:
        self.envs, self.num_envs, first = list(envs), len(envs), envs[0]
        self.metadata = {**first.metadata, "autoreset_mode": AutoresetMode.DISABLED}
        self.single_observation_space = first.observation_space
        self.single_action_space = first.action_space
        self.observation_space = batch_space(first.observation_space, len(envs))
        self.action_space = batch_space(first.action_space, len(envs))
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise UsageError(f"the rows would share one {first}; each call must make a new env")
        for env in envs:
            if env.observation_space.shape != first.observation_space.shape:
                raise UsageError(f"the copies of {first} differ in their observation spaces")
        self._nested_observations, self._nested_actions = (
            isinstance(space, spaces.Dict | spaces.Tuple)
            for space in (first.observation_space, first.action_space)
        )
        self._rows: Sequence[Any] = [None] * len(envs)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        marked = options["reset_mask"].tolist() if options else [True] * self.num_envs
        rows: list[Any] = list(self._rows)
        infos: list[Any] = [{}] * self.num_envs
        for index, env in enumerate(self.envs):
            if marked[index]:
                rows[index], infos[index] = env.reset(seed=None if seed is None else seed + index)
        return self._batch(rows), _masks(infos)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        if self._nested_actions:
            actions = iterate(self.action_space, actions)
        steps = [env.step(action) for env, action in zip(self.envs, actions, strict=True)]
        rows, rewards, terminated, truncated, infos = zip(*steps, strict=True)
        return self._batch(rows), rewards, terminated, truncated, _masks(infos)

    def _batch(self, rows: Sequence[Any]) -> Any:
        self._rows, space = rows, self.single_observation_space
        if not self._nested_observations:
            return rows
        out: Any = create_empty_array(space, self.num_envs)
        return concatenate(space, rows, out)

    def call(self, name: str) -> tuple[Any, ...]:
        return tuple(env.get_wrapper_attr(name)() for env in self.envs)

    def render(self) -> Any:
        return (self.envs[0].render(),)

    def close_extras(self, **options: dict[str, Any] | None) -> None:
        for env in self.envs:
            env.close()


def _masks(infos: Sequence[Any]) -> dict[str, Any]:
    for info in infos:
        if info and "action_mask" in info:
            return {"action_mask": [x.get("action_mask") for x in infos]}
    return {}
