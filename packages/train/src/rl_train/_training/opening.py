"""Starting a run, and taking one up again: all that happens before a trainer's first batch."""

import collections
import contextlib
import logging
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w
from torch.nn.parameter import is_lazy

from rl_core import Hooks, UsageError, distributed, optional
from rl_train._deploy.evaluate import Evaluator
from rl_train._deploy.fit import find_reordered_team
from rl_train._processes.randomness import derive_seed, seed_envs, seed_globals
from rl_train._recipe import objects, schedules, tree, tuning
from rl_train._recipe.bounds import bounds_of
from rl_train._recipe.build import Builder, building
from rl_train._recipe.by_hand import named_parts, refuse_other_networks, weights_of
from rl_train._recipe.critics import is_critic_untrained, own_critic
from rl_train._recipe.idle import refuse_idle_parts
from rl_train._recipe.origin import Origin
from rl_train._recipe.reading import Recipe, read
from rl_train._recipe.settings import UNITS
from rl_train._recipe.sizes import refuse_large_updates
from rl_train._recipe.tables import ROOTS
from rl_train._runs import (
    checkpoint_writing,
    checkpoints,
    inputs,
    provenance,
    run_folder,
    specs,
    trust,
)
from rl_train._runs.changes import Changes, setup_of, with_changes
from rl_train._runs.env_changes import EnvChanges
from rl_train._runs.env_statistics import EnvStatistics
from rl_train._runs.metrics import MetricsLog
from rl_train._runs.run import Run, objects_of
from rl_train._runs.run_folder import RunPath, Stored
from rl_train._training.checkpointer import Checkpointer
from rl_train._training.evaluating import periodic_evaluator, refuse_second_simulator
from rl_train._training.scheduler import Scheduler
from rl_train._training.warm_start import WarmStart, warm_tables

log = logging.getLogger("rl_train")
_HOOKS = ("rl_run_start", "rl_batch_collected", "rl_iteration_end", "rl_run_end")


@dataclass
class Opened:
    """A run whose components are built and whose folder is ours."""

    run: Run
    builder: Builder
    hooks: Hooks
    evaluator: Evaluator | None
    checkpointer: Checkpointer
    scheduler: Scheduler
    metrics_log: MetricsLog


class _Built(NamedTuple):
    """What a run has besides its recipe's components."""

    hooks: Hooks
    evaluator: Evaluator | None
    statistics: EnvStatistics
    warm_start: WarmStart | None


