"""Seeds, and the state of the global generators."""

import contextlib
import copy
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from rl_core import distributed, optional


def derive_seed(seed: int, purpose: str) -> int:
    """A seed of its own for each purpose, so that runs with nearby seeds share no stream."""
    return int(np.random.SeedSequence([seed, *purpose.encode()]).generate_state(1)[0] >> 2)


def seed_globals(seed: int) -> None:
    torch.manual_seed(derive_seed(seed, "torch"))
    np.random.seed(derive_seed(seed, "numpy"))
    random.seed(derive_seed(seed, "python"))


def rank_seed(seed: int, purpose: str) -> int:
    """Derive a seed for this purpose that is different on each rank."""
    rank = distributed.rank()
    return derive_seed(seed, f"{purpose}, rank {rank}" if rank else purpose)


def seed_envs(components: Mapping[str, Any], seed: int, purpose: str) -> None:
    """Give this rank's envs, and those of a collector that makes its own, their seeds."""
    for table in ("env", "collector"):
        optional.Collector(components[table]).set_seed(rank_seed(seed, purpose))


def random_state(device: torch.device) -> dict[str, Any]:
    return _state_without_numpy(device) | {"numpy": np.random.get_state()}


def set_random_state(state: Mapping[str, Any], device: torch.device) -> None:
    _set_without_numpy(state, device)
    np.random.set_state(state["numpy"])


def _state_without_numpy(device: torch.device) -> dict[str, Any]:
    state = {"python": random.getstate(), "cpu": torch.get_rng_state()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def _set_without_numpy(state: Mapping[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


@contextlib.contextmanager
def own_randomness(device: torch.device) -> Iterator[None]:
    """Whatever is drawn or seeded inside, the generators go on afterwards as if it had not been."""
    state = random_state(device)
    try:
        yield
    finally:
        set_random_state(state, device)


class OwnGenerators:
    """A state of the global generators that is in effect only within `with` blocks, which nest.

    It starts as a copy of the present one. NumPy's generator is exchanged whole, since copying its
    state would take a twentieth of a small batch.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._depth = device, 0
        self._aside = _state_without_numpy(device), copy.deepcopy(get_bit_generator())

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self._swap()

    def __exit__(self, *error: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._swap()

    def _swap(self) -> None:
        state, generator = self._aside
        self._aside = _state_without_numpy(self._device), get_bit_generator()
        _set_without_numpy(state, self._device)
        set_bit_generator(generator)
