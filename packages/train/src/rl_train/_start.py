"""Starting a run, and taking one up again."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch.nn.parameter import is_lazy

from rl_core import UsageError
from rl_train._deploy.evaluate import Evaluator
from rl_train._loop import Loop, seed_envs
from rl_train._processes import torchrun
from rl_train._recipe import files
from rl_train._recipe.build import Builder, building
from rl_train._recipe.plan import ROOTS, without_stale_options
from rl_train._runs import checkpoints, run_folder
from rl_train._runs.randomness import derive_seed, seed_globals
from rl_train._runs.run_folder import Run, RunPath


def train(
    recipe: str | os.PathLike[str] | Mapping[str, Any],
    *,
    out: RunPath | None = None,
    seed: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> Run:
    """Train from a recipe, and return the run. This seeds torch, NumPy and `random`.

    Under `torchrun`, every rank calls this and they train one run together.

    Args:
        recipe: A TOML file, the name of a recipe that a plugin ships, or the same as a dict.
        out: The run's folder; by default a new one in `runs`.
        seed: Replaces the recipe's.
        overrides: Values that replace the recipe's, such as `{"loss.clip_epsilon": 0.1}`.
        quiet: Show no progress.
    """
    name, folders = "run", [str(Path.cwd())]
    if not isinstance(recipe, Mapping):
        file = files.locate(recipe)
        name, folders = (
            Path(recipe).stem,
            list(dict.fromkeys([str(file.resolve().parent), *folders])),
        )
        recipe = files.read(file)
    changes = {**(overrides or {}), **({} if seed is None else {"seed": seed})}
    directory = None if out is None else Path(out).expanduser()
    with contextlib.ExitStack() as stack:
        stack.enter_context(torchrun.joined())
        if directory is not None:
            torchrun.lead(lambda: run_folder.refuse_taken(directory))
        recipe = files.override(without_stale_options(recipe, changes), changes)
        builder = stack.enter_context(building(recipe, folders))
        resolved = builder.plan.resolved()
        if len(set(torchrun.gather(run_folder.recipe_text(resolved)))) > 1:
            raise UsageError("the ranks were given different recipes")
        evaluator = _build(builder, stack)
        folder = torchrun.lead(lambda: run_folder.create(directory, name, resolved, folders))
        run = Run(folder, resolved, builder.built)
        try:
            with contextlib.nullcontext() if builder.rank else run_folder.locked(folder):
                Loop(run, builder, evaluator).train(quiet=quiet)
        except Exception:
            if not builder.rank:
                run_folder.discard_if_empty(folder)  # so that the mended command can use the folder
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
    changes = {key: x for key, x in (("frames", frames), ("device", device)) if x is not None}
    with contextlib.ExitStack() as stack:
        stack.enter_context(torchrun.joined())
        recipe, folders = torchrun.lead(lambda: run_folder.read(directory))
        torchrun.lead(lambda: stack.enter_context(run_folder.locked(directory)))
        builder = stack.enter_context(building(recipe | changes, folders))
        evaluator = _build(builder, stack)
        resumed = Run(directory, builder.plan.resolved(), builder.built)
        loop = Loop(resumed, builder, evaluator)
        if checkpoint := torchrun.lead(lambda: checkpoints.for_resuming(directory)):
            if frames is not None and frames < min(checkpoint.frames, recipe["frames"]):
                raise UsageError(
                    f"the run has {checkpoint.frames:,} frames already; --frames is the new total"
                )
            loop.restore(checkpoint)
        if changes:
            text = run_folder.recipe_text(resumed.recipe)
            torchrun.lead(lambda: run_folder.write_whole(directory / run_folder.RECIPE, text))
        loop.train(quiet=quiet)
    return resumed


def _build(builder: Builder, stack: contextlib.ExitStack) -> Evaluator | None:
    """Build everything, so that any mistake shows before the run's folder is touched."""
    settings = builder.plan.settings
    seed_globals(settings.seed)
    for table in (*ROOTS, *builder.plan.listeners):
        builder[table]
    if torchrun.size() > 1:  # they start from the same weights, and then each draws its own numbers
        torchrun.follow([x for x in builder["module"].parameters() if not is_lazy(x)])
        seed_globals(derive_seed(settings.seed, f"rank {builder.rank}"))
    seed_envs(builder.built, settings.seed, "env")
    if settings.eval_frames is None or builder.rank:
        return None
    # Not the episodes of `evaluate`, which would flatter the checkpoint that these pick as best.
    seed = derive_seed(settings.seed, "periodic evaluation")
    evaluator = Evaluator(builder, episodes=settings.eval_episodes, seed=seed)
    return stack.enter_context(contextlib.closing(evaluator))
