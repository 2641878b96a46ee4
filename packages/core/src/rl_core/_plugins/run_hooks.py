"""Calling the hooks of one run."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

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
_Logs = Literal["always", "never", "if last"]  # which of a listener's hooks count as a logger's


class Hooks:
    """Calls the hooks of `strict`, of plugins, of `listeners` and of `loggers`, in that order.

    A hook marked `@hookimpl(trylast=True)` comes last. An error in a hook reaches the caller once
    the others have had their turn. Only a logger fails softly: its error is logged, unless it is a
    `WriteError`, and that hook is not called again. A plugin's hook is a logger's if it is marked
    to come last. Whatever sees the batch is no logger.

    Args:
        listeners: Objects with methods that are named as hooks are.
        strict: More such objects, which are called on every rank.
        loggers: More such objects, which only record what they hear.
        rank: On ranks other than 0, all but `strict` are left out unless they see the batch.
    """

    def __init__(
        self,
        *listeners: object,
        strict: Iterable[object] = (),
        loggers: Iterable[object] = (),
        rank: int = 0,
    ) -> None:
        others = [_Listener(x.name, x.manager, "if last") for x in list_plugins() if x.manager]
        others += [_listener(x, "never") for x in listeners]
        others += [_listener(x, "always") for x in loggers]
        self._listeners = [_listener(x, "never") for x in strict]
        self._listeners += [x for x in others if not rank or x.implementations(_ON_BATCH)]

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
    logs: _Logs
    failed: set[str] = field(default_factory=set)

    def implementations(self, hook: str) -> list[pluggy.HookImpl]:
        return [] if hook in self.failed else getattr(self.manager.hook, hook).get_hookimpls()

    def call(self, hook: str, arguments: dict[str, Any]) -> list[Any]:
        try:
            return getattr(self.manager.hook, hook)(**arguments)
        except (Exception, SystemExit) as error:
            if isinstance(error, WriteError):
                raise
            if not self._only_logs(hook):
                error.add_note(f"This was raised by {hook} of {self.name}.")
                raise
            self.failed.add(hook)
            log.warning("%s of %s failed and is now off: %s", hook, self.name, explain(error))
            return []

    def _only_logs(self, hook: str) -> bool:
        if self.logs == "never" or self.implementations(_ON_BATCH):
            return False
        return self.logs == "always" or all(x.trylast for x in self.implementations(hook))


def _listener(target: object, logs: _Logs) -> _Listener:
    name = type(target).__name__
    if isinstance(target, type):
        raise UsageError(f"hooks takes objects, not classes: write {target.__name__}()")
    methods = [x for x in dir(target) if x.startswith("rl_") and callable(getattr(target, x))]
    for method in methods:
        if method not in _RUN_HOOKS:
            raise UsageError(
                f"{name}: there is no hook {method!r}. {did_you_mean(method, _RUN_HOOKS)}"
            )
        given = inspect.signature(getattr(target, method)).parameters.values()
        if any(x.kind > x.POSITIONAL_OR_KEYWORD for x in given):
            raise UsageError(f"{name}.{method} must name its arguments plainly, with no *")
    if not methods:
        raise UsageError(f"the hook {target!r} has none of the methods {', '.join(_RUN_HOOKS)}")
    try:
        return _Listener(name, manage([target], unmarked=True), logs)
    except (pluggy.PluginValidationError, ValueError) as error:
        raise UsageError(f"{name}: {error}") from None
