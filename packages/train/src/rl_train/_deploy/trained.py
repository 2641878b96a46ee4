"""Building a run's env and module again, with a checkpoint's weights."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from rl_core import UsageError, optional
from rl_train._recipe import objects, tree
from rl_train._recipe.build import Builder, building, parse_device
from rl_train._recipe.by_hand import with_held_parts
from rl_train._runs import checkpoints, provenance, run_folder
from rl_train._runs.changes import Changes, warn_of_other_bounds
from rl_train._runs.randomness import own_randomness
from rl_train._runs.run import Run, objects_of
from rl_train._runs.run_folder import RunPath


class Trained(NamedTuple):
    """A run as one of its checkpoints left it."""

    builder: Builder
    """Its module holds the checkpoint's weights."""
    setup: Mapping[str, Any]
    carried: Mapping[str, Tensor]
    """What was learnt besides those weights."""


@contextlib.contextmanager
def trained(
    run: RunPath,
    checkpoint: str | int,
    device: str,
    overrides: Mapping[str, Any] | None,
    *,
    evaluating: bool = False,
) -> Iterator[Trained]:
    """Build a run's env and module, and load a checkpoint. Nothing is unpickled.

    The module is sized by the env that it was trained in. The overrides of `env` therefore go to
    `eval_env`, which is planned if there are any, or when `evaluating`.
    """
    directory = Path(run).expanduser()
    stored = run_folder.read(directory)
    origin = provenance.origin_of(directory, stored.info)
    again, others = objects.passed_again(stored.recipe, overrides or {})
    edits = _edits(others)
    elsewhere = evaluating or any(key.startswith("eval_env") for key in edits)
    tables = ("env", "module", "eval_env") if elsewhere else ("env", "module")
    given = {**objects_of(run), **again}
    checkpoints.reading(directory, lambda: checkpoints.named(directory, checkpoint))  # fails early
    home = directory.absolute()  # the user's code may change the current folder
    recipe = with_held_parts(objects.override(stored.recipe, {**given, "device": device}))
    recipe = objects.override_as_typed(recipe, edits, origin)
    recipe.pop("collector", None)  # one that was built by hand has given its env and module
    # The checkpoint must not overwrite networks that the user holds, which may be training.
    module = recipe.get("module", {})
    if _holds_network(module):
        anew = again or any(key.startswith("module") for key in edits)
        if isinstance(run, Run) and not anew:  # such as a model that now has its adapters
            module = {"name": run.components["module"]}
        recipe["module"] = copy.deepcopy(module)
        if isinstance(network := recipe["module"].get("name"), nn.Module):
            network.to(parse_device(device))
    with (
        building(recipe, origin, tables) as builder,
        own_randomness(builder.device),
        origin.sources.in_use(),
    ):
        changeable = optional.Module(builder.plan.parts["module"].target).changeable_options
        for key in (key for key in edits if key.partition(".")[0] == "module"):
            if key.partition(".")[2] not in changeable:
                raise UsageError(f"{key} cannot change: the weights were trained with its value")
        builder.built["env"] = builder.make("env", num_envs=1, evaluation=True)
        module = builder["module"]

        def load() -> Trained:
            chosen = checkpoints.for_weights(home, checkpoint)
            setup = chosen.summary("setup") or {}
            builder.growth.repeat(setup.get("layers", {}))
            chosen.load_weights(module)
            return Trained(builder, setup, chosen.load_carried())

        loaded = checkpoints.reading(home, load)
        module.eval()
        if setup := loaded.setup:
            origin.note_modules(tree.names(stored.recipe))
            Changes.since(setup, stored.recipe).warn_of_differences(provenance.record(origin))
            warn_of_other_bounds(setup, builder["env"])
            for option, value in setup.get("scheduled", {}).items():
                if f"module.{option}" not in edits:
                    setattr(module, option, value)
        yield loaded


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


def _holds_network(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_network, value.values() if isinstance(value, dict) else value))
    return isinstance(value, nn.Module)
