"""What a plugin implements: the hooks, and the components that one of them lists."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from tensordict import TensorDictBase

    from rl_core._protocols import Run

PROJECT = "rl_core"
hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)
"""A decorator that marks a function of a plugin's module as a hook."""


@dataclass(frozen=True)
class Component:
    """Something that a plugin offers, named by a string so that listing it imports nothing.

    Args:
        kind: What it is: `env`, `module`, `loss`, `command`, `recipe` or any other word.
        name: What users call it, in `make` and in recipes.
        target: `package.module:Callable`, or `package:file.toml` for a file in a package.
        summary: One line for `rl-core list-plugins`.
        example: Options with which `rl-core check-plugin` can build it. The keys `env` and
            `module` are recipe tables of what to build it on, and `reset` has the entries that
            an env's reset needs, each with one batch axis.
    """

    kind: str
    name: str
    target: str
    summary: str = ""
    example: Mapping[str, Any] = field(default_factory=dict, kw_only=True, compare=False)

    def __post_init__(self) -> None:
        for name, pattern, form in (
            ("kind", r"[\w-]+", "one word"),
            ("name", r"[\w.-]+", "made of letters, digits, '-', '_' and '.'"),
            ("target", r"\w+(\.\w+)*:[\w./-]+", "a string like 'package.module:Name'"),
            ("summary", r"(?s).*", "a string"),
        ):
            value = getattr(self, name)
            if not isinstance(value, str) or not re.fullmatch(pattern, value):
                raise ValueError(f"a component's {name} must be {form}, not {value!r}")


class Specs:
    """The hooks. A plugin implements any of them, with any subset of their arguments."""

    @hookspec
    def rl_components(self) -> Iterable[Component]:
        """List what the plugin offers. Every command calls this, so import nothing heavy."""
        raise NotImplementedError

    @hookspec
    def rl_run_start(self, run: Run) -> None:
        """The run's components and folder exist, and the first batch is not yet collected."""

    @hookspec
    def rl_batch_collected(self, run: Run, batch: TensorDictBase) -> TensorDictBase | None:
        """The learner is about to get `batch`. Change it, or return another in its place.

        Its frames and returns have been counted already, so changed rewards are only learnt from.
        """

    @hookspec
    def rl_iteration_end(self, run: Run, metrics: Mapping[str, float]) -> None:
        """The learner has updated on a batch; `metrics` is the row written to `metrics.jsonl`."""

    @hookspec
    def rl_run_end(self, run: Run) -> None:
        """The run is over: finished, interrupted or failed."""
