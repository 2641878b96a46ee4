"""From a Gymnasium id to an env, with the mistakes on the way named."""

import contextlib
import copy
import functools
import importlib
import logging
import os
import re
from collections.abc import Callable, Sequence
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
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv

import rl_core
from rl_core import Options, UsageError, checked, did_you_mean, import_extra
from rl_envs._gym.action_masks import has_choices, in_observation
from rl_envs._gym.adapter import GymWrapper
from rl_envs._gym.copies import Copies
from rl_envs._gym.wrappers import Wrapper, find_wrapper

log = logging.getLogger("rl_envs")
Source = str | Callable[..., gymnasium.Env[Any, Any]] | gymnasium.Env[Any, Any]
_MAKE_OPTIONS = ("max_episode_steps", "disable_env_checker")


class GymEnv(GymWrapper):
    """Any Gymnasium environment, by its id. Other options go to the environment itself.

    Args:
        id: A registered id; `module:Id`, to import the module that registers it first; or
            `file.py:Class` or `module:Class`, for a `gymnasium.Env` that is not registered.
            From Python, also such a class, a function that makes an env, or an env to copy.
        num_envs: How many copies to batch. Without it there is one, with no batch axis.
        vectorization_mode: By default, the env's own vector form ("vector_entry_point") if it has
            one that takes the options given and observes the same, or else copies stepped in
            turn ("sync").
        wrappers: Gymnasium wrappers for each copy, innermost first. Each is a name in
            `gymnasium.wrappers`, a `file.py:Class`, or a table of such a `name` and its options.
        action_mask: Whether to give an `action_mask`. By default, if the env has that key in its
            info or its Dict observation, or has a method `action_masks()`.
        render_mode: "rgb_array" makes `render` work.
    """

    @checked
    def __init__(
        self,
        id: Source,
        *,
        num_envs: Annotated[int, Interval(ge=1, le=65_536)] | None = None,
        vectorization_mode: Literal["sync", "async", "vector_entry_point"] | None = None,
        wrappers: Sequence[Wrapper] = (),
        action_mask: bool | None = None,
        render_mode: str | None = None,
        **kwargs: Any,
    ) -> None:
        if render_mode is not None:
            kwargs["render_mode"] = render_mode
        try:
            make = functools.partial(_make, _find(id), [*map(find_wrapper, wrappers)], kwargs)
            env = make(num_envs, vectorization_mode)
            native = isinstance(env, VectorEnv) and not isinstance(env, Copies | AsyncVectorEnv)
            chosen = native and vectorization_mode is None and _find(id).entry_point is not None
            actions = getattr(env, "single_action_space", env.action_space)
            if chosen or (action_mask is None and has_choices(actions) and not native):
                observations, in_info = _probe(make)
                if action_mask is None and in_info and has_choices(actions):
                    action_mask = True
                if chosen and (action_mask or observations != env.single_observation_space):
                    env.close()  # such as Atari's, which shrinks and stacks the frames
                    env, chosen = make(num_envs, "sync"), False
            super().__init__(env, action_mask=action_mask)
        except UsageError:
            raise
        except Exception as error:  # envs refuse a wrong option in every way
            raise UsageError(
                f"cannot make the env {id!r}: {type(error).__name__}: {error}"
            ) from error
        self._make_copies = functools.partial(make, num_envs, "sync") if chosen else None

    def _give_up_autoreset(self) -> None:
        """If the vector form was only our choice, take copies, whose rows can be reset at will."""
        if self._make_copies is not None:
            self.close()
            seed, copies, self._make_copies = self._seed, self._make_copies(), None
            super().__init__(copies, action_mask=False)
            self._seed = seed


def _probe(make: Callable[..., Any]) -> tuple[Any, bool]:
    """One more copy's observation space, and whether its info has a mask. No real row is reset."""
    with contextlib.closing(make(None, None)) as env:
        if in_observation(env.unwrapped.observation_space) > in_observation(env.observation_space):
            log.warning("a wrapper hides the observation's action_mask, so it is not kept to")
        return env.observation_space, "action_mask" in env.reset()[1]


def _find(id: Source) -> EnvSpec:
    if isinstance(id, gymnasium.Env):
        return EnvSpec(type(id.unwrapped).__name__, entry_point=lambda: copy.deepcopy(id))  # type: ignore[arg-type]
    if callable(id):
        return EnvSpec(re.sub(r"\W", "", getattr(id, "__name__", "Env")), entry_point=id)
    if not isinstance(id, str):
        raise UsageError(f"id must be a name, a class, a function or a gymnasium.Env, not {id!r}")
    module, _, name = id.rpartition(":")
    if module.endswith(".py") or (
        module and hasattr(importlib.import_module(module), name.partition(".")[0])
    ):
        return EnvSpec(name, entry_point=rl_core.load("env", id))
    if name.upper().startswith("ALE/") or "NoFrameskip" in name:
        import_extra("ale_py", "ale-py")  # which registers the games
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


def _make(
    spec: EnvSpec,
    wrappers: list[Callable[[Any], Any]],
    kwargs: dict[str, Any],
    num_envs: int | None,
    mode: str | None,
) -> Any:
    if spec.entry_point is None:
        mode = mode or "vector_entry_point"
        num_envs = num_envs or 1
    elif mode is None and num_envs is not None and spec.vector_entry_point is not None:
        native = _options(spec.vector_entry_point)
        fits = native.open or all(name in native for name in {**spec.kwargs, **kwargs})
        mode = "vector_entry_point" if fits and not (wrappers or spec.additional_wrappers) else None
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

    def one() -> gymnasium.Env[Any, Any]:
        return functools.reduce(
            lambda env, wrap: wrap(env), wrappers, gymnasium.make(spec, **kwargs)
        )

    if num_envs is None:
        return one()
    if mode == "vector_entry_point":
        if wrappers:
            raise UsageError(f"the vector form of {spec.id} has no single envs to put wrappers on")
        return gymnasium.make_vec(spec, num_envs, mode, **kwargs)
    if mode != "async":
        return Copies([one() for _ in range(num_envs)])
    vector_kwargs = {"copy": False, "autoreset_mode": AutoresetMode.DISABLED}
    wrappers = [*wrappers, functools.partial(_leave_process_group, os.getpid())]
    return gymnasium.make_vec(spec, num_envs, mode, vector_kwargs, wrappers, **kwargs)


def _leave_process_group(parent: int, env: gymnasium.Env[Any, Any]) -> gymnasium.Env[Any, Any]:
    """Ctrl-C goes to the whole group, and would kill a worker before the run is saved."""
    if os.getpid() != parent and hasattr(os, "setpgrp"):
        os.setpgrp()
    return env


@checked
def _step_limit(*, max_episode_steps: Annotated[int, Interval(ge=1, le=2**31 - 1)]) -> int:
    return max_episode_steps


def _options(entry_point: str | Callable[..., Any]) -> Options:
    return Options(load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point)
