"""The training loop: the collector yields a batch, the learner updates, hooks hear the metrics."""

import contextlib
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase

from rl_core import Hooks
from rl_train import _run, _toml, _weights
from rl_train._build import Builder, derive_seed, importing_from, seed_globals, threads
from rl_train._groups import real_steps
from rl_train._optimizer import NonFiniteError
from rl_train._progress import Report, progress
from rl_train._recipe import ROOTS, Plan
from rl_train._returns import Returns
from rl_train._run import Run


def train(
    recipe: str | os.PathLike[str] | Mapping[str, Any],
    *,
    out: str | os.PathLike[str] | None = None,
    seed: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> Run:
    """Train from a recipe, and return the run. This seeds torch, NumPy and `random`.

    Args:
        recipe: A TOML file, the name of a recipe that a plugin ships, or the same as a dict.
        out: The run's folder; by default a new one in `runs`.
        seed: Replaces the recipe's.
        overrides: Values that replace the recipe's, such as `{"loss.clip_epsilon": 0.1}`.
        quiet: Show no progress.
    """
    name, folders = "run", [str(Path.cwd())]
    if not isinstance(recipe, Mapping):
        file = _toml.locate(recipe)
        name, folders = file.stem, [str(file.resolve().parent), *folders]
        recipe = _toml.read(file)
    recipe = _toml.override(
        recipe, {**(overrides or {}), **({} if seed is None else {"seed": seed})}
    )
    directory = None if out is None else Path(out).expanduser()
    if directory is not None:
        _run.refuse_taken(directory)

    with contextlib.ExitStack() as stack:
        stack.enter_context(importing_from(folders))
        plan = Plan(recipe)
        stack.enter_context(threads(plan.settings.threads))
        builder = stack.enter_context(contextlib.closing(Builder(plan)))
        seed_globals(plan.settings.seed)
        env, module, *_ = (builder[table] for table in ROOTS)
        env.set_seed(derive_seed(plan.settings.seed, "env"))
        hooks = Hooks(*(builder[table] for table in plan.listeners))
        directory = _run.create(directory, name, plan.resolved(), folders)
        run = Run(directory, plan.resolved(), builder.built)

        stack.callback(hooks.call, "rl_run_end", run=run)
        stack.callback(_weights.save, module, directory / _run.POLICY)
        hooks.call("rl_run_start", run=run)
        _loop(run, hooks, stack.enter_context(progress(plan.settings.frames, quiet=quiet)))
    return run


def _loop(run: Run, hooks: Hooks, report: Report) -> None:
    env, module, collector, learner = (run.components[table] for table in ROOTS)
    total, returns = run.recipe["frames"], Returns(env.groups)
    with (run.directory / _run.METRICS).open("a", encoding="utf-8") as log:
        start = before = time.perf_counter()
        for batch in collector:
            frames, episodes = returns.add(batch)
            try:
                learnt = learner.update(batch, run.frames / total)
            except NonFiniteError as error:
                raise NonFiniteError(
                    f"{error} after {run.frames:,} frames. {_diagnose(batch)} "
                    f"The last good weights are in {run.directory}."
                ) from None
            if hasattr(module, "update_statistics"):
                module.update_statistics(batch)
            run.frames += frames
            now = time.perf_counter()
            clock = {"seconds": now - start, "frames_per_second": frames / (now - before)}
            before = now

            metrics = {"frames": run.frames, **clock, **episodes, **learnt}
            log.write(_run.metrics_line(metrics))
            log.flush()
            run.metrics = {**run.metrics, **metrics}
            hooks.call("rl_iteration_end", run=run, metrics=metrics)
            report(run.metrics)
            if run.frames >= total:
                return


def _diagnose(batch: TensorDictBase) -> str:
    """Name the earliest real step that holds a NaN or an infinity."""
    real, found = real_steps(batch), []
    value: Any
    for key, value in batch.items(True, True):
        numeric = isinstance(value, torch.Tensor) and value.is_floating_point()
        if numeric and value.shape[: real.ndim] == real.shape:
            bad = ~value.isfinite().reshape(*real.shape, -1).all(-1) & real
            name = key if isinstance(key, str) else ".".join(key)
            # Within a step: the observation, then what the policy made of it, then the outcome.
            order = 2 if name.startswith("next.") else 0 if "observation" in name else 1
            found += [(time, order, name, row) for time, row in bad.T.nonzero()[:1].tolist()]
    if not found:
        return "The batch was finite, so try a lower learning rate or a smaller reward_scale."
    time, _, name, row = min(found)
    return f"It began in {name!r}, in env {row} at step {time} of the batch."
