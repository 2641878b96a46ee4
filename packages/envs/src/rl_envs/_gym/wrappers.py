"""Gymnasium's wrappers, named in a recipe."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from gymnasium import wrappers

import rl_core
from rl_core import Options, UsageError, convert, did_you_mean

Wrapper = str | Mapping[str, Any] | Callable[..., Any]


def find_wrapper(wrapper: Wrapper) -> Callable[[Any], Any]:
    """A function that wraps an env, given a name, a table of `name` and options, or a class."""
    if callable(wrapper):
        return wrapper
    options = {"name": wrapper} if isinstance(wrapper, str) else dict(wrapper)
    name = options.pop("name", None)
    if callable(name):
        return functools.partial(_wrap, name, options)
    if not isinstance(name, str):
        raise UsageError(f'a wrapper needs a name, as in {{ name = "ClipAction" }}, not {wrapper}')
    if ":" in name:
        target = rl_core.load("wrapper", name)
    elif name in wrappers.__all__ and name != "vector":
        target = getattr(wrappers, name)
    else:
        raise UsageError(
            f"Gymnasium has no wrapper {name!r}. {did_you_mean(name, wrappers.__all__)} "
            "One of your own is named as 'file.py:Class' or 'module:Class'."
        )
    if name == "Autoreset":
        raise UsageError("the wrapper Autoreset would hide restarts; episodes restart without it")
    known = Options(target)
    for key in options:
        if key not in known and not known.open:
            hint = did_you_mean(key, set(known) - {"env"})
            raise UsageError(f"the wrapper {name!r} has no option {key!r}. {hint}")
    # TOML has only lists, and Gymnasium insists on tuples for shapes.
    options = {key: tuple(x) if key == "shape" else x for key, x in options.items()}
    return functools.partial(_wrap, target, options)


def _wrap(wrapper: Callable[..., Any], options: Mapping[str, Any], env: Any) -> Any:
    return wrapper(env, **convert.copy_options(options))
