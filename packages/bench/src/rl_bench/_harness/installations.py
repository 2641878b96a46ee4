"""From what a user names (an environment, a source folder, a git revision) to a running side."""

import contextlib
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rl_bench._harness import side
from rl_core import UsageError


class Installation(NamedTuple):
    name: str
    python: str
    folders: list[str]
    """What comes before all else on its import path."""


def locate(name: str | None, scratch: Path) -> Installation:
    """Source runs with this environment's Python and dependencies, and is not installed."""
    if name is None:
        return Installation("this installation", sys.executable, [])
    path = Path(name).expanduser()
    for python in (path, path / "bin/python", path / "Scripts/python.exe"):
        if os.path.isfile(python):  # noqa: PTH113 (Path raises on a long name)
            return Installation(name, str(python.absolute()), [])
    source = path.resolve() if os.path.isdir(path) else _checkout(name, scratch / "source")  # noqa: PTH112
    files = [file for depth in range(3) for file in source.glob("*/" * depth + "pyproject.toml")]
    folders = [folder for file in files if (folder := _announce(file, scratch / "metadata"))]
    if not folders:
        raise UsageError(f"{name} holds neither a Python environment nor a plugin's source")
    return Installation(name, sys.executable, [*map(str, [scratch / "metadata", *folders])])


def _checkout(revision: str, folder: Path) -> Path:
    def git(*arguments: str) -> bytes:
        return subprocess.run(["git", *arguments], capture_output=True, check=True).stdout

    try:
        commit = git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
        top = git("rev-parse", "--show-toplevel").decode().strip()
        archive = git("-C", top, "archive", commit.decode().strip())
    except (OSError, subprocess.CalledProcessError):
        raise UsageError(f"there is no file, folder or git revision {revision!r}") from None
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extraction_filter = getattr(tarfile, "tar_filter", None)
        files.extractall(folder)
    return folder


def _announce(file: Path, folder: Path) -> Path | None:
    """Write a plugin's metadata as pip would, and return where its code is."""
    try:
        project = tomllib.loads(file.read_text(encoding="utf-8-sig"))["project"]
        name, points = project["name"], project["entry-points"]["rl_core"]
    except (KeyError, ValueError):
        return None
    version = project.get("version", "0")
    info = folder / f"{name.replace('-', '_')}-{version}.dist-info"
    info.mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    lines = "".join(f"{key} = {target}\n" for key, target in points.items())
    (info / "entry_points.txt").write_text(f"[rl_core]\n{lines}")
    return file.with_name("src") if file.with_name("src").is_dir() else file.parent


class RowError(Exception):
    """A row cannot run on one side."""


class Process:
    """A fresh process of an installation, which times what it is asked to."""

    def __init__(self, name: str, process: Any, log: Any) -> None:
        self.name, self._process, self._log = name, process, log

    def ask(self, method: str, argument: Any = None) -> Any:
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps([method, argument]).encode() + b"\n")
        line = self._process.stdout.readline()
        if not line.startswith(b"{"):
            self._log.seek(0)
            said = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
            raise UsageError(f"the benchmarks of {self.name} stopped. {''.join(said)}")
        answer = json.loads(line)
        if "value" not in answer:
            raise RowError(f"{answer['status']}: {answer['note']}")
        return answer["value"]


@contextlib.contextmanager
def started(installation: Installation, device: str) -> Iterator[Process]:
    path = [*installation.folders, *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(path)}
    command = [installation.python, "-P", side.__file__, device]
    with tempfile.TemporaryFile() as log:
        try:
            pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            process = subprocess.Popen(command, bufsize=0, env=env, **pipes)
        except OSError as error:
            raise UsageError(f"cannot run {installation.name}: {error.strerror}") from error
        with process:
            try:
                yield Process(installation.name, process, log)
            except BaseException:
                process.kill()
                raise
