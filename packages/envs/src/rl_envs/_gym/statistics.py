"""The running statistics that wrappers keep, for a run to save and to hand on to evaluation.

Such a wrapper has a `mean`, a `var` and a `count`, itself or in an attribute, as Gymnasium's
`NormalizeObservation` has in `obs_rms`. Those in an attribute `return_rms` are of the rewards.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import gymnasium
import numpy as np
from gymnasium.vector import VectorWrapper

from rl_envs._gym import probing
from rl_envs._gym.layers import insert_under

RAW_REWARD = "unnormalized reward"
"""The entry of `info` that has the reward from before a wrapper normalised it."""
_MOMENTS = ("mean", "var", "count")
_PROBED = weakref.WeakKeyDictionary[Any, dict[Any, Any]]()  # by wrapper, what each probe found
_T = TypeVar("_T")


def read(layers: Sequence[Any]) -> dict[str, Any]:
    """One copy's statistics by name, and under "fault" why they cannot be kept, if so."""
    found: dict[str, Any] = {}
    for kind, wrapper, moments in _normalizers(layers):
        if f"{kind}.mean" in found:
            found["fault"] = f"more than one wrapper normalises the env's {kind}"
        found |= {f"{kind}.{name}": np.array(getattr(moments, name)) for name in _MOMENTS}
        found[f"{kind}.epsilon"] = np.array(_epsilon(wrapper))
    for wrapper, name, moments in _with_moments(layers):
        if _formula(wrapper, name, moments) == "other":
            found["fault"] = (
                f"the wrapper {type(wrapper).__name__} does not normalise as a loaded policy "
                "would, by (observation - mean) / sqrt(var + epsilon)"
            )
    known = [wrapper for wrapper, _, _ in _with_moments(layers)]
    others = (x for x in layers if isinstance(x, gymnasium.ObservationWrapper) and x not in known)
    for wrapper in (x for x in others if _probed(x, probing.adapts)):
        found["fault"] = (
            f"the wrapper {type(wrapper).__name__} adapts to the observations that it has seen, "
            "but has no `mean`, `var` and `count` for evaluation and a loaded policy to take over"
        )
    return found


def load(layers: Sequence[Any], values: Mapping[str, Any]) -> None:
    for kind, _, moments in _normalizers(layers):
        for name in (x for x in _MOMENTS if f"{kind}.{x}" in values):
            setattr(moments, name, np.array(values[f"{kind}.{name}"])[()])


def keep_raw_rewards(layers: Sequence[Any]) -> bool:
    """If a wrapper normalises rewards, have them in `info` as they were, and return true."""
    normalizers = [wrapper for kind, wrapper, _ in _normalizers(layers) if kind == "reward"]
    for wrapper in normalizers[-1:]:
        insert_under(wrapper, _RawRewards if isinstance(wrapper, VectorWrapper) else _RawReward)
    return bool(normalizers)


class _RawReward(gymnasium.Wrapper[Any, Any, Any, Any]):
    def step(self, action: Any) -> Any:
        return _with_raw_reward(*self.env.step(action))


class _RawRewards(VectorWrapper):
    def step(self, actions: Any) -> Any:
        return _with_raw_reward(*self.env.step(actions))


def _with_raw_reward(*outcome: Any) -> tuple[Any, ...]:
    _, reward, _, _, info = outcome
    return *outcome[:-1], {**info, RAW_REWARD: np.copy(reward)}


def _normalizers(layers: Sequence[Any]) -> Iterator[tuple[str, Any, Any]]:
    """What each normalises, the wrapper, and the object that has the moments."""
    for wrapper, name, moments in _with_moments(layers):
        if name == "return_rms":
            yield "reward", wrapper, moments
        elif _formula(wrapper, name, moments) == "standardized":
            yield "observation", wrapper, moments


def _with_moments(layers: Sequence[Any]) -> Iterator[tuple[Any, str, Any]]:
    for wrapper in (x for x in layers if isinstance(x, gymnasium.Wrapper | VectorWrapper)):
        for name, value in {"": wrapper, **vars(wrapper)}.items():
            if name != "env" and all(key in getattr(value, "__dict__", {}) for key in _MOMENTS):
                yield wrapper, name, value


def _formula(wrapper: Any, name: str, moments: Any) -> probing.Formula:
    """What a wrapper does to observations with these moments. A user's own is tried out."""
    space = getattr(wrapper, "single_observation_space", None) or wrapper.observation_space
    kinds = (gymnasium.ObservationWrapper, gymnasium.vector.VectorObservationWrapper)
    declared = isinstance(wrapper, kinds) or name == "obs_rms"
    if name == "return_rms" or space.shape is None:
        return "unchanged"
    if not (declared or np.shape(moments.mean) == space.shape):
        return "unchanged"
    return _probed(wrapper, probing.formula, name, _epsilon(wrapper)) or "standardized"


def _epsilon(wrapper: Any) -> float:
    epsilon = getattr(wrapper, "epsilon", None)
    return epsilon if isinstance(epsilon, float) else 1e-8


def _probed(wrapper: Any, probe: Callable[..., _T], *arguments: object) -> _T | None:
    """A probe's result for a user's wrapper of one env, or None if there is none to be had."""
    if isinstance(wrapper, VectorWrapper) or type(wrapper).__module__.startswith("gymnasium."):
        return None
    results, key = _PROBED.setdefault(wrapper, {}), (probe, *arguments)
    if key not in results:
        results[key] = None
        with contextlib.suppress(Exception):  # it may need the simulator's state, or refuse a copy
            results[key] = probe(wrapper, *arguments)
    return results[key]
