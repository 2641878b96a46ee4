"""When a vector env restarts its rows, and the last observation of a row that has restarted."""

import copy
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from rl_core import UsageError, refuse
from rl_envs._gym.spaces import is_unbatched, row_of, unbatched
from rl_envs._gym.trials import random_steps

# The names of Gymnasium, of its versions before 1.0, and of Stable-Baselines3.
_FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation")
_MOST_STEPS = 10_000


def declared_mode(own: object, metadata: Mapping[str, Any]) -> AutoresetMode | None:
    """The mode in an env's `autoreset_mode` or `metadata`, unless others share that `metadata`.

    Gymnasium 1.3 writes a mode into the one that plain envs inherit, and Atari into vector envs'.
    """
    if isinstance(own, AutoresetMode):
        return own
    given = None if metadata is gymnasium.Env.metadata else metadata.get("autoreset_mode")
    mode = None if given is None else AutoresetMode(given)
    may_be_anothers = metadata is VectorEnv.metadata and mode is not AutoresetMode.DISABLED
    return None if may_be_anothers else mode


def observed_mode(vector: VectorEnv[Any, Any, Any]) -> AutoresetMode:
    """Play at random until an episode ends. A final observation shows that it has restarted."""
    vector.reset()
    last = next((info for info, ended in random_steps(vector, _MOST_STEPS) if ended), {})
    # If no episode ended, this is a guess, and `check_next_step` goes on looking.
    return AutoresetMode.NEXT_STEP if final_in(last) is None else AutoresetMode.SAME_STEP


def check_next_step(vector: VectorEnv[Any, Any, Any], info: Mapping[str, Any], lost: Any) -> None:
    """Refuse an env that was wrongly guessed to spend a step on each restart.

    `lost` has the rewards of the steps that were taken for those.
    """
    if final_in(info) is not None or np.any(lost):
        refuse(
            f"{vector} restarts a row in the step that ends its episode; set its "
            'metadata["autoreset_mode"] to AutoresetMode.SAME_STEP and give info["final_obs"], or '
            'take the env "batched"'
        )


def protect_final_observations(vector: VectorEnv[Any, Any, Any]) -> None:
    """Have each env give a copy of its last observation, which its reset might write into."""
    if isinstance(inner := vector.unwrapped, SyncVectorEnv):
        inner.envs = [x if isinstance(x, _OwnFinal) else _OwnFinal(x) for x in inner.envs]


class _OwnFinal(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __getattr__(self, name: str) -> Any:  # the user may look into the vector env's `envs`
        return getattr(object.__getattribute__(self, "env"), name)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            observation = copy.deepcopy(observation)
        return observation, reward, terminated, truncated, info


def with_final(
    vector: VectorEnv[Any, Any, Any], latest: Any, info: Mapping[str, Any], ended: Any
) -> Any:
    """The latest observations, with the last of the old episode in each row that has ended."""
    if (final := final_in(info)) is None:
        raise UsageError(
            f"{vector} restarts rows in the same step, but its info has no 'final_obs'; "
            'the env "batched" does without one'
        )
    space = vector.single_observation_space
    rows = [row_of(space, final if x else latest, index) for index, x in enumerate(ended)]
    if isinstance(latest, np.ndarray) and not is_unbatched(latest):
        last = rows[ended.argmax()] if is_unbatched(final) else final
        if np.may_share_memory(last, latest):
            refuse(f"the 'final_obs' of {vector} is overwritten by its restart; give a copy")
    return unbatched(rows)


def final_in(info: Mapping[str, Any]) -> Any:
    """The last observations of the episodes that ended, or None if `info` has none."""
    return next((info[key] for key in _FINAL_KEYS if key in info), None)
