"""Ten times the usual size, with the usual size as the peer: 1x is time in step with the data."""

import functools
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict

import rl_core
from rl_bench._harness.side import Rows, Side


def rows() -> Rows:
    sides = {"envs": _envs, "frames": _frames, "agents": _agents, "tokens": _tokens, "rows": _rows}
    found: Rows = {f"10x the {x}": functools.partial(_row, make) for x, make in sides.items()}
    command = [sys.executable, "-m", "rl_core", "list-plugins"]
    listing = functools.partial(subprocess.run, command, capture_output=True, check=True)
    return found | {"list-plugins": lambda: {"ours": listing}}


def _row(make: Callable[[int], Side]) -> dict[str, Any]:
    """Each side returns how much data it went through."""

    def check(large: float, usual: float) -> None:
        assert 9 < large / usual < 11, f"the sizes are {large} and {usual}"

    peer = {"peer": lambda: {"the usual size": make(1)}, "check": check}
    return {"ours": make(10), **peer, "work": float, "unit": "item"}


def _ppo(envs: int, batches: int) -> Side:
    from rl_bench._rows import ppo

    recipe = ppo.settings(envs, 128, 32 * envs, "sync") | {"frames": batches * envs * 128}
    return lambda: ppo.train(recipe).frames


def _envs(scale: int) -> Side:
    return _ppo(8 * scale, 3)


def _frames(scale: int) -> Side:
    return _ppo(8, 3 * scale)


def _agents(scale: int) -> Side:
    from rl_marl import MultiAgentMLP

    options: Any = {"centralized": False, "share_params": False, "num_cells": [64, 64]}
    network, x = MultiAgentMLP(18, 5, 8 * scale, **options), torch.randn(256, 8 * scale, 18)
    return lambda: network(x).shape[1]


def _tokens(scale: int) -> Side:
    env = rl_core.make("env", "llm-hashing", vocab_size=50_257)
    prompts = TensorDict(observation=torch.randint(50_257, (256, 512 * scale)), batch_size=[256])
    return lambda: env.reset(prompts.copy())["observation"].numel()


def _rows(scale: int) -> Side:
    from rl_bench._rows.replay import random_rows
    from rl_offpolicy import LazyTensorStorage, PrioritizedSampler, ReplayBuffer

    data = random_rows(10_000)

    def fill() -> int:
        storage = LazyTensorStorage(len(data) * scale)
        buffer = ReplayBuffer(storage=storage, sampler=PrioritizedSampler())
        return sum(len(buffer.extend(data)) for _ in range(scale))

    return fill
