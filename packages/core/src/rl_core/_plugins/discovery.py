"""Find the installed plugins, keeping each one's faults to itself.

pluggy's own loader stops at the first bad import, and one raising hook aborts the whole call.
So each plugin gets a manager of its own, and whatever goes wrong is kept as its `reason`.
"""

import contextlib
import importlib.machinery
import importlib.metadata
import inspect
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import pluggy
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from rl_core._errors import did_you_mean
from rl_core._plugins.hooks import PROJECT, Component, Specs

DISABLE = "RL_CORE_DISABLE_PLUGINS"
HOOKS = [name for name in vars(Specs) if name.startswith("rl_")]


@dataclass(frozen=True)
class Plugin:
    """An installed distribution that has an `rl_core` entry point."""

    name: str
    version: str
    status: Literal["ok", "broken", "incompatible", "disabled"]
    reason: str | None = None
    components: tuple[Component, ...] = ()
    manager: pluggy.PluginManager | None = field(default=None, repr=False, compare=False)


def discover() -> Iterator[Plugin]:
    """Load every installed plugin, in order of name."""
    found: dict[str, importlib.metadata.Distribution] = {}
    for dist in importlib.metadata.distributions():
        # Only text is matched here: parsing would let any package's bad metadata stop us.
        with contextlib.suppress(OSError, ValueError):
            if f"[{PROJECT}]" in (dist.read_text("entry_points.txt") or ""):
                found.setdefault(canonicalize_name(dist.name or "unnamed"), dist)
    for name, dist in sorted(found.items()):
        version = dist.version or "unknown"
        try:
            with contextlib.redirect_stdout(sys.stderr):  # stdout is for a command's result
                plugin = _load(name, version, dist)
        except (Exception, SystemExit) as error:
            plugin = Plugin(name, version, "broken", explain(error))
        yield plugin


def explain(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


class _ByName(pluggy.PluginManager):
    """Takes a method for a hook if it has a hook's name, even without `@hookimpl`."""

    def parse_hookimpl_opts(self, plugin: object, name: str) -> Any:
        marked = super().parse_hookimpl_opts(plugin, name)
        named = name in HOOKS and inspect.isroutine(getattr(plugin, name))
        return {} if marked is None and named else marked


def manage(implementations: Iterable[object], *, unmarked: bool = False) -> pluggy.PluginManager:
    """A manager of the hooks that these modules or objects implement."""
    manager = (_ByName if unmarked else pluggy.PluginManager)(PROJECT)
    manager.add_hookspecs(Specs)
    for implementation in implementations:
        if not manager.is_registered(implementation):
            manager.register(implementation)
    for name, caller in vars(manager.hook).items():
        if name not in HOOKS and not all(impl.optionalhook for impl in caller.get_hookimpls()):
            raise ValueError(f"there is no hook {name!r}. {did_you_mean(name, HOOKS)}")
    return manager


def _load(name: str, version: str, dist: importlib.metadata.Distribution) -> Plugin:
    disabled = {canonicalize_name(x) for x in os.environ.get(DISABLE, "").replace(",", " ").split()}
    if name in disabled:
        return Plugin(name, version, "disabled", f"named in {DISABLE}")
    if reason := _incompatibility(dist):
        return Plugin(name, version, "incompatible", reason)
    entry_points = sorted(dist.entry_points.select(group=PROJECT), key=lambda point: point.name)
    manager = manage(point.load() for point in entry_points)
    if not any(getattr(manager.hook, hook).get_hookimpls() for hook in HOOKS):
        raise ValueError("it implements no hook; mark each one with @rl_core.hookimpl")
    components = tuple(item for items in manager.hook.rl_components() for item in items)
    packages = {point.module.partition(".")[0] for point in entry_points}
    _check(components, packages)
    return Plugin(name, version, "ok", None, components, manager)


def _incompatibility(dist: importlib.metadata.Distribution) -> str | None:
    for text in dist.requires or ():
        if not canonicalize_name(text[:7]).startswith("rl-core"):
            continue
        wanted = Requirement(text)
        applies = wanted.marker is None or wanted.marker.evaluate({"extra": ""})
        if canonicalize_name(wanted.name) == "rl-core" and applies:
            core = importlib.metadata.version("rl-core")
            if not wanted.specifier.contains(core, prereleases=True):
                return f"it needs rl-core{wanted.specifier}, and {core} is installed"
    return None


def _check(components: tuple[Component, ...], packages: set[str]) -> None:
    for component in components:
        if not isinstance(component, Component):
            raise TypeError(f"rl_components must list Component objects, not {component!r}")
        module = component.target.partition(":")[0]
        if module.partition(".")[0] in packages and not _exists(module):
            raise ImportError(f"{component.kind} {component.name!r} needs a module {module!r}")
    for (kind, name), count in Counter((c.kind, c.name) for c in components).items():
        if count > 1:
            raise ValueError(f"it offers {kind} {name!r} {count} times")


def _exists(module: str) -> bool:
    """Whether a module of an imported package can be found, without importing any more."""
    if module in sys.modules:
        return True
    parent = module.rpartition(".")[0]
    if parent not in sys.modules:
        return _exists(parent)
    path = getattr(sys.modules[parent], "__path__", [])
    return importlib.machinery.PathFinder.find_spec(module, path) is not None
