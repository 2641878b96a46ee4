"""Finding out what a user's wrapper does to observations, by showing some to a copy of it.

The copy wraps a stand-in for the simulator, so the real one is left as it was.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import gymnasium
import numpy as np

_SAMPLES = 100
_ENDLESS = 1e15  # a count against which no new sample weighs anything
Formula = Literal["unchanged", "standardized", "other"]


def adapts(wrapper: Any) -> bool:
    """Whether a wrapper's output depends on what it saw long ago, in another episode.

    Copies of it are shown different first episodes and then the same one. A wrapper that is merely
    random also differs from a copy that was shown the same first episode.
    """
    space = copy.deepcopy(wrapper.env.observation_space)
    space.seed(0)
    samples = [space.sample() for _ in range(_SAMPLES)]
    steady = [[sample] * _SAMPLES for sample in samples[:2]]

    def output_after(earlier: Sequence[Any]) -> Any:
        other = _copy(wrapper)
        outputs = [*_play(other, earlier), *_play(other, steady[0])]
        return gymnasium.spaces.flatten(wrapper.observation_space, outputs[-1])

    first, again = output_after(samples), output_after(samples)
    others = [output_after(earlier) for earlier in steady]
    return np.array_equal(first, again) and not np.allclose(others, first, 1e-3, 1e-3)


def formula(wrapper: Any, attribute: str, epsilon: float) -> Formula:
    """What a wrapper does with the moments in its `attribute`, or for "" with its own."""
    shape, found = wrapper.env.observation_space.shape, set[Formula]()
    for deviation in (2.0, 0.01):  # the small one shows what is added to it
        other = _copy(wrapper)
        moments = getattr(other, attribute) if attribute else other
        values: Mapping[str, float] = {"mean": 0.25, "var": deviation**2, "count": _ENDLESS}
        for name, value in values.items():
            setattr(moments, name, np.full(np.shape(getattr(moments, name)), value)[()])
        shown = np.array([np.full(shape, 0.25 + share * deviation) for share in (0.5, -0.25)])
        outputs = np.array(list(_play(other, list(shown))))
        if outputs.shape != shown.shape:
            return "other"
        standard = (shown - 0.25) / np.sqrt(deviation**2 + epsilon)
        if np.allclose(outputs, standard, rtol=0.01):
            found.add("standardized")
        else:
            found.add("unchanged" if np.allclose(outputs, shown) else "other")
    return found.pop() if len(found) == 1 else "other"


class _StandIn(gymnasium.Env[Any, Any]):
    """Plays one episode of the given observations."""

    observations: Sequence[Any]

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        self.observation_space = env.observation_space
        self.action_space = copy.deepcopy(env.action_space)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._elapsed_steps = 0  # under the name that wrappers know from TimeLimit
        return copy.deepcopy(self.observations[0]), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._elapsed_steps += 1
        is_last = self._elapsed_steps == len(self.observations) - 1
        return copy.deepcopy(self.observations[self._elapsed_steps]), 0.0, False, is_last, {}


def _copy(wrapper: Any) -> Any:
    return copy.deepcopy(wrapper, {id(wrapper.env): _StandIn(wrapper.env)})


def _play(wrapper: Any, observations: Sequence[Any]) -> Iterator[Any]:
    wrapper.env.observations = observations
    wrapper.action_space.seed(0)
    yield copy.deepcopy(wrapper.reset()[0])
    for _ in observations[1:]:
        yield copy.deepcopy(wrapper.step(wrapper.action_space.sample())[0])
