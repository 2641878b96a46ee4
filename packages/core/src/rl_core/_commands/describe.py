"""The commands `list-plugins` and `describe`."""

import argparse
import inspect
import json
import re
import textwrap
import types
import typing
from pathlib import Path
from typing import Annotated, Any, Literal

from rich.console import Console
from rich.text import Text

from rl_core import optional
from rl_core._plugins import registry
from rl_core._plugins.discovery import Plugin
from rl_core._plugins.options import Options
from rl_core._terminal import printable


def list_plugins(argv: list[str]) -> None:
    """List the installed plugins, their components, and why any plugin is not in use."""
    parser = argparse.ArgumentParser("rl-core list-plugins", description=list_plugins.__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON")
    as_json = parser.parse_args(argv).json
    plugins = registry.list_plugins()
    if as_json:
        print(json.dumps([_as_json(plugin) for plugin in plugins], indent=2))
        return
    console = _console()
    components = [c for plugin in plugins for c in plugin.components]
    kind_width = max((len(c.kind) for c in components), default=0)
    name_width = min(max((len(c.name) for c in components), default=0), 16)
    indent = " " * (kind_width + name_width + 6)
    for plugin in plugins:
        console.print(Text.assemble((plugin.name, "bold"), f" {printable(plugin.version)}"))
        if plugin.reason:
            console.print(Text(f"  {plugin.status}: {printable(plugin.reason)}", "yellow"))
        previous = None
        for c in sorted(plugin.components, key=lambda c: c.kind):
            kind, previous = "" if c.kind == previous else c.kind, c.kind
            gap = "  " if len(c.name) <= name_width else f"\n{indent}"
            summary = f"\n{indent}".join(
                textwrap.wrap(printable(c.summary), max(console.width - len(indent), 20))
            )
            head = (f"  {kind:{kind_width}}  ", "dim"), (f"{c.name:{name_width}}", "cyan")
            console.print(Text.assemble(*head, gap, summary), soft_wrap=True)
        console.print()


def describe(argv: list[str]) -> None:
    """Show a component's docs, and its options with their types and defaults."""
    parser = argparse.ArgumentParser("rl-core describe", description=describe.__doc__)
    parser.add_argument("kind", help="env, module, loss, recipe, ...")
    parser.add_argument("name", help="a name from `rl-core list-plugins`")
    args = parser.parse_args(argv)
    target = registry.load(args.kind, args.name)
    if isinstance(target, Path):
        print(printable(target.read_text(encoding="utf-8")), end="")
        return
    console = _console()
    origin, summary = "", ""
    if ":" not in args.name:
        plugin, component = registry.find(args.kind, args.name)
        origin, summary = f", from {plugin.name} {plugin.version}", component.summary
    console.print(Text.assemble((f"{args.kind} {args.name}", "bold"), printable(origin), "\n"))
    doc = printable(inspect.cleandoc(target.__doc__ or summary))
    for paragraph in re.sub(r"(?m)^Args:\n( +.*\n?)+", "", doc).strip().split("\n\n"):
        indented = "\n " in f"\n{paragraph}"
        console.print(paragraph if indented else " ".join(paragraph.split()), end="\n\n")
    if args.kind == "command":
        console.print(f"`rl-core {args.name} --help` shows its arguments.")
        return
    for option in Options(target).values():
        default = "" if option.required else f" = {printable(_value(option.default))}"
        kind = _type(option.annotation)
        console.print(Text.assemble((option.name, "cyan"), default, (f"  ({kind})", "dim")))
        if option.doc:
            console.print(
                textwrap.indent(textwrap.fill(printable(option.doc), console.width - 4), "    ")
            )
    if defaults := optional.Part(target).recipe_defaults:
        console.print("\nIn a recipe, it gives other tables these defaults:")
        for table, values in defaults.items():
            for key, value in values.items():
                console.print(printable(f"{table}.{key} = {_value(value)}"))


def _console() -> Console:
    return Console(markup=False, emoji=False, highlight=False)  # plugins' text stays text


def _as_json(plugin: Plugin) -> dict[str, Any]:
    reason = {"reason": plugin.reason} if plugin.reason else {}
    components = [{"kind": c.kind, "name": c.name, "summary": c.summary} for c in plugin.components]
    head = {"name": plugin.name, "version": plugin.version, "status": plugin.status}
    return {**head, **reason, "components": components}


def _value(value: object) -> str:
    """A default, as a recipe would spell it."""
    if value is None:
        return "none"
    if isinstance(value, bool | int | float | str | list | tuple):
        return json.dumps(value, default=str)
    return getattr(value, "__name__", None) or repr(value)


def _type(annotation: Any) -> str:
    origin, args = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        signs = {"gt": ">", "ge": ">=", "lt": "<", "le": "<="}
        bounds = [
            f"{sign} {bound:,}"
            for name, sign in signs.items()
            for constraint in args[1:]
            if (bound := getattr(constraint, name, None)) is not None
        ]
        return f"{_type(args[0])} {' and '.join(bounds)}".strip()
    if origin is Literal:
        return " | ".join(map(_value, args))
    if origin in (typing.Union, types.UnionType):
        return " | ".join(map(_type, args))
    name = getattr(origin or annotation, "__name__", str(annotation))
    if args and name != "Callable":
        return f"{name}[{', '.join(map(_type, args))}]"
    return {"NoneType": "none", "Ellipsis": "..."}.get(name, name)
