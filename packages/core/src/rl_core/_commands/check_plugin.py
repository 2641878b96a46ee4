"""The command `check-plugin`."""

import argparse
import contextlib
import tomllib
import traceback
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

import rl_core
from rl_core._errors import UsageError, did_you_mean
from rl_core._plugins.hooks import Component
from rl_core._plugins.options import Options

_FROM_ENV = ("observation_spec", "action_spec", "groups")


class _Unchecked(Exception):
    """The component may be right, but we cannot build it."""


def check_plugin(argv: list[str]) -> int:
    """Load a plugin's components, and run rl_core.testing over its envs, modules and losses."""
    parser = argparse.ArgumentParser("rl-core check-plugin", description=check_plugin.__doc__)
    parser.add_argument("name", metavar="NAME", help="a plugin from `rl-core list-plugins`")
    name = parser.parse_args(argv).name
    plugins = {plugin.name: plugin for plugin in rl_core.list_plugins()}
    plugin = plugins.get(canonicalize_name(name.rstrip("/")))
    if plugin is None:
        local = (Path(name) / "pyproject.toml").is_file()
        hint = (
            f"Install it first: pip install -e ./{name}" if local else did_you_mean(name, plugins)
        )
        raise UsageError(f"there is no plugin {name!r}. {hint}")
    if plugin.reason:
        print(f"{plugin.name} is {plugin.status}: {plugin.reason}")
        return 1
    verdicts = []
    for component in plugin.components:
        verdict, detail = _verdict(plugin.name, component)
        print(
            f"{verdict:7}  {component.kind} {component.name}{detail and ': '}{detail}", flush=True
        )
        verdicts.append(verdict)
    counts = [f"{verdicts.count(x)} {x.lower()}" for x in ("ok", "loaded", "skipped", "FAILED")]
    print(f"\n{plugin.name}: {', '.join(counts)}")
    return int("FAILED" in verdicts)


def _verdict(plugin: str, component: Component) -> tuple[str, str]:
    try:
        target = rl_core.load(component.kind, f"{plugin}/{component.name}")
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


def _check(component: Component, target: Any) -> None:
    from tensordict import TensorDict

    from rl_core import nn, testing

    example = dict(component.example)
    on_offer: dict[str, Any] = {
        "seed": 0,
        "device": "cpu",
        "rank": 0,
        "observation_spec": rl_core.Composite(observation=rl_core.Unbounded(4)),
        "action_spec": rl_core.Categorical(3),
        "groups": [()],
    }
    with contextlib.ExitStack() as stack:
        if "env" in example:
            env = stack.enter_context(contextlib.closing(_table("env", example, on_offer)))
            on_offer |= {name: getattr(env, name) for name in _FROM_ENV} | {"env": env}
        specs = on_offer["observation_spec"], on_offer["action_spec"]
        if "module" in example:
            on_offer["module"] = _table("module", example, on_offer)
        if component.kind == "env":
            start = example.pop("reset", None)
            env = stack.enter_context(contextlib.closing(_build(target, example, on_offer)))
            td = None if start is None else TensorDict(start).auto_batch_size_(1)
            return testing.check_env(env, tensordict=td)
        if component.kind == "module":
            return testing.check_module(_build(target, example, on_offer), *specs)
        module = on_offer.get("module") or nn.ActorCritic(*specs)
        networks = [x for x in Options(target) if x.endswith("_network") and hasattr(module, x)]
        on_offer |= {"module": module, "actor_network": module}
        on_offer |= {name: getattr(module, name) for name in networks}
        loss = _build(target, example, on_offer)
        return testing.check_loss(loss, testing.example_batch(module, specs[0]))


def _table(kind: str, example: dict[str, Any], on_offer: dict[str, Any]) -> Any:
    options = dict(example.pop(kind))
    return _build(rl_core.load(kind, options.pop("name")), options, on_offer)


def _build(target: Any, example: dict[str, Any], on_offer: dict[str, Any]) -> Any:
    options = Options(target)
    values = {name: value for name, value in on_offer.items() if name in options} | example
    if missing := [
        name for name, option in options.items() if option.required and name not in values
    ]:
        raise _Unchecked(f"it needs {', '.join(missing)}; give its Component an `example` of them")
    return target(**values)
