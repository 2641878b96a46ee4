"""Sorting a loss's parameters into an optimiser's groups, by name."""

import collections
import fnmatch
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from annotated_types import Interval
from torch import nn

from rl_core._errors import UsageError, did_you_mean
from rl_core._plugins.options import Options
from rl_core._protocols import Loss


def parameter_groups(loss: Loss, groups: Mapping[str, Mapping[str, Any]]) -> list[dict[str, Any]]:
    """The parameters that train, in groups as `torch.optim` takes them; those left over first.

    Args:
        loss: An `nn.Module`.
        groups: Each group's options, such as `lr`, under the name of a part of the loss
            ("critic_network", "log_alpha") or a pattern ("*.bias"). A parameter goes to the first
            group that names it.
    """
    if not isinstance(loss, nn.Module):
        raise UsageError("param_groups needs a loss that is an nn.Module, to name its parameters")
    left: dict[nn.Parameter, list[str]] = collections.defaultdict(list)
    for name, parameter in loss.named_parameters(remove_duplicate=False):
        left[parameter].append(name)
    chosen = []
    for pattern, options in groups.items():
        members = [x for x, names in left.items() if any(_matches(y, pattern) for y in names)]
        known, trained = [y for x in left.values() for y in x], _trained(members)
        if trained or not members:  # a group of frozen weights is for when they are thawed
            _check(pattern, [left[x] for x in trained], known)
        options = {"lr" if key == "learning_rate" else key: x for key, x in options.items()}
        rate = {key: x for key, x in options.items() if key == "lr"}
        options |= Options(_rate).check(rate, owner="a group", prefix=f"param_groups.{pattern}.")
        chosen.append({**options, "params": trained})
        for member in members:
            del left[member]
    return [group for group in ({"params": _trained(left)}, *chosen) if group["params"]]


def _trained(weights: Iterable[nn.Parameter]) -> list[nn.Parameter]:
    return [x for x in weights if x.requires_grad]


def _rate(lr: Annotated[float, Interval(ge=0, le=10)]) -> None:
    """What a group's rate may be; torch checks only the optimiser's own."""


def _matches(name: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"{pattern}.*")


def _check(pattern: str, members: list[list[str]], known: list[str]) -> None:
    """`members` has all the names of each parameter that matches."""
    if not members:
        parts = {".".join(x.split(".")[: pattern.count(".") + 1]) for x in known}
        raise UsageError(
            f"param_groups: {pattern!r} names no parameter that has no group yet. "
            f"{did_you_mean(pattern, parts)}"
        )
    # A rate that is meant for the critic must not reach a trunk that the actor shares, unasked.
    shared = [x for names in members for x in names if not _matches(x, pattern)]
    if shared and "." not in pattern:
        parts = {".".join(x.split(".")[:2]) for x in known if _matches(x, pattern)}
        raise UsageError(
            f"param_groups: {pattern!r} shares weights with {shared[0].partition('.')[0]!r}; "
            f"name the parts that you mean, from: {', '.join(sorted(parts))}"
        )
