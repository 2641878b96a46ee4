"""Action masks, from the three places where Gymnasium envs keep them."""

import functools
import inspect
import logging
import marshal
import operator
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from tensordict import NestedKey

from rl_core import Composite, UsageError, convert, refuse
from rl_envs._gym.copies import Copies
from rl_envs._gym.layers import insert_under, layers, layers_by_copy
from rl_envs._gym.outcomes import reset_result
from rl_envs._gym.spaces import codec, entry_of, row_of
from rl_envs._gym.trials import random_steps

log = logging.getLogger("rl_envs")


def has_choices(space: spaces.Space[Any]) -> bool:
    """Whether the action is Discrete or MultiDiscrete, or has a part that is."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return any(map(has_choices, space.values() if isinstance(space, spaces.Dict) else space))
    return isinstance(space, spaces.Discrete | spaces.MultiDiscrete)


def in_observation(space: spaces.Space[Any]) -> bool:
    return isinstance(space, spaces.Dict) and "action_mask" in space.spaces


def in_method(env: Any) -> bool:
    """Whether an env, or the first of a vector env, has sb3-contrib's `action_masks()`."""
    if isinstance(env, gymnasium.Env):
        return env.has_wrapper_attr("action_masks")
    vector = env.unwrapped
    if isinstance(vector, gymnasium.vector.AsyncVectorEnv):
        return bool(vector.call("has_wrapper_attr", "action_masks")[0])
    return hasattr(vector, "envs") and in_method(vector.envs[0])


def in_info(env: Any) -> bool:
    """Whether an env or a vector env gives a mask in its info, which it is reset to find out.

    One that may give it only later is played at random for a while.
    """
    if "action_mask" in reset_result(env.reset())[1]:
        return True
    return may_be_in_info(env) and any("action_mask" in info for info, _ in random_steps(env))


def may_be_in_info(env: Any) -> bool:
    """Whether the code of any of its layers has the key, in a method or a function beside it.

    Stepping a simulator can be slow or have effects, so one that never names a mask is left alone.
    """
    found = layers_by_copy(env)[0] if isinstance(env, gymnasium.vector.VectorEnv) else layers(env)
    kinds = {x for layer in found for x in type(layer).__mro__} - {Copies}
    methods = [x for kind in kinds for x in vars(kind).values() if inspect.isfunction(x)]
    called = [x.__globals__.get(name) for x in methods for name in x.__code__.co_names]
    functions = [*methods, *filter(inspect.isfunction, called)]
    return any(b"action_mask" in marshal.dumps(x.__code__) for x in functions)


def keep_hidden_mask(env: gymnasium.Env[Any, Any]) -> None:
    """Where a wrapper takes the mask out of the observation, put it into the info."""
    if not in_observation(env.observation_space):
        wrappers = list(layers(env))[:-1]
        for wrapper in [x for x in wrappers if in_observation(x.env.observation_space)][:1]:
            insert_under(wrapper, _MaskInInfo)


class _MaskInInfo(gymnasium.Wrapper[Any, Any, Any, Any]):
    def reset(self, **options: Any) -> Any:
        observation, info = reset_result(self.env.reset(**options))
        return observation, {**info, "action_mask": observation["action_mask"]}

    def step(self, action: Any) -> Any:
        observation, *outcome, info = self.env.step(action)
        return observation, *outcome, {**info, "action_mask": observation["action_mask"]}


def refuse_unkept_mask(actions: spaces.Space[Any]) -> None:
    if has_choices(actions):
        refuse(
            "the env has given an action mask, which it did not when it was tried out; set "
            "env.action_mask to true to keep to it, or to false to ignore it"
        )
    else:
        refuse(
            f"the env gives an action mask, which actions in {actions} cannot keep to; make them "
            "Discrete or MultiDiscrete, or set env.action_mask = false"
        )


class ActionMasks:
    """The latest mask of each row of a vector env. `seen` says that it is known to give one."""

    def __init__(self, env: Any, batch: torch.Size, *, seen: bool) -> None:
        space = env.single_action_space
        self._converter = convert.ActionMasks(codec(space, torch.Size()).spec)
        if self._converter.spec is None:
            raise UsageError(f"action masks need Discrete or MultiDiscrete actions, not {space}")
        self.spec = self._converter.spec.batched(*batch)
        self._leaves = dict(Composite(action_mask=self.spec).leaves())
        self.allowed = self._convert(None, env.num_envs)
        """An array of rows for each part of the action that is a choice."""
        self._in_observation = in_observation(env.single_observation_space)
        self._in_method = in_method(env)
        self._unseen = not (seen or self._in_observation or self._in_method)

    def update(
        self,
        env: Any,
        observations: Any,
        info: dict[str, Any],
        rows: NDArray[np.bool_] | None = None,
    ) -> None:
        """Read the masks of `rows`, or of all. A row that gives none may take any action."""
        indices = range(env.num_envs) if rows is None else np.flatnonzero(rows).tolist()
        if self._in_observation:
            space = env.single_observation_space["action_mask"]
            batch = entry_of(observations, "action_mask")
            masks = [row_of(space, batch, index) for index in indices]
        else:
            if self._in_method:
                info = {"action_mask": env.unwrapped.call("action_masks")}
            elif hasattr(env.unwrapped, "action_masks"):
                info = {"action_mask": env.unwrapped.action_masks()}
            if self._unseen and "action_mask" not in info:
                log.warning(
                    "action_mask is true, but the env gave none at its first reset; any action is "
                    "allowed until it does"
                )
            masks = [_row_of_info(info, "action_mask", index) for index in indices]
        self._unseen = False
        for allowed, new in zip(self.allowed, self._convert(masks, len(masks)), strict=True):
            allowed[... if rows is None else rows] = new

    def entries(self, unmasked: NDArray[np.bool_] | None = None) -> dict[NestedKey, NDArray[Any]]:
        """The masks in new memory, by key. The rows in `unmasked` allow every action."""
        arrays = [allowed.copy() for allowed in self.allowed]
        if unmasked is not None:
            for array, every in zip(arrays, self._convert(None, 1), strict=True):
                array[unmasked] = every
        return {
            key if key[1:] else key[0]: array.reshape(spec.shape)
            for (key, spec), array in zip(self._leaves.items(), arrays, strict=True)
        }

    def _convert(self, masks: list[Any] | None, count: int) -> list[NDArray[np.bool_]]:
        tree = self._converter.to_array(masks, "the env's action_mask", batch=(count,))
        return [functools.reduce(operator.getitem, key[1:], tree) for key in self._leaves]


def _row_of_info(info: Mapping[str, Any], key: str, index: int) -> Any:
    """One row's entry of a merged info, or None if the flags under `_key` say it gave none."""
    if key not in info or (f"_{key}" in info and not info[f"_{key}"][index]):
        return None
    if isinstance(value := info[key], Mapping):
        flags = {f"_{name}" for name in value}
        return {name: _row_of_info(value, name, index) for name in value if name not in flags}
    return value[index]
