"""Building a run's module again, with a checkpoint's weights."""

import contextlib
import copy
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from rl_core import UsageError, optional
from rl_train._processes.randomness import own_randomness
from rl_train._recipe import objects, tree
from rl_train._recipe.build import Builder, building, parse_device
from rl_train._recipe.by_hand import with_held_parts
from rl_train._runs import checkpoints, provenance, run_folder, trust
from rl_train._runs.changes import Changes
from rl_train._runs.run import Run, objects_of
from rl_train._runs.run_folder import RunPath
from rl_train._runs.specs import StoredEnv

_IN_SPECS = {"observation_spec", "action_spec", "groups", "team_sides"}


class Trained(NamedTuple):
    """A run as one of its checkpoints left it."""

    builder: Builder
    """Its module holds the checkpoint's weights. Its env may have specs alone."""
    setup: Mapping[str, Any]
    carried: Mapping[str, Tensor]
    """What was learnt besides those weights."""
    recipe: Mapping[str, Any]
    """The whole recipe, including the tables that the builder has not planned."""


@contextlib.contextmanager
def trained(
    run: RunPath,
    checkpoint: str | int,
    device: str,
    overrides: Mapping[str, Any] | None,
    *,
    trusted: bool = False,
    evaluating: bool = False,
) -> Iterator[Trained]:
    """Build a run's module on the specs that it was trained with, and load a checkpoint.

    The overrides of `env` go to `eval_env`, which is planned if there are any, or when
    `evaluating`. Otherwise no table is looked at that the module does not need.
    """
    directory = Path(run).expanduser()
    stored = run_folder.read(directory)
    if trusted:
        trust.grant(directory)
    origin = provenance.origin_of(directory, stored)
    again, others = objects.passed_again(stored.recipe, overrides or {})
    edits = _edits(others)
    plays = evaluating or any(key.startswith("eval_env") for key in edits)
    home = directory.absolute()  # the user's code may change the current folder
    setup = checkpoints.reading(directory, lambda: _setup(directory, checkpoint))
    whole = objects.override(stored.recipe, {**objects_of(run), **again, "device": device})
    whole = objects.override_as_typed(with_held_parts(whole), edits, origin)
    whole.pop("collector", None)  # one that was built by hand has given its env and module
    # The checkpoint must not overwrite networks that the user holds, which may be training.
    module = whole.get("module", {})
    if any(isinstance(value, nn.Module) for value in tree.leaves(module)):
        anew = again or any(key.startswith("module") for key in edits)
        if isinstance(run, Run) and not anew:  # such as a model that now has its adapters
            module = {"name": run.components["module"]}
        whole["module"] = copy.deepcopy(module)
        if isinstance(network := whole["module"].get("name"), nn.Module):
            network.to(parse_device(device))

    recipe, env = whole, None
    if (needs := setup["module_needs"]) is not None:
        asks_more = any(table == "env" and name not in _IN_SPECS for name, table in needs.items())
        env = StoredEnv(setup["specs"]) if setup["specs"] and not asks_more else None
        if env is not None and not plays:
            recipe = _with_only(whole, {"module", *needs.values()}) | {"env": {"name": env}}
    tables = ("env", "module", "eval_env") if plays else ("env", "module")
    with (
        building(recipe, origin, tables) as builder,
        own_randomness(builder.device),
        origin.sources.in_use(),
    ):
        changeable = optional.Module(builder.plan.parts["module"].target).changeable_options
        for key in (key for key in edits if key.partition(".")[0] == "module"):
            if key.partition(".")[2] not in changeable:
                raise UsageError(f"{key} cannot change: the weights were trained with its value")
        builder.built["env"] = env or builder.make("env", num_envs=1, evaluation=True)
        builder.action_bounds = setup["action_bounds"]
        module = builder["module"]

        def load() -> Trained:
            chosen = checkpoints.for_weights(home, checkpoint)
            builder.growth.repeat(chosen.added_layers())
            chosen.load_weights(module)
            return Trained(builder, chosen.manifest()["setup"], chosen.load_carried(), whole)

        loaded = checkpoints.reading(home, load)
        module.eval()
        for option, value in loaded.setup["scheduled"].items():
            if f"module.{option}" not in edits:
                setattr(module, option, value)
        try:
            yield loaded
        finally:  # an env's modules are known only once it has been built
            origin.note_modules(tree.names(stored.recipe))
        Changes.since(loaded.setup, stored.recipe).warn_of_differences(provenance.record(origin))


def _setup(directory: Path, which: str | int) -> dict[str, Any]:
    """Return how the chosen checkpoint was trained, skipping any whose manifest is damaged."""
    setups = (checkpoint.setup for checkpoint in checkpoints.named(directory, which))
    return next(filter(None, setups), None) or checkpoints.for_weights(directory, which).setup


def _with_only(recipe: Mapping[str, Any], tables: Collection[str]) -> dict[str, Any]:
    """The recipe's top-level keys and these tables, with what its teams change in them."""

    def kept(table: Mapping[str, Any]) -> dict[str, Any]:
        return {key: x for key, x in table.items() if key in tables or not isinstance(x, dict)}

    teams = recipe.get("teams", {})
    roles = {} if "name" in teams else {team: kept(role) for team, role in teams.items()}
    return kept(recipe) | ({"teams": roles} if roles else {})


def _edits(overrides: Mapping[str, Any]) -> dict[str, Any]:
    edits = {}
    for key, value in overrides.items():
        table = key.partition(".")[0]
        if table not in ("module", "env", "eval_env"):
            raise UsageError(
                f"{key!r} would change nothing here. Overrides are for options of env, eval_env "
                "and module, and for the objects that a run could not record."
            )
        edits[f"eval_{key}" if table == "env" else key] = value
    return edits
