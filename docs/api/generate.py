"""Write this folder's pages from the docstrings: python3 dev.py python docs/api/generate.py"""

import ast
import importlib
import inspect
import itertools
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import rl_core

PACKAGES = (
    "rl_core rl_train rl_envs rl_objectives rl_offpolicy rl_marl rl_envs_llm rl_agents rl_compile"
)


def pages() -> dict[str, str]:
    """The text of each page, by the name of its file."""
    return {f"{name}.md": "\n\n".join(_module(name, "#")) + "\n" for name in PACKAGES.split()}


def _module(path: str, level: str) -> Iterator[str]:
    module = importlib.import_module(path)
    yield f"{level} `{path}`"
    if level == "#":
        yield "<!-- Written by generate.py. Change the docstrings, not this page. -->"
    yield _prose(module.__doc__)
    members = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    inner = [name for name, x in members.items() if inspect.ismodule(x)]
    inner += ["nn", "testing"] * (path == "rl_core")
    for name in (name for name in members if name not in inner):
        yield f"{level}# `{name}`"
        yield from _entry(name, members[name], path)
    for name in sorted(inner):
        yield from _module(f"{path}.{name}", "##")


def _entry(name: str, target: Any, path: str) -> Iterator[str]:
    if not (inspect.isclass(target) or inspect.isroutine(target)):
        yield _value_doc(name, path)
        return
    bases = [x for x in getattr(target, "__mro__", ())[1:] if x.__module__.startswith("rl_")]
    parent = next(filter(_is_public, bases), None)
    is_called = not getattr(target, "_is_protocol", False) and path != "rl_core.optional"
    options = {}
    if is_called and not (inspect.isclass(target) and issubclass(target, Exception)):
        options = dict(rl_core.Options(target))
        signature = textwrap.fill(name + _signature(target, options), 100, subsequent_indent="    ")
        yield f"```text\n{signature}\n```"
    description, _, arguments = inspect.cleandoc(target.__doc__ or "").partition("\n\nArgs:\n")
    if not description:
        raise ValueError(f"{path}.{name} has no docstring")
    yield re.sub(r"(?m)^    (\w+): ", r"- `\1`: ", description)
    if parent:
        yield f"Base class: `{parent.__name__}`."
    told = {key: x.doc for key, x in options.items() if x.doc}
    if parent:  # which says the rest
        told = {key: x for key, x in told.items() if re.search(rf"(?m)^ +{key}:", arguments)}
    if told:
        yield "\n".join(f"- `{key}`: {_prose(text)}" for key, text in told.items())
    own = [target, *itertools.takewhile(lambda x: x is not parent, bases)]
    rows = {k: x for owner in own[::-1] if inspect.isclass(owner) for k, x in _members(owner)}
    if rows:
        yield "\n".join(["| Member | |", "|---|---|", *rows.values()])


def _value_doc(name: str, path: str) -> str:
    """The string that follows a module's variable, wherever in its package that is set."""
    package = Path(inspect.getfile(importlib.import_module(path))).parent
    for file in sorted(package.rglob("*.py")):
        if found := re.search(rf'(?m)^{name}\b.* = .*\n"""([^"]+)"""', file.read_text("utf-8")):
            return _prose(found[1])
    raise ValueError(f"{path}.{name} has no docstring")


def _is_public(kind: type) -> bool:
    package = kind.__module__.partition("._")[0]
    return kind.__name__ in importlib.import_module(package).__all__


def _signature(target: Any, options: dict[str, Any]) -> str:
    """With no annotations, and with the options that `**options` stands for."""
    given = inspect.signature(target).parameters.values()
    listed = [x for x in given if x.name != "self" and x.kind is not x.VAR_KEYWORD]
    inherited = [x for x in options.values() if x.name not in {y.name for y in listed}]
    listed += [
        inspect.Parameter(x.name, inspect.Parameter.KEYWORD_ONLY, default=x.default)
        for x in inherited
    ]
    listed += [x for x in given if x.kind is x.VAR_KEYWORD and not inherited]
    text = str(inspect.Signature([x.replace(annotation=x.empty) for x in listed]))
    return re.sub(r"<class '[\w.]*?(\w+)'>", r"\1", re.sub(r"<[^>]* at 0x\w+>", "...", text))


def _members(kind: type) -> Iterator[tuple[str, str]]:
    """A table's row for each public member that is new, or has a docstring of its own."""
    body = ast.parse(textwrap.dedent(inspect.getsource(kind))).body[0].body  # type: ignore[attr-defined]
    for node, following in zip(body, [*body[1:], None], strict=True):
        if isinstance(node, ast.FunctionDef):
            name, text, shown = node.name, ast.get_docstring(node), node.name
            if callable(method := getattr(kind, name)):
                shown += _signature(method, {})
            elif any(ast.unparse(x).endswith(".setter") for x in node.decorator_list):
                continue
            overrides = any(hasattr(base, name) for base in kind.__mro__[1:])
            text = text or (None if overrides else "")
        elif isinstance(node, ast.AnnAssign | ast.Assign):
            name = ast.unparse(node.target if isinstance(node, ast.AnnAssign) else node.targets[0])
            shown, text = name, "" if getattr(kind, "_is_protocol", False) else None
            if isinstance(following, ast.Expr):
                text = ast.literal_eval(following.value)
        else:
            continue
        if text is not None and (name == "__call__" or not name.startswith("_")):
            said = re.sub(r"(?m)^    (\w+): ", r"<br>`\1`: ", text.replace("Args:", ""))
            said = " ".join(said.split()).replace("|", "\\|")
            yield name, f"| `{shown}` | {said} |"


def _prose(text: str | None) -> str:
    return inspect.cleandoc(text or "")


if __name__ == "__main__":
    for file, page in pages().items():
        Path(__file__).with_name(file).write_text(page, encoding="utf-8")
