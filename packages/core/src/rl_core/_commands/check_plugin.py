"""The command `check-plugin`."""

import argparse
import contextlib
import tomllib
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from packaging.utils import canonicalize_name

from rl_core import optional
from rl_core._errors import UsageError, did_you_mean
from rl_core._plugins.hooks import Component
from rl_core._plugins.options import Options
from rl_core._plugins.registry import list_plugins, load
from rl_core._plugins.resolver import Resolver
from rl_core._terminal import printable, running_user_code

_SETTINGS = {"seed": 0, "device": "cpu", "compile": False, "rank": 0, "evaluation": False}


class _Unchecked(Exception):
    """The component may be right, but we cannot build it."""


def check_plugin(argv: list[str]) -> int:
    """Load a plugin's components, and run rl_core.testing over its envs, modules and losses."""
    parser = argparse.ArgumentParser("rl-core check-plugin", description=check_plugin.__doc__)
    parser.add_argument("name", metavar="NAME", help="a plugin from `rl-core list-plugins`")
    name = parser.parse_args(argv).name
    plugins = {plugin.name: plugin for plugin in list_plugins()}
    plugin = plugins.get(canonicalize_name(name.rstrip("/")))
    if plugin is None:
        local = (Path(name) / "pyproject.toml").is_file()
        hint = (
            f"Install it first: pip install -e ./{name}" if local else did_you_mean(name, plugins)
        )
        raise UsageError(f"there is no plugin {name!r}. {hint}")
    if plugin.reason:
        print(f"{plugin.name} is {plugin.status}: {printable(plugin.reason)}")
        return 1
    verdicts = []
    for component in plugin.components:
        with running_user_code(prints_to_stderr=True):
            verdict, detail = _verdict(plugin.name, component)
        line = f"{verdict:7}  {component.kind} {component.name}{detail and ': '}{detail}"
        print(printable(line), flush=True)
        verdicts.append(verdict)
    counts = [f"{verdicts.count(x)} {x.lower()}" for x in ("ok", "loaded", "skipped", "FAILED")]
    print(f"\n{plugin.name}: {', '.join(counts)}")
    return int("FAILED" in verdicts)


def _verdict(plugin: str, component: Component) -> tuple[str, str]:
    try:
        target = load(component.kind, f"{plugin}/{component.name}")
        if isinstance(target, Path):
            tomllib.loads(target.read_text(encoding="utf-8-sig"))
        if component.kind not in ("env", "module", "loss"):
            return "loaded", ""
        _check(component, target)
    except _Unchecked as error:
        return "skipped", str(error)
    except Exception as error:
        if isinstance(error.__cause__, ModuleNotFoundError) and "pip install" in str(error):
            return "skipped", str(error)  # an extra is missing
        if isinstance(error, AssertionError | UsageError) and str(error):
            return "FAILED", str(error)
        frames = traceback.extract_tb(error.__traceback__)
        package = component.target.partition(":")[0].partition(".")[0]
        frame = ([x for x in frames if package in Path(x.filename).parts] or frames)[-1]
        return "FAILED", f"{type(error).__name__}: {error} ({frame.filename}:{frame.lineno})"
    return "ok", ""


def _check(component: Component, target: Callable[..., Any]) -> None:
    from tensordict import TensorDict

    from rl_core import testing

    options = dict(component.example)
    start = options.pop("reset", None) if component.kind == "env" else None
    with contextlib.ExitStack() as stack:
        tables: dict[str, Any] = {x: options.pop(x) for x in ("env", "module") if x in options}
        required = {name for name, option in Options(target).items() if option.required}
        parts = _Parts(tables, stack, teams=bool(required & {"team_sides", "side"}))
        built = parts.build(component.kind, target, options)
        if component.kind == "env":
            td = None if start is None else TensorDict(start).auto_batch_size_(1)
            return testing.check_env(built, tensordict=td)
        env = parts["env"]
        if component.kind == "module":
            return testing.check_module(built, env.observation_spec, env.action_spec)
        for team, loss in built.items() if isinstance(built, dict) else [(None, built)]:
            batch = testing.example_batch(parts["module"], env.observation_spec, team=team)
            try:
                testing.check_loss(loss, batch)
            except (KeyError, UsageError) as error:
                if isinstance(error, KeyError) or "has no entry" in str(error):
                    _skip_if_it_declares_more(loss, batch)
                raise
        return None


def _skip_if_it_declares_more(loss: object, batch: Any) -> None:
    from rl_core.batch import MASK_KEYS

    keys: Any = optional.Loss(loss).in_keys or ()
    paths = [(x,) if isinstance(x, str) else x for x in keys]
    known = (*MASK_KEYS, ("acted",), ("action_mask",), ("proximal_log_prob",), ("present",))
    paths = [x for x in paths if x not in known and "others" not in x[:2]]
    if own := [".".join(x) for x in paths if batch.get(x, None) is None]:
        raise _Unchecked(
            f"it reads {', '.join(own)}, which the example batch lacks; in a test, add that to "
            "rl_core.testing.example_batch and call check_loss"
        )


class _Parts:
    """What a component is built on: the tables of its example, or else small stand-ins."""

    def __init__(
        self, tables: Mapping[str, Mapping[str, Any]], stack: contextlib.ExitStack, teams: bool
    ) -> None:
        self._teams = teams
        self._stack, self._built = stack, dict[str, Any](_SETTINGS)
        self._resolver = Resolver(["env", "module"])
        self._tables = {}
        for kind, table in tables.items():
            options = dict(table)
            self._tables[kind] = load(kind, options.pop("name")), options
            self._resolver.add(kind, self._tables[kind][0])

    def __getitem__(self, name: str) -> Any:
        if name not in self._built:
            made = name in self._tables
            self._built[name] = (
                self.build(name, *self._tables[name]) if made else self._stand_in(name)
            )
        return self._built[name]

    def build(self, kind: str, target: Callable[..., Any], values: Mapping[str, Any]) -> Any:
        options = Options(target)
        # The stand-in env has only specs, and the stand-in module is only for losses.
        whole = {*self._tables, *["module"] * (kind == "loss")}
        needs = {
            name: options[name].required
            for name, table in self._resolver.needs(options, kind, values).items()
            if name.removeprefix("make_") != table or name in whole
        }
        required = [name for name, option in options.items() if option.required]
        if missing := [name for name in required if name not in values and name not in needs]:
            raise _Unchecked(
                f"it needs {', '.join(missing)}; give its Component an `example` of them"
            )
        built = self._resolver.call(target, values, needs, self.__getitem__, owner=f"the {kind}")
        self._stack.callback(optional.Part(built).close)
        return built

    def _stand_in(self, table: str) -> object:
        if self._teams:
            from rl_core.testing import ExampleTeams

            return ExampleTeams.module(self["env"]) if table == "module" else ExampleTeams()
        if table == "module":
            from rl_core.nn import ActorCritic

            return ActorCritic(self["env"].observation_spec, self["env"].action_spec)
        from rl_core._specs import Categorical, Composite, Unbounded

        observations = Composite(observation=Unbounded(4))
        return SimpleNamespace(
            observation_spec=observations, action_spec=Categorical(3), groups=[()]
        )
