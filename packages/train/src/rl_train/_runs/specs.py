"""An env's specs as JSON, so that a checkpoint's policy can be built without the env."""

import json
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from tensordict import TensorDictBase

from rl_core import Bounded, Categorical, Composite, Env, Unbounded, UsageError, optional

_LEAVES: dict[str, tuple[Any, tuple[str, ...]]] = {
    "Bounded": (Bounded, ("low", "high")),
    "Categorical": (Categorical, ("n", "start")),
    "Unbounded": (Unbounded, ()),
}


class StoredEnv(Env):
    """One row of the env that `describe` was given, with its specs alone.

    Args:
        described: What `describe` gave.
        raw: Take the observations as they were before the env's transforms.
    """

    def __init__(self, described: Mapping[str, Any], *, raw: bool = False) -> None:
        observation = (raw and described["raw_observation"]) or described["observation"]
        self.observation_spec = _spec(observation).batched(1)
        self.action_spec = _spec(described["action"]).batched(1)
        self.batch_size = torch.Size([1])
        self.groups = [team or () for team in described["groups"]]
        self.group_map = described["group_map"]
        self.sides = described.get("sides", {})

    def reset(self, td: TensorDictBase | None = None) -> NoReturn:
        raise UsageError("a run's stored specs cannot be played")

    step = reset


def describe(env: Env) -> dict[str, Any] | None:
    """Return an env's specs and teams as JSON data, or None if it has a spec class of its own."""
    declared = optional.Env(env)
    specs = {
        "observation": env.observation_spec,
        "raw_observation": declared.raw_observation_spec,
        "action": env.action_spec,
    }
    axes = len(env.batch_size)
    try:
        described = {
            name: None if spec is None else _described(spec.unbatched(axes))
            for name, spec in specs.items()
        }
    except LookupError:
        return None
    for key, members in (("group_map", declared.group_map), ("sides", declared.sides)):
        described[key] = {name: [*map(str, agents)] for name, agents in members.items()}
    return described | {"groups": [team or None for team in env.groups]}


def _described(spec: Any) -> dict[str, Any]:
    if type(spec) is Composite:
        entries = {key: _described(inner) for key, inner in spec.items()}
        return {"shape": list(spec.shape), "entries": entries}
    kind, names = _LEAVES[type(spec).__name__]
    if type(spec) is not kind:
        raise LookupError
    limits = {name: _listed(getattr(spec, name), whole=name == "n") for name in names}
    return {
        "kind": kind.__name__,
        "shape": list(spec.shape),
        "dtype": str(spec.dtype).removeprefix("torch."),
        "limits": json.dumps(limits),  # as text, since JSON itself has no infinity
    }


def _listed(limit: torch.Tensor | int | None, *, whole: bool) -> object:
    """Spell a limit for JSON. Equal elements become one number, unless the `whole` is wanted."""
    if not isinstance(limit, torch.Tensor):
        return limit
    first = limit.flatten()[:1]
    return first.item() if len(first) and not whole and (limit == first).all() else limit.tolist()


def _spec(described: Mapping[str, Any]) -> Any:
    if "entries" in described:
        entries = {key: _spec(inner) for key, inner in described["entries"].items()}
        return Composite(entries, shape=described["shape"])
    kind, _ = _LEAVES[described["kind"]]
    dtype = getattr(torch, described["dtype"])
    return kind(shape=described["shape"], dtype=dtype, **json.loads(described["limits"]))
