"""Starting a run, and taking one up again."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rl_core import UsageError
from rl_train import _checkpoints, _run, _toml
from rl_train._build import Builder, building, derive_seed, seed_globals
from rl_train._evaluate import Evaluator
from rl_train._loop import Loop
from rl_train._recipe import ROOTS, without_stale_options
from rl_train._run import Run, RunPath


def train(
    recipe: str | os.PathLike[str] | Mapping[str, Any],
    *,
    out: RunPath | None = None,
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
        name, folders = (
            Path(recipe).stem,
            list(dict.fromkeys([str(file.resolve().parent), *folders])),
        )
        recipe = _toml.read(file)
    changes = {**(overrides or {}), **({} if seed is None else {"seed": seed})}
    directory = None if out is None else Path(out).expanduser()
    if directory is not None:
        _run.refuse_taken(directory)
    with contextlib.ExitStack() as stack:
        recipe = _toml.override(without_stale_options(recipe, changes), changes)
        builder = stack.enter_context(building(recipe, folders))
        evaluator = _build(builder, stack)
        resolved = builder.plan.resolved()
        run = Run(_run.create(directory, name, resolved, folders), resolved, builder.built)
        try:
            with _run.locked(run.directory):
                Loop(run, builder, evaluator).train(quiet=quiet)
        except Exception:
            _run.discard_if_empty(run.directory)  # so that the mended command can use the folder
            raise
    return run


def resume(
    run: RunPath, *, frames: int | None = None, device: str | None = None, quiet: bool = False
) -> Run:
    """Go on with a run from its newest whole checkpoint, or from its start if it has none.

    This unpickles the checkpoint, so resume only runs that you trust.

    Args:
        run: The run's folder.
        frames: A new total to train to. Schedules stretch to it.
        device: Replaces the recipe's.
        quiet: Show no progress.
    """
    directory = Path(run).expanduser()
    recipe, folders = _run.read(directory)
    changes = {key: x for key, x in (("frames", frames), ("device", device)) if x is not None}
    with contextlib.ExitStack() as stack:
        stack.enter_context(_run.locked(directory))
        builder = stack.enter_context(building(recipe | changes, folders))
        evaluator = _build(builder, stack)
        resumed = Run(directory, builder.plan.resolved(), builder.built)
        loop = Loop(resumed, builder, evaluator)
        if checkpoint := _checkpoints.for_resuming(directory):
            if frames is not None and frames < min(checkpoint.frames, recipe["frames"]):
                raise UsageError(
                    f"the run has {checkpoint.frames:,} frames already; --frames is the new total"
                )
            loop.restore(checkpoint)
        if changes:
            _run.write_whole(directory / _run.RECIPE, _run.recipe_text(resumed.recipe))
        loop.train(quiet=quiet)
    return resumed


def _build(builder: Builder, stack: contextlib.ExitStack) -> Evaluator | None:
    """Build everything, so that any mistake shows before the run's folder is touched."""
    settings = builder.plan.settings
    seed_globals(settings.seed)
    for table in (*ROOTS, *builder.plan.listeners):
        builder[table]
    builder["env"].set_seed(derive_seed(settings.seed, "env"))
    if settings.eval_frames is None:
        return None
    # Not the episodes of `evaluate`, which would flatter the checkpoint that these pick as best.
    seed = derive_seed(settings.seed, "periodic evaluation")
    evaluator = Evaluator(builder, episodes=settings.eval_episodes, seed=seed)
    return stack.enter_context(contextlib.closing(evaluator))
