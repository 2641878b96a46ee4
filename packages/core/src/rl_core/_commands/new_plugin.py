"""The command `new-plugin`."""

import argparse
import importlib.metadata
import importlib.resources
import importlib.util
import keyword
import re
from pathlib import Path
from string import Template

from packaging.utils import canonicalize_name
from packaging.version import Version

from rl_core._errors import UsageError, launched
from rl_core._plugins.registry import list_plugins

_RECIPE_TABLES = {
    "env": '[env]\nname = "$name"\nlength = 8',
    "module": '[env]\nid = "CartPole-v1"\n\n[module]\nname = "$name"\nwidth = 64',
    "loss": '[env]\nid = "CartPole-v1"\n\n[loss]\nname = "$name"\nstrength = 1.0',
}
_CLASSES = {"env": "Corridor", "module": "ActorCritic", "loss": "PenaltyLoss"}
_CLASSES |= {"team_env": "Signal", "team_module": "TeamActorCritic", "team_loss": "PenaltyLoss"}
_GAME = '[env]\nname = "tensor-team"\nid = "simple_speaker_listener_v4"'
_TEAM_RECIPE_TABLES = {
    "env": '[env]\nname = "$name"\nchoices = 3',
    "module": _GAME + '\n\n[module]\nname = "$name"\nwidth = 64',
    "loss": _GAME + '\n\n[loss]\nname = "$name"\nstrength = 1.0',
}


def new_plugin(argv: list[str]) -> None:
    """Write a small plugin into ./NAME, with a working component, a recipe and a test."""
    parser = argparse.ArgumentParser("rl-core new-plugin", description=new_plugin.__doc__)
    parser.add_argument("name", metavar="NAME", help="the package's name, such as my-plugin")
    parser.add_argument("--kind", choices=_RECIPE_TABLES, default="env", help="default: env")
    parser.add_argument("--teams", action="store_true", help="for an env with several agents")
    args = parser.parse_args(argv)
    name, kind = args.name, args.kind
    if not re.fullmatch(r"(?=.{1,64}$)[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*", name):
        raise UsageError(
            f"{name!r} cannot name a package: use up to 64 letters, digits and single hyphens, "
            "starting with a letter"
        )
    root, package = Path(name), name.lower().replace("-", "_")
    if root.exists() or root.is_symlink():
        raise UsageError(f"{root} already exists, and new-plugin never overwrites")
    taken = [c.name for plugin in list_plugins() for c in plugin.components if c.kind == kind]
    if keyword.iskeyword(package) or importlib.util.find_spec(package) or name in taken:
        raise UsageError(f"a keyword, module or component is already called {name!r}")

    team = "team_" * args.teams
    core = Version(importlib.metadata.version("rl-core"))
    values = {
        "name": name,
        "plugin": canonicalize_name(name),
        "package": package,
        "kind": kind,
        "class": _CLASSES[team + kind],
        "core": f">={core.base_version}",
    }
    values["tables"] = Template((_TEAM_RECIPE_TABLES if team else _RECIPE_TABLES)[kind]).substitute(
        values
    )
    files = {
        "pyproject.toml": "pyproject.toml",
        "README.md": "README.md",
        f"src/{package}/__init__.py": None,
        f"src/{package}/plugin.py": "plugin.py",
        f"src/{package}/{kind}.py": "loss.py" if kind == "loss" else f"{team}{kind}.py",
        f"src/{package}/recipe.toml": "recipe.toml",
        f"tests/test_{kind}.py": f"test_{team}{kind}.py",
    }
    templates = importlib.resources.files("rl_core._commands") / "templates"
    try:
        root.mkdir()
        for path, template in files.items():
            text = (templates / f"{template}.in").read_text(encoding="utf-8") if template else ""
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_text(Template(text).substitute(values), encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {error.filename}: {error.strerror}") from error
    print(f"Wrote {root}. Its {kind} is in {root / 'src' / package / f'{kind}.py'}. Next:\n")
    for step in ("pip install -e ./", "rl-core check-plugin ", "rl-core train "):
        print(" ", launched(step + name))
