"""Building a run's env and module again, with a checkpoint's weights."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from rl_train._recipe import objects
from rl_train._recipe.build import Builder, building, parse_device
from rl_train._recipe.by_hand import with_held_parts
from rl_train._runs import checkpoints, run_folder
from rl_train._runs.randomness import own_randomness
from rl_train._runs.run import Run, objects_for
from rl_train._runs.run_folder import RunPath


@contextlib.contextmanager
def trained(
    run: RunPath, checkpoint: str | int, device: str, overrides: Mapping[str, Any] | None
) -> Iterator[Builder]:
    """A builder whose module holds a checkpoint's weights. Nothing is unpickled."""
    directory = Path(run).expanduser()
    stored = run_folder.read(directory)
    found = checkpoints.for_weights(directory, checkpoint)
    given = objects_for(run, stored.recipe, overrides or {})
    recipe = with_held_parts(objects.override(stored.recipe, {**given, "device": device}))
    recipe.pop("collector", None)  # one that was built by hand has given its env and module
    # The checkpoint must not overwrite networks that the user holds, which may be training.
    module = recipe.get("module", {})
    if _holds_network(module):
        if isinstance(run, Run) and not overrides:  # such as a model that now has its adapters
            module = {"name": run.components["module"]}
        recipe["module"] = copy.deepcopy(module)
        if isinstance(network := recipe["module"].get("name"), nn.Module):
            network.to(parse_device(device))
    with (
        building(recipe, stored.origin, ("env", "module")) as builder,
        own_randomness(builder.device),
    ):
        builder.built["env"] = builder.make("env", num_envs=1, evaluation=True)
        found.load_weights(builder["module"].eval())
        yield builder


def _holds_network(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_network, value.values() if isinstance(value, dict) else value))
    return isinstance(value, nn.Module)
