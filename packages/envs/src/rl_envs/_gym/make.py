"""From a Gymnasium id to an env, with the mistakes on the way named."""

import contextlib
import dataclasses
import functools
import importlib
import importlib.util
import re
import sys
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, Literal

import gymnasium
import torch
from annotated_types import Interval
from gymnasium.envs.registration import (
    EnvSpec,
    find_highest_version,
    get_env_id,
    load_env_creator,
    parse_env_id,
)
from gymnasium.vector import AsyncVectorEnv, VectorEnv

import rl_core
from rl_core import (
    Composite,
    Options,
    UsageError,
    check_memory,
    checked,
    convert,
    did_you_mean,
    import_extra,
)
from rl_envs._gym.action_masks import has_choices, in_info, in_method, keep_hidden_mask
from rl_envs._gym.adapter import GymWrapper
from rl_envs._gym.copies import Copies
from rl_envs._gym.copying import Copier
from rl_envs._gym.infos import matching_keys
from rl_envs._gym.layers import drop_inner_time_limits
from rl_envs._gym.processes import in_processes
from rl_envs._gym.spaces import codec
from rl_envs._gym.wrappers import Wrapper, find_wrapper

_LIBRARIES = ("gymnasium_robotics", "highway_env", "minatar")  # whose names on PyPI we know
Source = str | Callable[..., gymnasium.Env[Any, Any]] | gymnasium.Env[Any, Any]
_MAKE_OPTIONS = ("max_episode_steps", "disable_env_checker")
_PROCESS_BYTES = 5e6  # the least that a forked Python comes to hold of its own
_FEW_ROWS = 256
_IF_BATCHED = 'A simulator that steps many copies at once takes env.name = "batched".'


class GymEnv(GymWrapper):
    """Any Gymnasium environment, by its id. Other options go to the environment itself.

    Each copy gets a deep copy of those, as `rl_core.convert.copy_options` makes it.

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
        info_keys: Numbers in `info` to log and to carry under `next.info`, such as "is_success"
            or "reward_*".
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
        info_keys: Sequence[str] = (),
        render_mode: str | None = None,
        **kwargs: Any,
    ) -> None:
        if render_mode is not None:
            kwargs["render_mode"] = render_mode
        try:
            spec = _find(id)
            if vectorization_mode == "vector_entry_point" and num_envs is not None:
                self._take_over_clipping(spec, kwargs)
            make = functools.partial(_make, spec, [*map(find_wrapper, wrappers)], kwargs)
            if "*" in "".join(info_keys):
                with contextlib.closing(make(None, None)) as one:
                    info_keys = matching_keys(info_keys, one)
            env = make(num_envs, vectorization_mode, info_keys)
            native = isinstance(env, VectorEnv) and not isinstance(env, Copies | AsyncVectorEnv)
            chosen = native and vectorization_mode is None and spec.entry_point is not None
            actions = env.single_action_space if isinstance(env, VectorEnv) else env.action_space
            self._mask_in_info: bool | None = None if native else False
            if chosen or (action_mask is None and has_choices(actions) and not native):
                observations, self._mask_in_info, has_method = _probe(make)
                masked = self._mask_in_info or has_method if action_mask is None else action_mask
                if chosen and (masked or observations != env.single_observation_space):
                    env.close()
                    env, chosen = make(num_envs, "sync"), False
            super().__init__(env, action_mask=action_mask, info_keys=info_keys)
        except UsageError:
            raise
        except Exception as error:  # envs refuse a wrong option in every way
            not_an_env = re.search("the gymnasium.Env class|must specify an .* space", str(error))
            hint = f" {_IF_BATCHED}" if not_an_env else ""
            raise UsageError(
                f"cannot make the env {id!r}: {type(error).__name__}: {error}{hint}"
            ) from error
        self._make_copies = functools.partial(make, num_envs, "sync") if chosen else None

    def _has_mask_in_info(self) -> bool:
        return super()._has_mask_in_info() if self._mask_in_info is None else self._mask_in_info

    def _take_over_clipping(self, spec: EnvSpec, kwargs: dict[str, Any]) -> None:
        """Clip the rewards in place of Atari's vector form, to keep the score as `raw_reward`."""
        if _is_atari(spec):
            self._clips_rewards = {**spec.kwargs, **kwargs}.get("reward_clipping", True)
            kwargs["reward_clipping"] = False

    def give_up_autoreset(self) -> None:
        """If the vector form was only our choice, take copies, whose rows can be reset at will."""
        if self._make_copies is not None:
            self.close()
            seed, copies, self._make_copies = self._seed, self._make_copies(), None
            watching = self._watch_for_mask
            super().__init__(copies, action_mask=False, info_keys=self.info_keys)
            self._seed, self._watch_for_mask = seed, watching


