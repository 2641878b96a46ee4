"""Copying and pickling simulators, some of which would lose their state without a word.

MuJoCo's, Box2D's and Atari's envs are an `EzPickle`, which keeps only the constructor's arguments.
"""

import copy
import io
import pickle
from typing import Any

import cloudpickle
import gymnasium
from gymnasium.utils import EzPickle
from gymnasium.vector import AsyncVectorEnv

from rl_core import convert, refuse


class _Lossy(Exception):
    pass


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, EzPickle | AsyncVectorEnv):
            raise _Lossy(f"a pickle does not hold the state of a {type(value).__name__}")
        return NotImplemented


class _CloudPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        _Pickler.reducer_override(self, value)
        return super().reducer_override(value)


def pickled(value: object) -> bytes:
    """Pickle `value`. It raises if a simulator at any depth would lose its state."""
    try:
        _Pickler(file := io.BytesIO()).dump(value)
    except (pickle.PicklingError, AttributeError):  # a lambda or a local class has no name to go by
        _CloudPickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


class Copier:
    """Makes copies of an env, each of which draws its own random numbers."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        self.env, self.made = env, 0

    def copy(self) -> gymnasium.Env[Any, Any]:
        memo: dict[int, Any] = {}
        env = copy.deepcopy(self.env, memo)
        for original in (x for x in memo.get(id(memo), ()) if isinstance(x, EzPickle)):
            _take_over_settings(original, memo[id(original)])
        convert.reseed_generators(env, self.made)
        self.made += 1
        return env


def _take_over_settings(original: Any, rebuilt: Any) -> None:
    """Copy what was changed since `original` was made, which its constructor does not repeat."""
    plain = bool | int | float | str
    vars(rebuilt).update({k: x for k, x in vars(original).items() if isinstance(x, plain)})
    if pickle.dumps(vars(original).get("model")) != pickle.dumps(vars(rebuilt).get("model")):
        refuse(
            f"the model of this {type(original).__name__} was changed after it was made, and its "
            "copies would lack that; give a function that makes the env and changes it"
        )
