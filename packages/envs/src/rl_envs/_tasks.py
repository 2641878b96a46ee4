"""Making the task that an env's `id` stands for."""

import copy
from typing import Any

import rl_core
from rl_core import Options, UsageError


def make_task(base: type, kind: str, id: Any, options: dict[str, Any]) -> Any:
    """A new task, given its name among the components of `kind`, its maker, or one to copy."""
    maker = rl_core.load(kind, id) if isinstance(id, str) else id
    label = id if isinstance(id, str) else getattr(id, "__name__", type(id).__name__)
    if isinstance(maker, base):
        if options:
            raise UsageError(f"{label} is built already, and takes no {', '.join(options)}")
        return copy.deepcopy(maker)
    if lacking := sorted(getattr(maker, "__abstractmethods__", ())):
        raise UsageError(f"{label} needs the methods {', '.join(lacking)}")
    task = maker(**Options(maker).check(options, owner=f"the task {label!r}"))
    if not isinstance(task, base):
        raise UsageError(
            f"{label} is not a subclass of rl_envs.{base.__name__}; "
            'a Gymnasium env takes name = "gym"'
        )
    return task
