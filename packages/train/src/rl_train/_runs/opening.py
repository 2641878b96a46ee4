"""Starting a run, and taking one up again: all that happens before a trainer's first batch."""

import collections
import contextlib
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w
from torch import nn
from torch.nn.parameter import is_lazy

from rl_core import Hooks, UsageError, distributed, optional
from rl_train._collect.returns import Returns
from rl_train._deploy.evaluate import Evaluator
from rl_train._recipe import files, objects
from rl_train._recipe.build import Builder, building
from rl_train._recipe.by_hand import by_team, refuse_strangers
from rl_train._recipe.origin import Origin
from rl_train._recipe.plan import ROOTS, without_stale_options
from rl_train._runs import checkpoints, run_folder
from rl_train._runs.checkpointer import Checkpointer
from rl_train._runs.metrics import MetricsLog
from rl_train._runs.randomness import derive_seed, seed_envs, seed_globals
from rl_train._runs.run import Run, objects_for
from rl_train._runs.run_folder import RunPath, Stored

log = logging.getLogger("rl_train")
Recipe = str | os.PathLike[str] | Mapping[str, Any]


@dataclass
class Opened:
    """A run whose components are built and whose folder is ours."""

    run: Run
    builder: Builder
    hooks: Hooks
    evaluator: Evaluator | None
    checkpointer: Checkpointer
    metrics_log: MetricsLog