def start(
    stack: contextlib.ExitStack,
    recipe: Recipe,
    out: RunPath | None,
    changes: Mapping[str, Any],
    hooks: Sequence[object],
) -> Opened:
    """Everything is built first, so that any mistake shows before the run's folder is touched."""
    name, recipe, origin = read(recipe, changes)
    started_in = Path.cwd()  # the user's code may change it
    directory = None if out is None else Path(out).expanduser()
    if directory is not None:
        distributed.on_rank_zero(lambda: run_folder.refuse_taken(directory))
    builder = stack.enter_context(building(recipe, origin))
    if len(set(distributed.all_gather(tomli_w.dumps(builder.plan.record()[0])))) > 1:
        raise UsageError("the ranks were given different recipes")
    warm_start = _make_env(builder, None)
    if tuning.undecided(builder.plan):
        first_module = warm_start.module_options() if warm_start else None
        tuning.tune(builder.plan, builder["env"], first_module)
    recorded, given = builder.plan.record(for_reopening=True)
    built = _build(stack, builder, hooks, warm_start)

    stored = Stored(recorded, {**_provenance(origin, recorded), "hooks": _essential(hooks)})
    stored.info["objects"] = objects.digests(recorded, given)
    if teams := optional.Env(builder["env"]).group_map:
        stored.info["group_map"] = {team: [*map(str, agents)] for team, agents in teams.items()}
    with contextlib.chdir(started_in):
        folder = distributed.on_rank_zero(lambda: run_folder.create(directory, name, stored))
    absolute = started_in / folder

    def free_the_folder(kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None and issubclass(kind, Exception):  # the mended command can then use it
            run_folder.discard_if_empty(absolute)

    if not builder.rank:
        stack.push(free_the_folder)
        stack.enter_context(run_folder.locked(absolute))
    stored = inputs.keep(absolute, stored, origin)
    complete, _ = builder.plan.record()
    run = Run(folder, complete, builder.built, _objects=given, _hooks=hooks, _home=absolute)
    scheduler = Scheduler(builder.plan.schedules, run)
    checkpointer = _checkpointer(run, builder, stored, scheduler, built, at_start=True)
    metrics_log = MetricsLog(absolute)
    return Opened(run, builder, built.hooks, built.evaluator, checkpointer, scheduler, metrics_log)


def reopen(
    stack: contextlib.ExitStack,
    earlier: RunPath,
    overrides: Mapping[str, Any],
    hooks: Sequence[object] | None,
    trusted: bool,
) -> Opened:
    """`overrides` pass the run's objects again, or change its recipe. A refusal changes nothing."""
    directory = Path(earlier).expanduser()
    absolute = directory.absolute()
    stored = distributed.on_rank_zero(lambda: run_folder.read(directory))
    distributed.on_rank_zero(lambda: stack.enter_context(run_folder.locked(absolute)))
    if trusted:
        distributed.on_rank_zero(lambda: trust.grant(directory))
    if hooks is None and isinstance(earlier, Run):
        hooks = earlier._hooks
    _check_hooks(stored.info["hooks"], hooks)
    hooks = hooks or ()
    checkpoint = distributed.on_rank_zero(lambda: checkpoint_writing.for_resuming(directory))
    setup = distributed.on_rank_zero(lambda: checkpoint.setup if checkpoint else setup_of(stored))

    origin = provenance.origin_of(directory, stored, distributed.on_rank_zero)
    again, edits = objects.passed_again(stored.recipe, overrides)
    recipe = objects.override_as_typed(
        objects.override(stored.recipe, {**objects_of(earlier), **again}), edits, origin
    )
    schedules.refuse_overridden(recipe, edits)
    for unit in UNITS if checkpoint else ():
        if unit in stored.recipe and not recipe.get(unit):
            raise UsageError(f"the run's length is in {unit}; give a new total as --set {unit}=N")
    builder = stack.enter_context(building(recipe, origin))
    complete, _ = builder.plan.record()
    recorded, given = builder.plan.record(for_reopening=True)
    recorded = with_changes(stored.recipe, edits, recorded)
    changes = Changes.since(setup, recorded)
    if checkpoint:
        changes.refuse_fixed(builder.plan)
        if builder.plan.settings.length.total < min(
            checkpoint.frames, stored.recipe.get("frames", 0)
        ):
            raise UsageError(
                f"the run has {checkpoint.frames:,} frames already; --frames is the new total"
            )
    for name in tree.names(changes.before) - tree.names(recorded):
        origin.sources.files.pop(name, None)
    builder.action_bounds = setup.get("action_bounds", {})
    first_weights = checkpoints.Checkpoint(absolute / run_folder.CHECKPOINTS / run_folder.INIT)
    built = _build(stack, builder, hooks, _make_env(builder, checkpoint and first_weights))

    now = Stored(
        recorded, stored.info | _provenance(origin, recorded) | {"hooks": _essential(hooks)}
    )
    run = Run(directory, complete, builder.built, _objects=given, _hooks=hooks, _home=absolute)
    scheduler = Scheduler(builder.plan.schedules, run)
    checkpointer = _checkpointer(run, builder, now, scheduler, built, at_start=not checkpoint)
    rows = 0
    if checkpoint:
        checkpoint = checkpoints.Checkpoint(absolute / checkpoint.path.relative_to(directory))
        changes.refuse_overwritten(builder, recipe)
        if fault := find_reordered_team(stored.info.get("group_map", {}), builder["env"]):
            raise UsageError(fault)
        restart = distributed.on_rank_zero(lambda: changes.restarts_episodes(now.info))
        with changes.explaining_load_errors(), origin.sources.in_use():
            rows = checkpointer.restore(checkpoint, restart, changes.values)

    def update_folder() -> None:
        checkpoint_writing.set_aside_later(absolute, checkpoint.frames if checkpoint else None)
        for kept in checkpoints.listed(absolute):
            kept.upgrade()
        run_folder.update(absolute, stored, now, trusted=origin.sources.trusted)

    distributed.on_rank_zero(update_folder)
    if not checkpoint:  # it may have been killed before it had them
        checkpointer.setup |= setup_of(inputs.keep(absolute, now, origin))
    metrics_log = MetricsLog(absolute, rows, run.frames)
    return Opened(run, builder, built.hooks, built.evaluator, checkpointer, scheduler, metrics_log)


def _provenance(origin: Origin, recorded: Mapping[str, Any]) -> dict[str, Any]:
    origin.note_modules(tree.names(recorded))
    return provenance.record(origin)


def _make_env(builder: Builder, first_weights: checkpoints.Checkpoint | None) -> WarmStart | None:
    """Build the env, and return any warm start. That comes first: an env may ask for the module."""
    refuse_second_simulator(builder)
    warm_start = WarmStart(builder, first_weights) if warm_tables(builder.plan) else None
    if warm_start:
        builder.fill_module = warm_start.load_weights
        builder.action_bounds = builder.action_bounds or warm_start.action_bounds()
    seed_globals(builder.plan.settings.seed)  # its constructor may draw
    passes = optional.Env(builder["env"]).passes
    if builder.plan.settings.passes and passes is None:
        raise UsageError("passes need an env that goes through data, as a language model's does")
    return warm_start


def _build(
    stack: contextlib.ExitStack,
    builder: Builder,
    hooks: Sequence[object],
    warm_start: WarmStart | None,
) -> _Built:
    plan, settings = builder.plan, builder.plan.settings
    seed_globals(settings.seed)  # the weights do not depend on what the env has drawn
    by_hand = [table for table, part in plan.parts.items() if part.built and table != "eval_env"]
    for table in (*ROOTS, *plan.listeners, *by_hand):
        builder[table]
    _warn_of_other_bounds(builder)
    refuse_large_updates(builder)
    refuse_other_networks(builder.built, by_hand)
    listeners = _listeners(builder, hooks)
    with plan.origin.sources.in_use():
        refuse_idle_parts(builder, [*hooks, *listeners.values()])
        statistics = EnvStatistics(builder)
    if distributed.world_size() > 1:  # all start from the same weights, and then draw differently
        weights = weights_of(builder.built, "module", "loss")  # target networks too
        distributed.broadcast(weight for weight in weights if not is_lazy(weight))
        seed_globals(derive_seed(settings.seed, f"rank {builder.rank}"))
    seed_envs(builder.built, settings.seed, "env")
    loggers = [listeners.pop("logger")] if "logger" in listeners else []
    caller = Hooks(*listeners.values(), strict=hooks, loggers=loggers, rank=builder.rank)
    evaluator = None if builder.rank else periodic_evaluator(stack, builder, statistics)
    return _Built(caller, evaluator, statistics, warm_start)


def _warn_of_other_bounds(builder: Builder) -> None:
    env = builder["env"]
    kept = bounds_of(builder.action_spec, len(env.batch_size))
    for key, now in bounds_of(env.action_spec, len(env.batch_size)).items():
        if kept[key] != now and not builder.rank:
            log.warning(
                "the %s's bounds are now %s; a policy that squashes its actions keeps to the %s "
                "that it was trained with",
                key,
                *(textwrap.shorten(text, 80) for text in (now, kept[key])),
            )


def _listeners(builder: Builder, hooks: Sequence[object]) -> dict[str, object]:
    """The components that have a hook's method, whether or not another component uses them."""
    return {
        name: part
        for name, part in named_parts(builder.built)
        if name in builder.plan.listeners or any(hasattr(type(part), x) for x in _HOOKS)
        if not any(part is hook for hook in hooks)
    }


def _checkpointer(
    run: Run,
    builder: Builder,
    stored: Stored,
    scheduler: Scheduler,
    built: _Built,
    *,
    at_start: bool,
) -> Checkpointer:
    """A warm start is finished here, once the parts' own first values have been noted."""
    run._envs = EnvChanges(builder)
    setup = setup_of(stored) | {
        "specs": specs.describe(builder["env"]),
        "action_bounds": bounds_of(builder.action_spec, len(builder["env"].batch_size)),
        "module_needs": builder.plan.needs_of("module"),
    }
    losses = named_parts({"loss": builder.built.get("loss")})
    critics = {name: x for name, loss in losses if (x := own_critic(loss, builder["module"]))}
    untrained = is_critic_untrained(builder.built) and not built.warm_start
    setup["critics"] = {"of_losses": critics, "untrained": untrained}
    checkpointer = Checkpointer(
        run, builder, run._envs, built.statistics, _named(run._hooks), setup, scheduler
    )
    if built.warm_start:
        built.warm_start.grow_losses()
    if built.warm_start and at_start:
        built.warm_start.carry_over(checkpointer.learnt, built.statistics)
        checkpointer.save_weights(run_folder.INIT)  # a resumed run builds its reference from these
    return checkpointer


def _named(hooks: Sequence[object]) -> dict[str, object]:
    """Name each hook by its class, so that its state finds it again in any order."""
    named, seen = {}, collections.Counter[str]()
    for hook in hooks:
        name = type(hook).__name__
        seen[name] += 1
        named[name if seen[name] == 1 else f"{name} {seen[name]}"] = hook
    return named


def _essential(hooks: Sequence[object]) -> dict[str, bool]:
    """Say of each hook whether training depends on it, as it has state or changes the batch."""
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
