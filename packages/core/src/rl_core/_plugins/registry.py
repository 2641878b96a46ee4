"""Components by name."""

import functools
import importlib.resources
import pkgutil
import re
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from rl_core._errors import UsageError, did_you_mean
from rl_core._plugins.catalogue import install_hint, supplier
from rl_core._plugins.discovery import Plugin, discover, explain
from rl_core._plugins.hooks import Component
from rl_core._plugins.options import Options
from rl_core._plugins.user_code import load_user_code
from rl_core._sources import Sources, require_trust


@functools.cache
def list_plugins() -> tuple[Plugin, ...]:
    """Every installed plugin, with its `name`, `version`, `status`, `reason` and `components`."""
    return tuple(discover())


def find(kind: str, name: str) -> tuple[Plugin, Component]:
    """The one component of this kind called `name` or `plugin/name`, and its plugin."""
    chosen = Sources.current().plugins  # a run keeps to these, whatever is installed later
    owner, _, short = name.rpartition("/")
    owner = owner or chosen.get(f"{kind} {short}", "")
    offered = [(p, c) for p in list_plugins() for c in p.components if c.kind == kind]
    matches = [
        (p, c) for p, c in offered if c.name == short and canonicalize_name(owner) in ("", p.name)
    ]
    if len(matches) == 1:
        chosen[f"{kind} {name}"] = matches[0][0].name
        return matches[0]
    if matches:
        choices = " or ".join(repr(f"{p.name}/{short}") for p, _ in matches)
        raise UsageError(f"more than one plugin offers the {kind} {short!r}. Choose {choices}.")
    missing = canonicalize_name(owner) or supplier(kind, short)
    if missing and missing not in [plugin.name for plugin in list_plugins()]:
        hint = install_hint(missing)
    elif offered:
        hint = did_you_mean(name, [f"{p.name}/{c.name}" if owner else c.name for p, c in offered])
    else:
        kinds = {c.kind for p in list_plugins() for c in p.components}
        hint = f"No plugin offers the kind {kind!r}. {did_you_mean(kind, kinds)}"
    faults = [f"\n  {p.name} is {p.status}: {p.reason}" for p in list_plugins() if p.reason]
    raise UsageError(f"there is no {kind} {name!r}. {hint}{''.join(faults)}")


def load(kind: str, name: str) -> Any:
    """Import a component without calling it. A file, such as a recipe, gives its `Path`.

    `name` may also be `file.py:Name` or `module:Name`, for code that is in no plugin.
    """
    if ":" in name:
        if not _is_library_class(name):
            require_trust(name)
        return load_user_code(name)
    plugin, component = find(kind, name)
    module, _, attribute = component.target.partition(":")
    try:
        if attribute.endswith(".toml"):
            return Path(str(importlib.resources.files(module) / attribute)).resolve(strict=True)
        return pkgutil.resolve_name(component.target)
    except (Exception, SystemExit) as error:
        raise UsageError(
            f"the {kind} {name!r} of {plugin.name} cannot be loaded from {component.target}: "
            f"{explain(error)}"
        ) from error


def _is_library_class(name: str) -> bool:
    """Whether it is a layer, an optimiser or an installed component, which any recipe may name."""
    targets = (component.target for plugin in list_plugins() for component in plugin.components)
    return bool(re.fullmatch(r"(torch\.nn|torch\.optim|rl_core\.nn):[A-Z]\w*", name)) or (
        name in targets
    )


def make(kind: str, name: str, /, *args: Any, **options: Any) -> Any:
    """Import a component, check `options` against its signature, and call it.

    `make("env", "gym", id="CartPole-v1", num_envs=8)`. Where two plugins offer one name,
    `plugin/name` picks one.
    """
    target = load(kind, name)
    if isinstance(target, Path):
        return target
    return target(*args, **Options(target).check(options, owner=f"the {kind} {name!r}"))
