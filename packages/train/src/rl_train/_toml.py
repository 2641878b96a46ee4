"""Finding and reading recipe files, and applying overrides to them."""

import codecs
import contextlib
import copy
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import rl_core
from rl_core import UsageError, did_you_mean

MAX_BYTES = 1_000_000
_MARKS = {  # UTF-32's marks start with UTF-16's, so they come first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def locate(recipe: str | os.PathLike[str]) -> Path:
    """The file that `recipe` names: a path, or else a recipe that a plugin ships."""
    path = Path(recipe).expanduser()
    if os.path.exists(path) and not path.is_dir():  # noqa: PTH110 (Path raises on a long name)
        return path
    shipped = [c.name for p in rl_core.list_plugins() for c in p.components if c.kind == "recipe"]
    if isinstance(recipe, str) and path.name in shipped:
        return rl_core.load("recipe", recipe)
    if os.path.isdir(path):  # noqa: PTH112
        raise UsageError(f"{path} is a folder; name a recipe file")
    if re.fullmatch(r"[\w/-]+", str(recipe)):
        try:
            return rl_core.load("recipe", str(recipe))
        except UsageError as error:
            if "Install" in str(error):
                raise
    files = [str(file) for file in path.parent.glob("*.toml")]
    hint = did_you_mean(str(recipe), [*shipped, *files])
    raise UsageError(f"there is no recipe or file {str(recipe)!r}. {hint}")


def read(path: Path) -> dict[str, Any]:
    """Parse a TOML file, in whichever encoding and line endings an editor saved it."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > MAX_BYTES:
        raise UsageError(f"{path} is larger than {MAX_BYTES:,} bytes, the limit for a recipe")
    text = ""
    try:
        text = re.sub("\r+\n?", "\n", _decode(data)).rstrip("\x1a")
        with contextlib.suppress(tomllib.TOMLDecodeError):
            return tomllib.loads(text)
        return tomllib.loads(text.replace("\xa0", " "))  # as pasted from a web page
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply to be a recipe") from None
    except ValueError as error:
        lines = text.rstrip("\n").split("\n")
        found = re.search(r"at line (\d+)", str(error))
        number = min(int(found[1]), len(lines)) if found else len(lines)
        message = str(error).replace("end of document", f"line {number}, the end of the file")
        quote = f"\n  {number} | {lines[number - 1][:200]!r}" if "at line" in message else ""
        raise UsageError(f"{path} is not valid TOML: {message}{quote}") from None


def _decode(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return data.decode(encoding)
    if b"\0" in data[:2]:  # UTF-16 with no mark, whose first character is ASCII
        return data.decode("utf-16-be" if data[0] == 0 else "utf-16-le")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252")  # what Windows editors call ANSI


def parse_assignment(text: str) -> tuple[str, Any]:
    """`table.key=value`, where the value is TOML or else a bare string."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not (key and equals and value):
        raise UsageError(f"--set takes table.key=value, not {text!r}")
    try:
        literal = value.lower() if value in ("True", "False") else value
        return key, tomllib.loads(f"value = {literal}")["value"]
    except (ValueError, RecursionError) as error:
        if value[0] in "[{\"'":
            raise UsageError(f"the value of --set {key} is not valid TOML: {error}") from None
        return key, float(value) if re.fullmatch(r"[+-]?(\.\d+|\d+\.)", value) else value


def override(recipe: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `recipe` with each dotted key set."""
    result = copy.deepcopy(dict(recipe))
    for dotted, value in values.items():
        *tables, key = dotted.split(".")
        node = result
        for table in tables:
            node = node.setdefault(table, {})
            if not isinstance(node, dict):
                raise UsageError(f"cannot set {dotted}: {table} is not a table")
        node[key] = value
    return result
