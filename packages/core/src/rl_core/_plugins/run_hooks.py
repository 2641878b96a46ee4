"""Calling the hooks of one run."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pluggy

from rl_core._errors import UsageError, WriteError, did_you_mean
from rl_core._plugins.discovery import HOOKS, explain, manage
from rl_core._plugins.registry import list_plugins

if TYPE_CHECKING:
    from tensordict import TensorDictBase

    from rl_core._protocols import Run

log = logging.getLogger("rl_core")
_RUN_HOOKS = [name for name in HOOKS if name != "rl_components"]
_ON_BATCH = "rl_batch_collected"


class Hooks:
    """Calls the hooks of `strict`, of every plugin and of `listeners`, in that order, over one run.

    A hook of a plugin or a listener that raises is logged and not called again; the run and the
    other hooks go on. Only its `WriteError` reaches the caller, once the others have had their
    turn. A hook marked `@hookimpl(trylast=True)`, as a logger's is, comes last.

    Args:
        listeners: Objects with methods that are named as hooks are.
        strict: More such objects, whose errors reach the caller.
        rank: On ranks other than 0, a plugin or a listener is left out unless it sees the batch.
    """

    def __init__(self, *listeners: object, strict: Iterable[object] = (), rank: int = 0) -> None:
        lenient = [_Listener(p.name, p.manager) for p in list_plugins() if p.manager]
        lenient += [_Listener(type(x).__name__, manage([x], unmarked=True)) for x in listeners]
        self._listeners = [_strict_listener(x) for x in strict]
        self._listeners += [x for x in lenient if not rank or x.implementations(_ON_BATCH)]

    def call(self, hook: str, /, **arguments: Any) -> None:
        """Call `hook` on all that implement it, and only then raise any error."""
        row, seen = arguments.get("metrics"), dict[str, float]()
        unwritten: list[WriteError] = []
        errors: list[BaseException] = []
        for listener in self._implementing(hook):
            if isinstance(row, dict):  # a copy, so that a hook can log while it loops over it
                arguments["metrics"] = seen = {**seen, **row}
            try:
                listener.call(hook, arguments)
            except WriteError as error:
                unwritten.append(error)
            except (Exception, SystemExit) as error:
                errors.append(error)
        if errors:
            for other in (*errors[1:], *unwritten):
                errors[0].add_note(f"Another {hook} failed too: {explain(other)}")
            raise errors[0]
        if unwritten:
            raise WriteError("; ".join(map(str, unwritten))) from unwritten[0]

    def pass_batch(self, run: Run, batch: TensorDictBase) -> TensorDictBase:
        """Hand `batch` from one `rl_batch_collected` to the next, and return what they leave."""
        for listener in self._implementing(_ON_BATCH):
            for result in listener.call(_ON_BATCH, {"run": run, "batch": batch}):
                if not isinstance(result, type(batch)):
                    raise UsageError(
                        f"{_ON_BATCH} of {listener.name} returned a {type(result).__name__}; "
                        "it must return a batch or None"
                    )
                batch = result
        return batch

    def _implementing(self, hook: str) -> Iterator[_Listener]:
        found = [(x, each) for x in self._listeners if (each := x.implementations(hook))]
        found.sort(key=lambda pair: any(each.trylast for each in pair[1]))
        return (listener for listener, _ in found)


@dataclass
class _Listener:
    name: str
    manager: pluggy.PluginManager
    strict: bool = False
    failed: set[str] = field(default_factory=set)

    def implementations(self, hook: str) -> list[pluggy.HookImpl]:
        return [] if hook in self.failed else getattr(self.manager.hook, hook).get_hookimpls()

    def call(self, hook: str, arguments: dict[str, Any]) -> list[Any]:
        try:
            return getattr(self.manager.hook, hook)(**arguments)
        except (Exception, SystemExit) as error:
            if self.strict or isinstance(error, WriteError):
                raise
            self.failed.add(hook)
            log.warning("%s of %s failed and is now off: %s", hook, self.name, explain(error))
            return []


def _strict_listener(target: object) -> _Listener:
    name = type(target).__name__
    if isinstance(target, type):
        raise UsageError(f"hooks takes objects, not classes: write {target.__name__}()")
    methods = [x for x in dir(target) if x.startswith("rl_") and callable(getattr(target, x))]
    for method in methods:
        if method not in _RUN_HOOKS:
            raise UsageError(
                f"{name}: there is no hook {method!r}. {did_you_mean(method, _RUN_HOOKS)}"
            )
    for method in methods:
        given = inspect.signature(getattr(target, method)).parameters.values()
        if any(x.kind > x.POSITIONAL_OR_KEYWORD for x in given):
            raise UsageError(f"{name}.{method} must name its arguments plainly, with no *")
    if not methods:
        raise UsageError(f"the hook {target!r} has none of the methods {', '.join(_RUN_HOOKS)}")
    try:
        return _Listener(name, manage([target], unmarked=True), strict=True)
    except (pluggy.PluginValidationError, ValueError) as error:
        raise UsageError(f"{name}: {error}") from None
