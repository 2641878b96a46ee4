"""The tables that a recipe has by default, and which keys a table takes."""

import contextlib
from collections.abc import Mapping
from typing import Any

import rl_core
from rl_core import Options, UsageError
from rl_train._learn.torch_optimizer import TorchOptimizer, is_torch_optimizer
from rl_train._recipe import objects
from rl_train._recipe.by_hand import is_built
from rl_train._recipe.settings import Arrangement

# In the order in which their `recipe_defaults` take precedence.
DEFAULT_NAMES = {
    "env": "gym",
    "loss": "ppo-clip",
    "module": "actor-critic",
    "learner": "on-policy",
    "collector": "steps",
    "estimator": "gae",
    "optimizer": "adam",
}
ROOTS = ("env", "module", "collector", "learner")
ENVS = ("env", "eval_env")


def options_of(kind: str, target: Any, *, built: bool = False) -> Options:
    if built:
        return Options(lambda: None)
    return Options(target, skip=2 if kind == "optimizer" else 0)  # the parameters and the rate


def served_keys(label: str, target: object) -> Options | dict[str, Any]:
    """The keys of a table that we serve for its component, unless that takes them itself."""
    if label == "optimizer" and is_torch_optimizer(target):
        return Options(TorchOptimizer)
    return Options(Arrangement) if label in ENVS else {}


def without_stale_options(recipe: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Where `changes` swap a component, drop the options that the new one does not take."""
    result = dict(recipe)
    for table, values in recipe.items():
        name, _ = objects.unwrapped(changes.get(f"{table}.name"))
        if not isinstance(values, Mapping) or name is None:
            continue
        # A user's file is not imported here, and keeps the options: it is most often a subclass.
        own_code = isinstance(name, str) and ":" in name and not name.startswith("torch.optim:")
        if not own_code and name != values.get("name", DEFAULT_NAMES.get(table)):
            with contextlib.suppress(UsageError, TypeError):  # planning reports it
                target = rl_core.load(table, name) if isinstance(name, str) else name
                taken = {
                    *options_of(table, target, built=is_built(name)),
                    *served_keys(table, target),
                }
                result[table] = {key: x for key, x in values.items() if key in taken}
    return result
