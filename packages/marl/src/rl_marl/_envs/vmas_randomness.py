"""A random state for each VMAS env. The library's envs share one, which covers only the CPU."""

import contextlib
import importlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch


class Randomness:
    """What one env draws from, so that it repeats from its seed whatever else is drawn."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._on_host: list[Any] = [
            torch.Generator().manual_seed(seed).get_state(),
            np.random.RandomState(seed % 2**32).get_state(),
            random.Random(seed).getstate(),
        ]
        self._device = device
        if device.type != "cpu":
            runtime = torch.get_device_module(device)
            with torch.random.fork_rng(range(runtime.device_count()), device_type=device.type):
                torch.manual_seed(seed)
                self._on_device = runtime.get_rng_state(device)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        self._exchange()
        try:
            yield
        finally:
            self._exchange()

    def _exchange(self) -> None:
        """Swap these states with those that VMAS draws from."""
        library = importlib.import_module("vmas.simulator.environment")
        shared = library.Environment.vmas_random_state
        self._on_host, shared[:] = list(shared), self._on_host
        if self._device.type != "cpu":
            runtime = torch.get_device_module(self._device)
            state, self._on_device = self._on_device, runtime.get_rng_state(self._device)
            runtime.set_rng_state(state, self._device)
