"""Parts that were built by hand, and the parts that those hold."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import nn

from rl_core import UsageError, networks_in, optional
from rl_train._recipe import objects

_HELD = {
    "collector": (optional.Collector, ("env", "module")),
    "learner": (optional.Learner, ("loss", "estimator", "buffer")),
    "buffer": (optional.Buffer, ("storage", "sampler")),
}


def is_built(name: object) -> bool:
    """Whether a table's `name` is the component itself."""
    return not (objects.is_data(name) or objects.is_factory(name))


def with_held_parts(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """The recipe with a table for each part that a built collector, learner or buffer holds.

    Otherwise a loss's target networks or a collector's env would be left out of checkpoints.
    """
    result = dict(recipe)
    for holder, (declared, kinds) in _HELD.items():
        table = result.get(holder)
        if not isinstance(table, Mapping) or not is_built(table.get("name")):
            continue
        for kind in kinds:
            part = getattr(declared(table["name"]), kind)
            named = result[kind].get("name") if isinstance(result.get(kind), Mapping) else None
            if part is None or named is part:
                continue
            if kind in result and not objects.is_absent(named):
                raise UsageError(
                    f"the {holder} was built by hand with its own {kind}, so the recipe cannot "
                    f"have another; leave out [{kind}]"
                )
            result[kind] = {"name": part}
    return result


def by_team(component: Any) -> list[Any]:
    return list(component.values()) if isinstance(component, Mapping) else [component]


def named_parts(components: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each component with its table's name, or with "table/team" if each team has one."""
    for table, component in components.items():
        if type(component) is dict:
            yield from ((f"{table}/{team}", part) for team, part in component.items())
        else:
            yield table, component


def weights_of(components: Mapping[str, Any], *tables: str) -> list[nn.Parameter]:
    """List the parameters of these tables' parts, each once, for all teams."""
    parts = (part for table in tables for part in by_team(components.get(table)))
    return list(dict.fromkeys(x for part in parts for x in networks_in(part).parameters()))


def refuse_other_networks(components: Mapping[str, Any], by_hand: Collection[str]) -> None:
    """Refuse a loss or an estimator that was built by hand on other networks than the module's."""
    known = {*weights_of(components, "module")}
    for table in ("loss", "estimator"):
        weights = weights_of(components, table)
        is_network = any(isinstance(part, nn.Module) for part in by_team(components.get(table)))
        if table in by_hand and is_network and weights and known.isdisjoint(weights):
            raise UsageError(
                f"the {table} was built by hand, and has none of the module's weights; give the "
                'module that it was built on as "module"'
            )
        known.update(weights)
