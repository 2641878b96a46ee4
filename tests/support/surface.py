"""All that is public, as a set of facts for each name. Run this file to record what is new.

A fact is a member, a command's flag, or a parameter with its place and its default.
"""

import contextlib
import importlib
import inspect
import io
import re
from pathlib import Path

import rl_core
from rl_core._cli import main
from rl_core._plugins.hooks import Specs
from rl_train._recipe.settings import Arrangement, Settings

RECORD = Path(__file__).with_name("surface.txt")
MODULES = """rl_core rl_core.batch rl_core.convert rl_core.distributed rl_core.nn rl_core.optional
rl_core.testing rl_envs rl_envs_llm rl_marl rl_objectives rl_objectives.functional rl_offpolicy
rl_train"""


def _plain(value):
    kinds = (bool, int, float, str, type(None))
    return isinstance(value, kinds) or (isinstance(value, tuple) and all(map(_plain, value)))


def parameters(target):
    """`0:env` has a place, `steps=128` a name and a default, and `env=` a name and none."""
    if getattr(target, "_is_protocol", False) or not callable(target):
        return set()
    try:
        given = [x for x in inspect.signature(target).parameters.values() if x.name != "self"]
        options = rl_core.Options(target)
    except (ValueError, TypeError):
        return set()
    places = [x for x in given if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    facts = {f"{index}:{x.name}" for index, x in enumerate(places)}
    for name, option in options.items():
        default = repr(option.default).replace(" ", "") if _plain(option.default) else "..."
        facts.add(f"{name}={'' if option.required else default}")
    return facts - {"self="}


def _flags(*command):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
        main([*command, "--help"])
    options = re.findall(r"(?m)^  (-\S.*?)(?:  |$)", out.getvalue())
    return set(re.findall(r"(?<!\S)--?[a-z][\w-]*", " ".join(options))) - {"-h", "--help"}


def present():
    found = {"recipe": parameters(Settings), "recipe.env": parameters(Arrangement)}
    found |= {f"hook {k}": parameters(x) for k, x in vars(Specs).items() if k.startswith("rl_")}
    for module in map(importlib.import_module, MODULES.split()):
        for name in module.__all__:
            target, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = set() if name in ("hookimpl", "Encoder") else parameters(target)
            ours = [x for x in getattr(target, "__mro__", ()) if x.__module__.startswith("rl_")]
            if getattr(target, "_is_protocol", False):
                found[path] |= {f".{x}" for x in target.__annotations__}
            for member in {key for owner in ours for key in vars(owner) if key[0] != "_"}:
                found[path].add(f".{member}")
                value = getattr(target, member)
                if inspect.isroutine(value) and (own := parameters(value)):
                    found[f"{path}.{member}"] = own
    for plugin in rl_core.list_plugins():
        for part in plugin.components if plugin.name.startswith("rl-") else ():
            key = f"{part.kind} {part.name}"
            if part.kind == "command":
                found[key] = _flags(part.name)
            elif part.kind in ("recipe", "benchmark"):
                found[key] = set()
            else:
                facts = parameters(rl_core.load(part.kind, part.name))
                found[key] = {fact for fact in facts if "=" in fact}
    return found | {
        f"command bench {action}": _flags("bench", action)
        for action in ("run", "compare", "learn", "show")
    }


def recorded():
    lines = (line.partition(" |") for line in RECORD.read_text(encoding="utf-8").splitlines())
    return {name: set(facts.split()) for name, _, facts in lines}


def breaks(before, now):
    """What a program written for `before` would miss."""
    found = [f"{name} is gone" for name in before.keys() - now.keys()]
    for name in before.keys() & now.keys():
        named = {fact.partition("=")[0] + "=" for fact in now[name] if "=" in fact}
        found += [f"{name} has lost {fact}" for fact in before[name] - now[name] - named]
        found += [f"{name} now needs {x}" for x in now[name] - before[name] if x.endswith("=")]
    return sorted(found)


if __name__ == "__main__":
    before, now = recorded(), present()
    if broken := breaks(before, now):
        raise SystemExit("\n".join(broken))
    lines = (" ".join([f"{name} |", *sorted(now[name])]) + "\n" for name in sorted(now))
    RECORD.write_text("".join(lines), encoding="utf-8")
