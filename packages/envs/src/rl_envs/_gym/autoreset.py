"""When a vector env restarts its rows, and the last observation of a row that has restarted."""

import contextlib
import copy
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from rl_core import UsageError, refuse
from rl_envs._gym.spaces import is_unbatched, row_of, unbatched

_FINAL_KEYS = ("final_obs", "final_observation")  # the second is from before Gymnasium 1.0
_MOST_STEPS = 10_000


def declared_mode(vector: VectorEnv[Any, Any, Any]) -> AutoresetMode | None:
    """Gymnasium's and Atari's vector envs write theirs into a `metadata` that others share."""
    if isinstance(own := getattr(vector.unwrapped, "autoreset_mode", None), AutoresetMode):
        return own
    given = vector.metadata.get("autoreset_mode")
    mode = None if given is None else AutoresetMode(given)
    may_be_anothers = vector.metadata is VectorEnv.metadata and mode is not AutoresetMode.DISABLED
    return None if may_be_anothers else mode


def observed_mode(vector: VectorEnv[Any, Any, Any]) -> AutoresetMode:
    """Play at random until an episode ends. A final observation shows that it has restarted."""
    # A move may be illegal, for example. `check_next_step` then goes on looking.
    with contextlib.suppress(Exception):
        actions = copy.deepcopy(vector.action_space)
        actions.seed(0)
        vector.reset()
        for _ in range(_MOST_STEPS):
            _, _, terminated, truncated, info = vector.step(actions.sample())
            if np.any(terminated) or np.any(truncated):
                same_step = _final(info) is not None
                return AutoresetMode.SAME_STEP if same_step else AutoresetMode.NEXT_STEP
    return AutoresetMode.NEXT_STEP


def check_next_step(vector: VectorEnv[Any, Any, Any], info: Mapping[str, Any], lost: Any) -> None:
    """For an env that was only taken to spend a step on each restart, and those steps' rewards."""
    if _final(info) is not None or np.any(lost):
        refuse(
            f"{vector} restarts a row in the step that ends its episode; set its "
            'metadata["autoreset_mode"] to AutoresetMode.SAME_STEP and give info["final_obs"], or '
            'take the env "batched"'
        )


def protect_final_observations(vector: VectorEnv[Any, Any, Any]) -> None:
    """Gymnasium keeps a copy's last observation as it is, and a reset may then write into that."""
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
    if (final := _final(info)) is None:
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


def _final(info: Mapping[str, Any]) -> Any:
    return next((info[key] for key in _FINAL_KEYS if key in info), None)
