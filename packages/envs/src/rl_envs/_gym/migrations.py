"""Bringing the state that an earlier release saved of a Gymnasium env up to date."""

import io
import pickle
from typing import Any

from rl_envs._gym import copying

_MOVED_MODULES = {"rl_envs._copies": "rl_envs._gym.copies"}


def migrate(state: dict[str, Any]) -> dict[str, Any]:
    """The state with the entries that are saved today."""
    state = {"raw_rewards": False, "keys_of_goals": [], **state}
    if "allowed" in state:  # version 0.1.0 had one mask for the whole action
        state["masks"] = [state.pop("allowed")]
    return state


def unpickle_simulator(pickled: bytes) -> Any:
    loaded = _Unpickler(io.BytesIO(pickled)).load()
    copying.pickled(loaded)  # it raises for a simulator that lost its state when it was saved
    return loaded


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(_MOVED_MODULES.get(module, module), name)