def env_table(id: str) -> dict[str, str] | None:
    """A recipe's `[env]` for what has the form of an id. Making the env names any mistake in it."""
    has_form = re.fullmatch(r"\S+-v\d+|.+:[A-Za-z_][\w/.]*(?<!\.toml)", id)
    is_known = re.fullmatch(r"(\w+/)?\w+", id) and _with_version(id) in gymnasium.registry
    return {"name": "gym", "id": id} if has_form or is_known else None


def _probe(make: Callable[..., Any]) -> tuple[Any, bool, bool]:
    """One more copy's observation space, and whether it has a mask in its info and in a method.

    No real row is reset for this.
    """
    with contextlib.closing(make(None, None)) as env:
        return env.observation_space, in_info(env), in_method(env)


def _is_atari(spec: EnvSpec) -> bool:
    return str(spec.vector_entry_point).startswith("ale_py.")


def _refuse_batched(env: object) -> None:
    env = getattr(env, "unwrapped", env)
    if getattr(env, "is_vector_env", False) or getattr(env, "num_envs", 1) != 1:
        raise UsageError(f"{type(env).__name__} is not one Gymnasium env. {_IF_BATCHED}")


def _find(id: Source) -> EnvSpec:
    if not isinstance(id, type):
        _refuse_batched(id)
    if isinstance(id, gymnasium.Env):
        copy: Any = Copier(id).copy
        return EnvSpec(type(id.unwrapped).__name__, entry_point=copy)
    if callable(id):
        return EnvSpec(re.sub(r"\W", "", getattr(id, "__name__", "Env")), entry_point=id)
    if not isinstance(id, str):
        raise UsageError(f"id must be a name, a class, a function or a gymnasium.Env, not {id!r}")
    module, _, name = id.rpartition(":")
    if (library := module.partition(".")[0]) in _LIBRARIES:
        import_extra(library, library.replace("_", "-"))
    if module and module not in (*_LIBRARIES, "ale_py"):
        rl_core.require_trust(id)
    if module.endswith(".py") or (
        module and hasattr(importlib.import_module(module), name.partition(".")[0])
    ):
        return EnvSpec(name, entry_point=rl_core.load("env", id))
    if name.upper().startswith("ALE/") or "NoFrameskip" in name:
        import_extra("ale_py", "ale-py")  # which registers the games
    if name.startswith("MinAtar/") and _with_version(name) not in gymnasium.registry:
        import_extra("minatar.gym", "minatar").register_envs()
    if _with_version(name) not in gymnasium.registry and importlib.util.find_spec("ale_py"):
        importlib.import_module("ale_py")  # for the games' older ids, such as Pong-v4
    name = _with_version(name)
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


def _with_version(name: str) -> str:
    if name in gymnasium.registry or not name.strip() or " " in name:
        return name
    namespace, short, version = parse_env_id(name)
    if version is not None:
        return name
    return get_env_id(namespace, short, find_highest_version(namespace, short))


def _make(
    spec: EnvSpec,
    wrappers: list[Callable[[Any], Any]],
    kwargs: dict[str, Any],
    num_envs: int | None,
    mode: str | None,
    info_keys: Sequence[str] = (),
) -> Any:
    if spec.entry_point is None:
        mode = mode or "vector_entry_point"
        num_envs = num_envs or 1
    elif mode is None and num_envs is not None and spec.vector_entry_point is not None:
        # Atari's vector form shrinks and stacks the frames.
        unlike = wrappers or spec.additional_wrappers or _is_atari(spec)
        mode = None if unlike or _not_taken(spec, kwargs) else "vector_entry_point"
    native = mode == "vector_entry_point" and num_envs is not None
    if entry_point := spec.vector_entry_point if native else spec.entry_point:
        options = _options(entry_point)
        if "num_envs" in options and not native:
            raise UsageError(f"{spec.id} takes num_envs itself. {_IF_BATCHED}")
        kwargs = _checked_options(spec.id, options, kwargs)
        if (limit := kwargs.get("max_episode_steps")) and "max_episode_steps" in options:
            # `gymnasium.make` keeps this one for itself, and the env would go by its own.
            spec = dataclasses.replace(spec, kwargs={**spec.kwargs, "max_episode_steps": limit})
    one = functools.partial(_one, spec, wrappers, kwargs)
    if num_envs is None:
        return one()
    if native:
        if wrappers:
            raise UsageError(f"the vector form of {spec.id} has no single envs to put wrappers on")
        return _vector_form(spec, kwargs, num_envs)
    first = one()
    if mode == "async":
        first.close()
        _check_size(first.observation_space, num_envs, _PROCESS_BYTES)
        return in_processes(one, num_envs, info_keys)
    _check_size(first.observation_space, num_envs)
    with _mujoco_hushed():
        others = [one() for _ in range(num_envs - 1)]
    return Copies([first, *others])


