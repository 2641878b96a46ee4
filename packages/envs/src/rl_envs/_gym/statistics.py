"""The running statistics that wrappers keep, for a run to save and to hand on to evaluation.

Such a wrapper has a `mean`, a `var` and a `count`, itself or in an attribute, as Gymnasium's
`NormalizeObservation` has in `obs_rms`. Those in an attribute `return_rms` are of the rewards.
"""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorWrapper

from rl_envs._gym.layers import insert_under

RAW_REWARD = "unnormalized reward"
"""The entry of `info` that has the reward from before a wrapper normalised it."""
_MOMENTS = ("mean", "var", "count")
_SAMPLES = 100


def read(layers: Sequence[Any]) -> dict[str, Any]:
    """One copy's statistics by name, and under "fault" why they cannot be kept, if so."""
    found: dict[str, Any] = {}
    for kind, wrapper, moments in _normalizers(layers):
        if f"{kind}.mean" in found:
            found["fault"] = f"more than one wrapper normalises the env's {kind}"
        found |= {f"{kind}.{name}": np.array(getattr(moments, name)) for name in _MOMENTS}
        if isinstance(epsilon := getattr(wrapper, "epsilon", None), float):
            found[f"{kind}.epsilon"] = np.array(epsilon)
    known = [wrapper for _, wrapper, _ in _normalizers(layers)]
    for wrapper in (x for x in layers if x not in known and _adapts(x)):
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
    for wrapper in (x for x in layers if isinstance(x, gymnasium.Wrapper | VectorWrapper)):
        space = getattr(wrapper, "single_observation_space", None) or wrapper.observation_space
        for name, value in {"": wrapper, **vars(wrapper)}.items():
            own = getattr(value, "__dict__", {})
            if name == "env" or not all(key in own for key in _MOMENTS):
                continue
            if name == "return_rms":
                yield "reward", wrapper, value
            elif _changes_observations(wrapper) and space.shape is not None:
                yield "observation", wrapper, value


def _changes_observations(wrapper: Any) -> bool:
    kinds = (gymnasium.ObservationWrapper, gymnasium.vector.VectorObservationWrapper)
    return isinstance(wrapper, kinds) or "obs_rms" in vars(wrapper)


def _adapts(wrapper: Any) -> bool:
    """Whether it is a user's, and its output depends on what it saw long ago, in other episodes.

    Copies of it are shown different first observations and then the same ones. One that is merely
    random also differs from a copy that was shown the same first ones.
    """
    kind = type(wrapper)
    if not isinstance(wrapper, gymnasium.ObservationWrapper) or kind.__module__.startswith(
        "gymnasium."
    ):
        return False
    if kind.reset is not gymnasium.ObservationWrapper.reset:  # it may forget there
        return False
    with contextlib.suppress(Exception):  # it may need the simulator's state, or refuse a copy
        space = copy.deepcopy(wrapper.env.observation_space)
        space.seed(0)
        samples = [space.sample() for _ in range(_SAMPLES)]

        def output_after(earlier: Sequence[Any]) -> Any:
            other = copy.deepcopy(wrapper, {id(wrapper.env): wrapper.env})
            outputs = [other.observation(copy.deepcopy(x)) for x in (*earlier, *samples)]
            return gymnasium.spaces.flatten(wrapper.observation_space, outputs[-1])

        first, again = output_after(samples), output_after(samples)
        others = [output_after([x] * _SAMPLES) for x in samples[:2]]
        return np.array_equal(first, again) and not np.allclose(others, first, 1e-3, 1e-3)
    return False
