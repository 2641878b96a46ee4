"""Measuring a policy."""

import contextlib
import logging
import os
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from annotated_types import Interval
from tensordict.nn import InteractionType, set_interaction_type

import rl_core
from rl_core import Env, Module, checked
from rl_train import _run, _toml, _weights
from rl_train._build import Builder, derive_seed, importing_from, threads
from rl_train._collector import act
from rl_train._groups import agent_rewards, real_steps
from rl_train._recipe import Plan
from rl_train._returns import summarise

log = logging.getLogger("rl_train")
MAX_ENVS = 25


@checked
def evaluate(
    run: str | os.PathLike[str],
    *,
    episodes: Annotated[int, Interval(ge=1, le=10**6)] = 100,
    seed: Annotated[int, Interval(ge=0, lt=2**63)] = 0,
    max_steps: Annotated[int, Interval(ge=1, le=10**9)] = 100_000,
    device: str = "cpu",
) -> dict[str, float]:
    """Play a run's policy with deterministic actions, on episodes that training did not see.

    Returns `return_mean`, `return_std`, `episodes` and `length_mean`.

    Args:
        run: A run's folder, or what `train` returned.
        episodes: How many to play.
        seed: Picks the episodes.
        max_steps: Cut an episode that is still going after this many steps, with a warning.
        device: Where to run the policy.
    """
    directory = Path(run).expanduser()
    with contextlib.ExitStack() as stack:
        stack.enter_context(importing_from(_run.read_info(directory).get("import_path", [])))
        plan = Plan(_toml.read(directory / _run.RECIPE))
        stack.enter_context(threads(plan.settings.threads))
        stack.enter_context(torch.random.fork_rng([]))
        builder = stack.enter_context(
            contextlib.closing(Builder(plan, device=device, evaluation=True))
        )
        env = builder.built["env"] = builder.make("env", num_envs=min(episodes, MAX_ENVS))
        module = builder["module"].eval()
        _weights.load(module, directory / _run.POLICY)
        torch.manual_seed(seed)
        env.set_seed(derive_seed(seed, "evaluation"))
        return play(env, module, episodes, max_steps, builder.device)


@torch.no_grad()
def play(
    env: Env, module: Module, episodes: int, max_steps: int, device: torch.device
) -> dict[str, float]:
    """Play in rounds of one episode a row: taking the first to end would favour short ones."""
    rows, finished, cut = env.batch_size[0], [], 0
    with set_interaction_type(InteractionType.DETERMINISTIC):
        for played in range(0, episodes, rows):
            going = np.arange(rows) < episodes - played
            sums = np.zeros((rows, len(env.groups) + 1))
            td = rl_core.reset(env)
            for _ in range(max_steps):
                step, td = rl_core.step_and_maybe_reset(env, act(module, td, device))
                rewards, sizes = agent_rewards(step, env.groups)
                sums[going, :-1] += rewards.numpy(force=True)[going]
                sums[going, -1] += real_steps(step).numpy(force=True)[going]
                going &= ~step["next", "done"].numpy(force=True)[:, 0]
                if not going.any():
                    break
            cut += going.sum()
            finished.append(sums[: episodes - played])
    if cut:
        log.warning("%d of %d episodes were cut after %d steps", cut, episodes, max_steps)
    return summarise(np.concatenate(finished), env.groups, sizes)
