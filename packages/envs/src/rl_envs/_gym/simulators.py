"""Reaching the simulators inside a vector env, through their wrappers."""

import inspect
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv, VectorEnv, VectorWrapper

from rl_core import UsageError, convert, optional


def set_attr(vector: VectorEnv[Any, Any, Any], name: str, value: object) -> None:
    if processes := _in_processes(vector, name):
        processes.set_attr(name, [value] * processes.num_envs)
        return
    for owner in _owners(vector, name):
        owner.set_attr(name, convert.copy_options({name: value})[name])


def env_method(vector: VectorEnv[Any, Any, Any], name: str, /, **call: Any) -> list[Any]:
    """`call` has the method's `args` and `kwargs`."""
    if processes := _in_processes(vector, name):
        return list(processes.call(name, *call["args"], **call["kwargs"]))
    results = []
    for owner in _owners(vector, name):
        own = convert.copy_options(call)
        results += owner.env_method(name, *own["args"], **own["kwargs"])
    return results


def first_method(vector: VectorEnv[Any, Any, Any], name: str) -> Callable[..., Any] | None:
    """The first copy's method, if it has one: for those that change nothing."""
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
    while isinstance(env, gymnasium.Wrapper | VectorWrapper) and not _has(env, name):
        env = env.env
    return env


def _has(env: object, name: str) -> bool:
    return inspect.getattr_static(env, name, env) is not env
