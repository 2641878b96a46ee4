"""The defaults that a loss or a module has for an env's kind of observation and action."""

import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from rl_core import Bounded, Composite, Env, optional
from rl_train._flat import rooted
from rl_train._recipe.checked_table import is_ours
from rl_train._recipe.plan import Plan

_OBSERVATIONS, _ACTIONS = ("vector", "image", "other"), ("discrete", "continuous")
_USUAL_WIDTHS, _OPEN_ENDED = (0.2, 20), 1e6  # of an action's range


def tune(plan: Plan, env: Env, first_module: Mapping[str, Any] | None) -> None:
    """Give a new run's plan these defaults, which the run then records.

    Args:
        plan: Made before there was an env.
        env: The run's.
        first_module: If it starts from another run's weights, the options that those fit.
    """
    sources = plan.origin.sources
    for table, kind, values in list(_wanted(plan, _spaces(env))):
        other = first_module if table == "module" else None
        kept = values if other is None else {key: other[key] for key in values if key in other}
        if (target := plan.parts[table].target) is kind or is_ours(target):
            plan.origin.tuned[table] = kept
        else:  # a subclass may set or hide any option, so they must reach its base's constructor
            sources.defaults[sources.name_of(kind)] = kept
    plan.take_new_defaults()


def undecided(plan: Plan) -> set[str]:
    """The dotted keys whose values are not known until the env is made."""
    kinds = itertools.product([*_OBSERVATIONS, "teams"], _ACTIONS, ["", "rescaled"], ["", "scalar"])
    every = (_wanted(plan, x) for x in kinds)
    keys = {
        f"{table}.{key}"
        for table, _, values in itertools.chain(*every)
        for key in values.keys() - {*plan.given(table)}
    }
    return keys | {"compile"} if keys and plan.chooses_compiling else keys


def _wanted(plan: Plan, spaces: Collection[str]) -> Iterator[tuple[str, type, dict[str, Any]]]:
    """Yield the defaults of each table whose component has the class they were tuned for."""
    # A sweep of an earlier release has defaults already. An env may be built on the module.
    if not spaces or plan.origin.sources.defaults or plan.needs_of("env"):
        return
    if (asked := plan.parts.get("module" if "teams" in spaces else "loss")) is None:
        return
    tables = optional.Part(asked.target).tuned_defaults(spaces, plan.recipe)
    left_out = {each.key for each in plan.schedules}  # which start from the plain defaults
    if "learner.learning_rate" in left_out:
        left_out.add("optimizer.schedule")
    for table, values in tables.items():
        options = {key: x for key, x in values.items() if f"{table}.{key}" not in left_out}
        name, target = options.pop("name"), table in plan.parts and plan.parts[table].target
        if isinstance(target, type):
            kind = plan.origin.load(table, name) if isinstance(name, str) else name
            if issubclass(target, kind):
                yield table, kind, options


def _spaces(env: Env) -> set[str]:
    """Name the env's kinds of observation and action, if it has the usual entries."""
    actions = rooted(env.action_spec)
    specs = [spec for _, spec in actions.leaves()]
    kinds = {_ACTIONS[spec.dtype.is_floating_point] for spec in specs}
    kinds |= {"rescaled"} if _need_rescaling(specs) else set()
    if any(env.groups):
        return kinds | {"teams"}
    if "observation" not in env.observation_spec or "action" not in actions:
        return set()
    seen = Composite(observation=env.observation_spec["observation"].unbatched(len(env.batch_size)))
    grids = [spec for _, spec in seen.leaves() if len(spec.shape) > 1]
    kind = "image" if any(x.dtype is torch.uint8 for x in grids) else "other" if grids else "vector"
    if "discrete" not in kinds and sum(x.shape.numel() for x in specs) == env.batch_size.numel():
        kinds.add("scalar")
    return kinds | {kind}


def _need_rescaling(specs: list[Any]) -> bool:
    """Whether all the continuous actions have a range, and one of those is far from [-1, 1]."""
    continuous = [x for x in specs if x.dtype.is_floating_point]
    widths = [(x.high - x.low).flatten().cpu() for x in continuous if isinstance(x, Bounded)]
    if not continuous or len(widths) < len(continuous):
        return False
    width = torch.cat(widths)
    is_bounded = ((width > 0) & (width <= _OPEN_ENDED)).all()
    return bool(is_bounded and (width != width.clamp(*_USUAL_WIDTHS)).any())
