"""Plain Gymnasium envs, each in a process of its own."""

import functools
import os
import pickle
import random
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import cloudpickle
import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode

import rl_core
from rl_core import Bounded, Categorical, Composite, convert
from rl_envs._gym import outcomes, statistics
from rl_envs._gym.layers import layers
from rl_envs._gym.spaces import OBSERVATION, codec

Make = Callable[[], gymnasium.Env[Any, Any]]


def in_processes(make: Make, count: int, info_keys: Sequence[str]) -> AsyncVectorEnv:
    converted = functools.partial(_converted, make, info_keys)
    makers = [_Maker(converted, os.getpid(), index) for index in range(count)]
    return AsyncVectorEnv(makers, copy=False, autoreset_mode=AutoresetMode.DISABLED)


class _Maker:
    """Makes one copy, in a worker that was forked or spawned."""

    def __init__(self, make: Make, parent: int, index: int) -> None:
        self.make, self.parent, self.index = make, parent, index

    def __call__(self) -> gymnasium.Env[Any, Any]:
        if os.getpid() != self.parent:
            # Ctrl-C goes to the whole group, and would kill a worker before the run is saved.
            if hasattr(os, "setpgrp"):
                os.setpgrp()
            _seed_globals(np.random.randint(2**31) + self.index)
            convert.reseed_generators(self.make, self.index)
        return self.make()

    def __reduce__(self) -> tuple[Any, ...]:
        """A user's `env.py` is the module `env_py`, which a spawned worker cannot find by name."""
        pickled = cloudpickle.dumps(self.make)
        named = [name for name in sys.modules if name.endswith("_py") and name.encode() in pickled]
        files = {name: getattr(sys.modules[name], "__file__", None) or "" for name in named}
        own = [file for name, file in files.items() if Path(file).name.replace(".", "_") == name]
        return _unpickle, (own, pickled, self.parent, self.index)


def _unpickle(files: list[str], pickled: bytes, parent: int, index: int) -> _Maker:
    for file in files:
        rl_core.load("env", f"{file}:__name__")
    return _Maker(pickle.loads(pickled), parent, index)


def _seed_globals(seed: int) -> None:
    """Seed the global generators, so that they differ from an env's own of the same seed."""
    words = np.random.SeedSequence([seed, 1]).generate_state(3).tolist()
    for start, word in zip((np.random.seed, random.seed, torch.manual_seed), words, strict=True):
        start(word)  # type: ignore[operator]


def _converted(make: Make, info_keys: Sequence[str]) -> gymnasium.Env[Any, Any]:
    return _Converted(make(), info_keys)


class _Converted(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Converts a copy's output before Gymnasium batches it, which would cast and reshape it."""

    def __init__(self, env: gymnasium.Env[Any, Any], info_keys: Sequence[str]) -> None:
        super().__init__(env)
        self.keeps_raw_rewards = statistics.keep_raw_rewards([*layers(env)])
        self._info_keys = [*info_keys, *[statistics.RAW_REWARD] * self.keeps_raw_rewards]
        self._codec = codec(env.observation_space, torch.Size())
        self.observation_space = _space(self._codec.spec)

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        if options.get("seed") is not None:
            _seed_globals(options["seed"])
        observation, info = outcomes.reset_result(self.env.reset(**options))
        return self._observation(observation), _mask_only(info)

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        observation, reward, terminated, truncated, info = outcomes.step(self.env, action)
        *columns, _ = outcomes.columns([reward], [terminated], [truncated], (1,))
        reward, terminated, truncated = (column.item() for column in columns)
        numbers = {key: convert.info_column([info], key).item() for key in self._info_keys}
        kept = numbers | _mask_only(info)
        return self._observation(observation), reward, terminated, truncated, kept

    def rl_statistics(self) -> dict[str, Any]:
        return statistics.read([*layers(self.env)])

    def rl_load_statistics(self, values: Mapping[str, Any]) -> None:
        statistics.load([*layers(self.env)], values)

    def _observation(self, value: object) -> Any:
        start = self._codec.start
        return _counted_from(
            start, convert.to_array(value, self._codec.spec, OBSERVATION, start=start)
        )


def _counted_from(start: Any, value: Any) -> Any:
    if isinstance(start, dict):
        return {key: _counted_from(start[key], part) for key, part in value.items()}
    return value if start is None else value + start


def _space(spec: Any) -> spaces.Space[Any]:
    """The space of values that have been converted to `spec`."""
    if isinstance(spec, Composite):
        return spaces.Dict([(key, _space(part)) for key, part in spec.items()])
    if isinstance(spec, Categorical):
        counts = np.asarray(spec.n)
        start = np.zeros_like(counts) if spec.start is None else spec.start.numpy()
        if counts.ndim:
            return spaces.MultiDiscrete(counts, start=start)
        return spaces.Discrete(int(counts), start=int(start))
    if isinstance(spec, Bounded):
        low, high = spec.low.numpy(), spec.high.numpy()
        return spaces.Box(low, high, dtype=low.dtype.type)
    return spaces.Box(-np.inf, np.inf, spec.shape)


def _mask_only(info: Mapping[str, Any]) -> dict[str, Any]:
    """The mask alone, as lists, since Gymnasium forces arrays into the first row's form."""
    return {"action_mask": _as_lists(info["action_mask"])} if "action_mask" in info else {}


def _as_lists(mask: object) -> object:
    if isinstance(mask, Mapping):
        return {key: _as_lists(part) for key, part in mask.items()}
    return mask.tolist() if isinstance(mask, np.ndarray) else mask
