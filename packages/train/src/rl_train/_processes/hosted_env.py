"""A `ParallelEnv`'s env, on the worker's side."""

import pickle
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from tensordict import TensorDictBase

from rl_core import Composite, Env, Spec, UsageError, array_stepper, optional
from rl_train._flat import Flat, Path, Shapes, flatten, nest
from rl_train._processes.pool import Workers
from rl_train._processes.randomness import random_state, seed_globals, set_random_state
from rl_train._processes.shared_memory import Shared

Reply = tuple[tuple[Path, ...], Flat]
"""The keys that are in shared memory, and the entries that did not fit there."""
_CPU = torch.device("cpu")


class Description(NamedTuple):
    batch_size: torch.Size
    observation_spec: Composite
    action_spec: Spec
    groups: list[Any]
    autoreset: bool
    render_fps: float
    info_keys: Sequence[str]
    group_map: dict[str, Sequence[str]]
    sides: dict[str, Sequence[str]]
    has_arrays: bool
    raw_observation_spec: Composite | None


def node_shapes(spec: Spec, path: Path = ()) -> Shapes:
    if not isinstance(spec, Composite):
        return {}
    inner = (node_shapes(x, (*path, key)) for key, x in spec.items())
    return {path: tuple(spec.shape)} | {key: x for shapes in inner for key, x in shapes.items()}


def post(flat: Flat, slots: Flat) -> Reply:
    """Copy into `slots` the entries that have their shape and dtype."""
    placed, rest = [], {}
    for key, value in flat.items():
        slot = slots.get(key)
        fits = type(value) is np.ndarray and slot is not None
        if fits and value.shape == slot.shape and value.dtype == slot.dtype:  # type: ignore[union-attr]
            slot[...] = value  # type: ignore[index]
            placed.append(key)
        else:
            rest[key] = value
    return tuple(placed), rest


def slots(shared: Shared, side: str, place: int | slice = slice(None)) -> Flat:
    """Views of the rows `place` of the "in" or the "out" entries."""
    entries = shared.tensors.items()
    return {key: x.numpy()[place, ...] for (which, key), x in entries if which == side}


def reach(workers: Workers, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
    """Call `set_attr` or `env_method` of every worker's env."""
    replies = workers.call("reach", cloudpickle.dumps((method, args, kwargs)))
    for reply in replies:
        if isinstance(reply, UsageError):
            raise reply
    return [result for reply in replies for result in reply]


class Hosted:
    """What every worker does with its env."""

    def __init__(self, make_env: Callable[[], Env]) -> None:
        self.env: Any = make_env()
        if not isinstance(getattr(self.env, "observation_spec", None), Composite):
            raise UsageError(f"{self.env!r} has no observation_spec, so it is not an rl_core.Env")
        if any(spec.device != _CPU for _, spec in self.env.observation_spec.leaves()):
            raise UsageError("a worker's env must keep its data on the CPU")

    def describe(self) -> Description:
        env, declared = self.env, optional.Env(self.env)
        specs = env.batch_size, env.observation_spec, env.action_spec
        traits = declared.autoreset, declared.render_fps, tuple(declared.info_keys)
        return Description(
            *specs,
            list(env.groups),
            *traits,
            dict(declared.group_map),
            dict(declared.sides),
            bool(array_stepper(env)),
            declared.raw_observation_spec,
        )

    def reach(self, call: bytes) -> list[Any] | UsageError:
        """An error is sent back as a result, since raising it would close the workers."""
        method, args, kwargs = pickle.loads(call)
        try:
            return getattr(optional.Env(self.env), method)(*args, **kwargs) or []
        except UsageError as error:
            return UsageError(str(error))
        except Exception:
            return UsageError(f"the env's {args[0]} failed in a worker:\n{traceback.format_exc()}")

    def set_seed(self, seed: int) -> None:
        seed_globals(seed)
        self.env.set_seed(seed)

    def state_dict(self) -> dict[str, Any]:
        own = optional.Env(self.env).state_dict()
        return {"env": own, "random": random_state(_CPU)} if own else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.env.load_state_dict(state["env"])
        set_random_state(state["random"], _CPU)

    def close(self) -> None:
        self.env.close()


class HostedEnv(Hosted):
    """Takes actions from shared memory, and leaves the env's output there."""

    def __init__(self, make_env: Callable[[], Env]) -> None:
        super().__init__(make_env)
        self.autoreset = optional.Env(self.env).autoreset
        self.has_arrays = bool(array_stepper(self.env))
        self.shapes = node_shapes(self.env.action_spec) | node_shapes(self.env.observation_spec)
        self.latest: TensorDictBase | None = None

    def take_place(self, place: int | slice) -> None:
        self.place = place

    def attach(self, shared: Shared) -> None:
        self.inputs, self.outputs = (slots(shared, side, self.place) for side in ("in", "out"))

    def reset(self, given: Flat | None) -> Reply:
        self.latest = (
            self.env.reset() if given is None else self.env.reset(nest(given, self.shapes))
        )
        return post(flatten(self.latest), self.outputs)

    def step(self, unplaced: Flat | None = None) -> Reply:
        actions = {key: slot.copy() for key, slot in self.inputs.items()} | (unplaced or {})
        if self.latest is None:
            raise UsageError("reset the env before its first step")
        if self.has_arrays:
            outcome = self.env.array_step(actions["action",])
            flat = {key if type(key) is tuple else (key,): x for key, x in outcome.items()}
            return post(flat, self.outputs)
        td = self.env.step(self.latest.copy().update(nest(actions, self.shapes)))
        self.latest = td["next"]
        filler = {("mask",): td["mask"].numpy()} if self.autoreset else {}
        return post(flatten(td["next"]) | filler, self.outputs)

    def score_goals(self, arrays: Flat, rows: int) -> Flat | UsageError:
        try:
            return flatten(optional.Env(self.env).score_goals(nest(arrays, {(): (rows,)})))
        except UsageError as error:
            return UsageError(str(error))

    def render(self) -> Any:
        return self.env.render()

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        return state and state | {"latest": self.latest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.latest = state["latest"]
