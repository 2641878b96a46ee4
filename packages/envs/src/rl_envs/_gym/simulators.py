"""Reaching the simulators inside a vector env, through their wrappers."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gymnasium.vector import AsyncVectorEnv, VectorEnv

from rl_core import UsageError, convert, optional
from rl_envs._gym import statistics
from rl_envs._gym.layers import layers, layers_by_copy

_OF_STATISTICS: dict[str, Callable[..., Any]] = {
    "rl_statistics": statistics.read,
    "rl_load_statistics": statistics.load,
}


def set_attr(vector: VectorEnv[Any, Any, Any], name: str, value: object) -> None:
    if processes := _in_processes(vector, name):
        processes.set_attr(name, [value] * processes.num_envs)
        return
    for owner in _owners(vector, name):
        owner.set_attr(name, convert.copy_options({name: value})[name])


def env_method(
    vector: VectorEnv[Any, Any, Any], name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Any]:
    if name in _OF_STATISTICS and not isinstance(vector.unwrapped, AsyncVectorEnv):
        return [_OF_STATISTICS[name](own, *args) for own in layers_by_copy(vector)]
    if processes := _in_processes(vector, name):
        return list(processes.call(name, *args, **kwargs))
    results = []
    for owner in _owners(vector, name):
        own = convert.copy_options({"args": args, "kwargs": kwargs})
        results += owner.env_method(name, *own["args"], **own["kwargs"])
    return results


def keep_raw_rewards(vector: VectorEnv[Any, Any, Any]) -> bool:
    """Whether a wrapper normalises the rewards. If so, they are now also in `info` as they were."""
    inner, flag = vector.unwrapped, "keeps_raw_rewards"
    if isinstance(inner, AsyncVectorEnv) and all(inner.call("has_wrapper_attr", flag)):
        return inner.get_attr(flag)[0]
    kept = [statistics.keep_raw_rewards(own) for own in layers_by_copy(vector)]
    return all(kept)


def first_method(vector: VectorEnv[Any, Any, Any], name: str) -> Callable[..., Any] | None:
    """The first copy's method, if it has one. It stands for all, so it must change nothing."""
    first = getattr(vector.unwrapped, "envs", [vector])[0]
    return getattr(_owner(first, name), name, None)


def _in_processes(vector: VectorEnv[Any, Any, Any], name: str) -> AsyncVectorEnv | None:
    inner = vector.unwrapped
    if not isinstance(inner, AsyncVectorEnv):
        return None
    if not all(inner.call("has_wrapper_attr", name)):  # an error there would close the workers
        raise UsageError(f"the env has no {name!r}")
    return inner


def _owners(vector: VectorEnv[Any, Any, Any], name: str) -> list[optional.Env]:
    """For each copy, the outermost wrapper that has `name`, or else the env itself."""
    copies = getattr(vector.unwrapped, "envs", None)
    owners = []
    for env in (_owner(each, name) for each in copies or [vector]):
        if not copies and not _has(env, name):
            raise UsageError(
                f"the env's vector form, {type(env).__name__}, has no {name!r}; if a single env "
                'has it, set vectorization_mode = "sync"'
            )
        owners.append(optional.Env(env))
    return owners


def _owner(env: Any, name: str) -> Any:
    return next((layer for layer in layers(env) if _has(layer, name)), env.unwrapped)


def _has(env: object, name: str) -> bool:
    return inspect.getattr_static(env, name, env) is not env
