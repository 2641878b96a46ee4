"""From a Gymnasium id to an env, with the mistakes on the way named."""

import functools
import importlib
import os
from typing import Annotated, Any, Literal

import gymnasium
from annotated_types import Interval
from gymnasium.envs.registration import (
    EnvSpec,
    find_highest_version,
    get_env_id,
    load_env_creator,
    parse_env_id,
)
from gymnasium.vector import AutoresetMode

import rl_core
from rl_core import Options, UsageError, checked, did_you_mean
from rl_envs._gym import GymWrapper

_MAKE_OPTIONS = ("max_episode_steps", "disable_env_checker")


class GymEnv(GymWrapper):
    """Any Gymnasium environment, by its id. Other options go to the environment itself.

    Args:
        id: A registered id; `module:Id`, to import the module that registers it first; or
            `file.py:Class` or `module:Class`, for a `gymnasium.Env` that is not registered.
        num_envs: How many copies to batch. Without it there is one, with no batch axis.
        vectorization_mode: By default, the env's own vector form ("vector_entry_point") if it has
            one that takes the options given, or else copies stepped in turn ("sync").
        render_mode: "rgb_array" makes `render` work.
    """

    @checked
    def __init__(
        self,
        id: str,
        *,
        num_envs: Annotated[int, Interval(ge=1, le=65_536)] | None = None,
        vectorization_mode: Literal["sync", "async", "vector_entry_point"] | None = None,
        render_mode: str | None = None,
        **kwargs: Any,
    ) -> None:
        if render_mode is not None:
            kwargs["render_mode"] = render_mode
        try:
            super().__init__(_make(_find(id), num_envs, vectorization_mode, kwargs))
        except UsageError:
            raise
        except Exception as error:  # envs refuse a wrong option in every way
            raise UsageError(
                f"cannot make the env {id!r}: {type(error).__name__}: {error}"
            ) from error


def _find(id: str) -> EnvSpec:
    module, _, name = id.rpartition(":")
    if module.endswith(".py") or (module and hasattr(importlib.import_module(module), name)):
        return EnvSpec(name, entry_point=rl_core.load("env", id))
    if name not in gymnasium.registry and name.strip() and " " not in name:
        namespace, short, version = parse_env_id(name)
        if version is None:
            name = get_env_id(namespace, short, find_highest_version(namespace, short))
    if name not in gymnasium.registry:
        family = name.lower().rpartition("-v")[0]
        versions = [x for x in gymnasium.registry if x.lower().rpartition("-v")[0] == family]
        exact = [x for x in versions if x.lower() == name.lower()]
        hint = did_you_mean(name, exact or sorted(versions)[-1:] or gymnasium.registry)
        raise UsageError(
            f"there is no Gymnasium env {name!r}. {hint} "
            "An env that another package registers is named as 'module:Id'."
        )
    return gymnasium.registry[name]


def _make(spec: EnvSpec, num_envs: int | None, mode: str | None, kwargs: dict[str, Any]) -> Any:
    if spec.entry_point is None:
        mode = mode or "vector_entry_point"
        num_envs = num_envs or 1
    elif mode is None and num_envs is not None and spec.vector_entry_point is not None:
        native = _options(spec.vector_entry_point)
        fits = native.open or all(name in native for name in {**spec.kwargs, **kwargs})
        mode = "vector_entry_point" if fits and not spec.additional_wrappers else None
    entry_point = spec.vector_entry_point if mode == "vector_entry_point" else spec.entry_point
    if entry_point is not None and not (options := _options(entry_point)).open:
        known = [*options, *_MAKE_OPTIONS, *Options(GymEnv)]
        for name in kwargs:
            if name not in known:
                hint = did_you_mean(name, known)
                if name == "seed":
                    hint = "Call set_seed, or put it at the top of the recipe."
                raise UsageError(f"{spec.id} has no option {name!r}. {hint}")
        if "render_mode" in kwargs and "render_mode" not in options:
            raise UsageError(f"{spec.id} takes no render_mode, so it cannot render")
    if kwargs.get("max_episode_steps") is not None:
        kwargs["max_episode_steps"] = _step_limit(max_episode_steps=kwargs["max_episode_steps"])
    if num_envs is None:
        return gymnasium.make(spec, **kwargs)
    if mode == "vector_entry_point":
        return gymnasium.make_vec(spec, num_envs, mode, **kwargs)
    vector_kwargs = {"copy": False, "autoreset_mode": AutoresetMode.DISABLED}
    wrappers = [functools.partial(_leave_process_group, os.getpid())] if mode == "async" else []
    return gymnasium.make_vec(spec, num_envs, mode or "sync", vector_kwargs, wrappers, **kwargs)


def _leave_process_group(parent: int, env: Any) -> Any:
    """Ctrl-C goes to the whole group, and would kill a worker before the run is saved."""
    if os.getpid() != parent and hasattr(os, "setpgrp"):
        os.setpgrp()
    return env


@checked
def _step_limit(*, max_episode_steps: Annotated[int, Interval(ge=1, le=2**31 - 1)]) -> int:
    return max_episode_steps


def _options(entry_point: Any) -> Options:
    return Options(load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point)