@contextlib.contextmanager
def _mujoco_hushed() -> Iterator[None]:
    """MuJoCo warns about a model each time that it is loaded, and once is enough."""
    with contextlib.ExitStack() as stack:
        if mujoco := sys.modules.get("mujoco"):
            stack.callback(mujoco.set_mju_user_warning, mujoco.get_mju_user_warning())
            mujoco.set_mju_user_warning(lambda _: None)
        yield


def _one(
    spec: EnvSpec, wrappers: list[Callable[[Any], Any]], kwargs: dict[str, Any]
) -> gymnasium.Env[Any, Any]:
    env = gymnasium.make(spec, **convert.copy_options(kwargs))
    _refuse_batched(env)
    if kwargs.get("max_episode_steps"):
        drop_inner_time_limits(env)
    env = functools.reduce(lambda env, wrap: wrap(env), wrappers, env)
    keep_hidden_mask(env)
    return env


def _vector_form(spec: EnvSpec, kwargs: dict[str, Any], num_envs: int) -> VectorEnv[Any, Any, Any]:
    if spec.vector_entry_point is not None and (names := _not_taken(spec, kwargs)):
        advice = '; set vectorization_mode = "sync"' if spec.entry_point else ""
        raise UsageError(f"the vector form of {spec.id} does not take {names[0]}{advice}")

    def make(count: int) -> VectorEnv[Any, Any, Any]:
        return gymnasium.make_vec(spec, count, "vector_entry_point", **convert.copy_options(kwargs))

    if num_envs > _FEW_ROWS:
        with contextlib.closing(make(1)) as small:
            _check_size(small.single_observation_space, num_envs)
    return make(num_envs)


def _not_taken(spec: EnvSpec, kwargs: dict[str, Any]) -> list[str]:
    """The options, given or registered, that the env's vector form has no parameter for."""
    assert spec.vector_entry_point is not None
    options = _options(spec.vector_entry_point)
    limit = [] if spec.max_episode_steps is None else ["max_episode_steps"]
    return [] if options.open else [x for x in (*kwargs, *spec.kwargs, *limit) if x not in options]


def _check_size(space: gymnasium.Space[Any], num_envs: int, overhead: float = 0) -> None:
    leaves = Composite(observation=codec(space, torch.Size()).spec).leaves()
    size = sum(spec.shape.numel() * spec.dtype.itemsize for _, spec in leaves)
    check_memory(
        num_envs * (3 * size + overhead),  # the env's own observation, and a step's two
        f"an env of {num_envs:,} copies, at {size:,} bytes an observation,",
        "lower num_envs",
    )


def _checked_options(id: str, options: Options, kwargs: dict[str, Any]) -> dict[str, Any]:
    if not options.open:
        known = [*options, *_MAKE_OPTIONS, *Options(GymEnv)]
        for name in kwargs:
            if name not in known:
                hint = did_you_mean(name, known)
                if name == "seed":
                    hint = "Call set_seed, or put it at the top of the recipe."
                raise UsageError(f"{id} has no option {name!r}. {hint}")
        if "render_mode" in kwargs and "render_mode" not in options:
            raise UsageError(f"{id} takes no render_mode, so it cannot render")
    kwargs = {
        k: None if k in options and options[k].means_none(x) else x for k, x in kwargs.items()
    }
    if kwargs.get("max_episode_steps") == "none":
        kwargs["max_episode_steps"] = None
    if kwargs.get("max_episode_steps") is not None:
        kwargs["max_episode_steps"] = _step_limit(max_episode_steps=kwargs["max_episode_steps"])
    for name, value in kwargs.items():  # TOML has only lists
        if type(value) is list and name in options and _wants_tuple(options[name].annotation):
            kwargs[name] = tuple(value)
    return kwargs


def _wants_tuple(annotation: object) -> bool:
    kinds = {typing.get_origin(x) or x for x in (annotation, *typing.get_args(annotation))}
    return tuple in kinds and list not in kinds


@checked
def _step_limit(*, max_episode_steps: Annotated[int, Interval(ge=1, le=2**31 - 1)]) -> int:
    return max_episode_steps


def _options(entry_point: str | Callable[..., Any]) -> Options:
    return Options(load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point)