def start(
    stack: contextlib.ExitStack,
    recipe: Recipe,
    out: RunPath | None,
    changes: Mapping[str, Any],
    hooks: Sequence[object],
) -> Opened:
    """Everything is built first, so that any mistake shows before the run's folder is touched."""
    name, folders = "run", [str(Path.cwd())]
    if not isinstance(recipe, Mapping):
        file = files.locate(recipe)
        name, folders = (
            Path(recipe).stem,
            list(dict.fromkeys([str(file.resolve().parent), *folders])),
        )
        recipe = files.read(file)
    directory = None if out is None else Path(out).expanduser()
    if directory is not None:
        distributed.on_rank_zero(lambda: run_folder.refuse_taken(directory))
    recipe = objects.override(without_stale_options(recipe, changes), changes)
    builder = stack.enter_context(building(recipe, Origin(folders)))
    complete, _ = builder.plan.record()
    recorded, given = builder.plan.record(for_reopening=True)
    if len(set(distributed.all_gather(tomli_w.dumps(recorded)))) > 1:
        raise UsageError("the ranks were given different recipes")
    caller, evaluator = _build(stack, builder, hooks)

    stored = Stored(recorded, builder.plan.origin, _essential(hooks))
    folder = distributed.on_rank_zero(lambda: run_folder.create(directory, name, stored))

    def free_the_folder(kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None and issubclass(
            kind, Exception
        ):  # so that the mended command can use it
            run_folder.discard_if_empty(folder)

    if not builder.rank:
        stack.push(free_the_folder)
        stack.enter_context(run_folder.locked(folder))
    run = Run(folder, complete, builder.built, _objects=given, _hooks=hooks)
    return Opened(
        run, builder, caller, evaluator, _checkpointer(run, builder), MetricsLog(folder, 0)
    )


def reopen(
    stack: contextlib.ExitStack,
    earlier: RunPath,
    settings: Mapping[str, Any],
    overrides: Mapping[str, Any],
    hooks: Sequence[object] | None,
) -> Opened:
    """`settings` replace the recipe's, and `overrides` pass its objects again."""
    directory = Path(earlier).expanduser()
    stored = distributed.on_rank_zero(lambda: run_folder.read(directory))
    distributed.on_rank_zero(lambda: stack.enter_context(run_folder.locked(directory)))
    if hooks is None and isinstance(earlier, Run):
        hooks = earlier._hooks
    _check_hooks(stored.hooks, hooks)
    hooks = hooks or ()
    recipe = objects.override(
        stored.recipe, {**objects_for(earlier, stored.recipe, overrides), **settings}
    )
    builder = stack.enter_context(building(recipe, stored.origin))
    recorded, given = builder.plan.record()
    caller, evaluator = _build(stack, builder, hooks)
    run = Run(directory, recorded, builder.built, _objects=given, _hooks=hooks)
    checkpointer, rows = _checkpointer(run, builder), 0
    if checkpoint := distributed.on_rank_zero(lambda: checkpoints.for_resuming(directory)):
        if builder.plan.settings.frames < min(checkpoint.frames, stored.recipe.get("frames", 0)):
            raise UsageError(
                f"the run has {checkpoint.frames:,} frames already; --frames is the new total"
            )
        rows = checkpointer.restore(checkpoint)
    if settings:  # the other keys stay as they were recorded, whoever reopens the run
        text = tomli_w.dumps({**stored.recipe, **{key: recorded[key] for key in settings}})
        distributed.on_rank_zero(
            lambda: run_folder.write_whole(directory / run_folder.RECIPE, text)
        )
    if hooks and _essential(hooks) != stored.hooks:
        distributed.on_rank_zero(lambda: run_folder.note_hooks(directory, _essential(hooks)))
    return Opened(run, builder, caller, evaluator, checkpointer, MetricsLog(directory, rows))


def _build(
    stack: contextlib.ExitStack, builder: Builder, hooks: Sequence[object]
) -> tuple[Hooks, Evaluator | None]:
    plan, settings = builder.plan, builder.plan.settings
    seed_globals(settings.seed)
    by_hand = [table for table, part in plan.parts.items() if part.built]
    for table in (*ROOTS, *plan.listeners, *by_hand):
        builder[table]
    refuse_strangers(builder.built, by_hand)
    if distributed.world_size() > 1:  # all start from the same weights, and then draw differently
        networks = [x for table in ("module", "loss") for x in by_team(builder.built.get(table))]
        weights = (x for each in networks if isinstance(each, nn.Module) for x in each.parameters())
        distributed.broadcast(x for x in dict.fromkeys(weights) if not is_lazy(x))  # targets too
        seed_globals(derive_seed(settings.seed, f"rank {builder.rank}"))
    seed_envs(builder.built, settings.seed, "env")
    caller = Hooks(*(builder[table] for table in plan.listeners), strict=hooks, rank=builder.rank)
    if settings.eval_frames is None or builder.rank:
        return caller, None
    # Not the episodes of `evaluate`, which would flatter the checkpoint that these pick as best.
    seed = derive_seed(settings.seed, "periodic evaluation")
    evaluator = Evaluator(builder, episodes=settings.eval_episodes, seed=seed)
    return caller, stack.enter_context(contextlib.closing(evaluator))


def _checkpointer(run: Run, builder: Builder) -> Checkpointer:
    returns = Returns(builder["env"].groups)
    return Checkpointer(run, builder.plan.settings, builder.device, returns, _named(run._hooks))


def _named(hooks: Sequence[object]) -> dict[str, object]:
    """Each hook by its class, so that its state finds it again in any order."""
    named, seen = {}, collections.Counter[str]()
    for hook in hooks:
        name = type(hook).__name__
        seen[name] += 1
        named[name if seen[name] == 1 else f"{name} {seen[name]}"] = hook
    return named


def _essential(hooks: Sequence[object]) -> dict[str, bool]:
    """For each hook, whether it has state or changes the batch."""
    return {
        name: bool(optional.Part(hook).load_state_dict) or hasattr(hook, "rl_batch_collected")
        for name, hook in _named(hooks).items()
    }


def _check_hooks(before: Mapping[str, bool], hooks: Sequence[object] | None) -> None:
    gone = [name for name in before if name not in _named(hooks or ())]
    if hooks is None and any(before.values()):
        raise UsageError(
            f"this run was given the hooks {', '.join(before)}. Pass them again from Python, as "
            "resume(run, hooks=[...]); hooks=[] goes on without them."
        )
    if gone and not distributed.rank():
        log.warning("the run goes on without its hooks %s", ", ".join(gone))
