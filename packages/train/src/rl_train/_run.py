"""The run folder."""

import datetime
import importlib.metadata
import itertools
import json
import math
import os
import platform
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomli_w

import rl_core
from rl_core import UsageError

FORMAT = 1
INFO, RECIPE, METRICS, POLICY = "run.json", "recipe.toml", "metrics.jsonl", "policy.safetensors"


@dataclass
class Run:
    """A training run: what hooks are given, and what `train` returns."""

    directory: Path
    recipe: Mapping[str, Any] = field(repr=False)
    components: Mapping[str, Any] = field(repr=False)
    frames: int = 0
    metrics: Mapping[str, float] = field(default_factory=dict, repr=False)
    """The latest value of each metric."""

    def __fspath__(self) -> str:
        return str(self.directory)


def refuse_taken(directory: Path) -> None:
    if (directory / INFO).exists():
        raise UsageError(f"{directory} already holds a run; choose another --out")
    if directory.exists() and not directory.is_dir():
        raise UsageError(f"{directory} is a file; --out must be a folder")
    for name in (RECIPE, METRICS, POLICY):
        if (directory / name).exists():
            raise UsageError(f"a run would overwrite {directory / name}; choose another --out")


def create(directory: Path | None, name: str, recipe: Mapping[str, Any], path: list[str]) -> Path:
    """Claim a folder and write what the run starts from. By default it is a new one in `runs`."""
    try:
        text = tomli_w.dumps(recipe)
    except TypeError as error:
        raise UsageError(f"a recipe can hold only what TOML can: {error}") from error
    versions = {plugin.name: plugin.version for plugin in rl_core.list_plugins() if plugin.manager}
    versions |= {x: importlib.metadata.version(x) for x in ("torch", "tensordict", "numpy")}
    info = {
        "format": FORMAT,
        "versions": {"python": platform.python_version(), **versions},
        "import_path": path,
    }
    try:
        directory = directory or _fresh(name)
        directory.mkdir(parents=True, exist_ok=True)
        refuse_taken(directory)
        with (directory / INFO).open("x", encoding="utf-8") as file:  # only one process wins
            json.dump(info, file, indent=2)
        (directory / RECIPE).write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot start a run at {error.filename}: {error.strerror}") from error
    return directory


def _fresh(name: str) -> Path:
    stem = f"{name}-{datetime.datetime.now():%Y%m%d-%H%M%S}"
    for attempt in itertools.count(1):
        directory = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            directory.mkdir(parents=True)
        except FileExistsError:
            continue
        return directory
    raise AssertionError


def read_info(directory: Path) -> dict[str, Any]:
    if not (directory / INFO).is_file():
        inside = sorted(directory.glob(f"*/{INFO}"), key=os.path.getmtime)
        hint = f" Did you mean {inside[-1].parent}?" if inside else ""
        raise UsageError(f"{directory} is not a run folder: it has no {INFO}.{hint}")
    try:
        info = json.loads((directory / INFO).read_bytes())
        newer = info["format"] > FORMAT
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{directory / INFO} is damaged: {error!r}") from error
    if newer:
        raise UsageError(
            f"{directory} has format {info['format']}, and this rl-train reads up to {FORMAT}; "
            "upgrade rl-train to open it"
        )
    return info


def metrics_line(metrics: Mapping[str, float]) -> str:
    """One row of `metrics.jsonl`. JSON has no NaN or infinity, so those become null."""
    row = {key: value if math.isfinite(value) else None for key, value in metrics.items()}
    return json.dumps(row) + "\n"
