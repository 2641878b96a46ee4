"""Action masks, from the three places where Gymnasium envs keep them."""

import logging
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import iterate
from numpy.typing import NDArray

from rl_core import Bounded, UsageError

log = logging.getLogger("rl_envs")


def has_choices(space: spaces.Space[Any]) -> bool:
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


class ActionMasks:
    """The latest mask of each row of a vector env, in `allowed`."""

    def __init__(self, env: Any, batch: torch.Size) -> None:
        space = env.single_action_space
        if not has_choices(space):
            raise UsageError(f"action masks need Discrete or MultiDiscrete actions, not {space}")
        counts = np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        self.valid = np.arange(counts.max()) < counts[..., None]  # shorter choices are padded
        self.allowed = np.stack([self.valid] * env.num_envs)
        self.spec = Bounded(0, 1, (*batch, *self.valid.shape), dtype=torch.bool)
        self._in_observation = in_observation(env.single_observation_space)
        self._in_method = in_method(env)
        self._unseen = not (self._in_observation or self._in_method)

    def update(
        self,
        env: Any,
        observations: Any,
        info: dict[str, Any],
        rows: NDArray[np.bool_] | None = None,
    ) -> None:
        """Read the masks of `rows`, or of all. A row that gives none may take any action."""
        if self._unseen and "action_mask" not in info:
            log.warning("action_mask is true, but the env gave none at its first reset")
        self._unseen = False
        masks: Any = info.get("action_mask", [None] * env.num_envs)
        if self._in_observation:
            masks = list(iterate(env.observation_space["action_mask"], observations["action_mask"]))
        elif self._in_method:
            masks = env.unwrapped.call("action_masks")
        given = info.get("_action_mask", [True] * env.num_envs)
        for index in range(env.num_envs) if rows is None else np.flatnonzero(rows):
            mask = masks[index] if given[index] else None
            self.allowed[index] = self.valid if mask is None else self._padded(mask)

    def _padded(self, mask: Any) -> Any:
        flat = np.concatenate([np.ravel(part) for part in mask]) if type(mask) is tuple else mask
        flat = np.ravel(flat)
        if flat.size == self.valid.size:
            return self.valid & (flat != 0).reshape(self.valid.shape)
        if flat.size != self.valid.sum():
            raise UsageError(
                f"the env's action mask has {flat.size} entries for {self.valid.sum()} choices; "
                "mend it, or set action_mask to false"
            )
        padded = self.valid.copy()
        padded[self.valid] = flat != 0
        return padded
