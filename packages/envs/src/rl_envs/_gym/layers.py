"""The layers of a Gymnasium env: its wrappers, and the env inside them."""

from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv, VectorWrapper


def layers(env: Any) -> Iterator[Any]:
    """The env's wrappers, outermost first, and then the env inside them."""
    yield env
    if isinstance(env, gymnasium.Wrapper | VectorWrapper):
        yield from layers(env.env)


def layers_by_copy(vector: VectorEnv[Any, Any, Any]) -> list[list[Any]]:
    """The vector's own layers, followed by those of each copy that is in this process."""
    own, copies = list(layers(vector)), getattr(vector.unwrapped, "envs", None)
    if not isinstance(copies, list | tuple):
        return [own]
    return [[*own, *layers(copy)] for copy in copies]


def insert_under(wrapper: Any, kind: Callable[[Any], Any]) -> None:
    """Put a wrapper of this class directly inside another, unless one is there."""
    if type(wrapper.env) is not kind:
        wrapper.env = kind(wrapper.env)


def drop_inner_time_limits(env: gymnasium.Env[Any, Any]) -> None:
    """Keep only the outermost time limit. An env that the user made may come with another."""
    limits = [x for x in layers(env) if isinstance(x, gymnasium.wrappers.TimeLimit)][1:]
    for layer in list(layers(env))[:-1]:
        while any(layer.env is limit for limit in limits):
            layer.env = layer.env.env
