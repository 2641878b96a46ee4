"""Run a command in the environment `.venv`, which is created on first use.

python3 dev.py rl-core train cartpole-ppo    any installed command, in the current folder
python3 dev.py pip install vmas              an extra, for a recipe that needs one
python3 dev.py test | lint | format          these first add every extra, peer and tool
python3 dev.py docs                          the same, and then the manual as a site, in site/
python3 dev.py check-gpu                     tests and speeds on a GPU, in the present environment
python3 dev.py build [DIR]                   every wheel and sdist, into dist or DIR
python3 dev.py test-oldest | test-newest     the tests on our lower bounds, or on the latest of all
"""

import hashlib
import os
import re
import shlex
import subprocess
import sys
import tomllib
import venv
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent
BIN = "Scripts" if os.name == "nt" else "bin"
HATCH = ROOT / ".hatch" / BIN / "hatch"
ENV = ROOT / ".venv"
MEMBERS = sorted(ROOT.glob("packages/*/pyproject.toml"))
EDITABLE = [f"--editable={member.parent}" for member in MEMBERS]
FRAMEWORKS = ("openenv", "verifiers")  # extras whose own lower bounds are above some of ours


def read(file: Path) -> dict[str, Any]:
    return tomllib.loads(file.read_text(encoding="utf-8"))


def hatch_env() -> dict[str, Any]:
    return read(ROOT / "pyproject.toml")["tool"]["hatch"]["envs"]["default"]


def run(*command: str | Path) -> None:
    subprocess.run(command, cwd=ROOT, stdout=sys.stderr, check=True)


def install_packages() -> None:
    """Our packages and what they need to train, with no extra but the report's."""
    if not (ENV / BIN).exists():
        venv.create(ENV, with_pip=True)
    pip: list[str | Path] = [ENV / BIN / "python", "-m", "pip", "install", "--quiet"]
    run(*pip, *hatch_env()["dependencies"])
    run(*pip, "--no-build-isolation", *EDITABLE)


def install_tools() -> None:
    if not any(HATCH.parent.glob("hatch*")):
        venv.create(ROOT / ".hatch", with_pip=True)
        run(HATCH.with_name("python"), "-m", "pip", "install", "--quiet", "hatch~=1.18")
    run(HATCH, "run", "python", "-c", "")


def set_up(what: str, install: Callable[[], None]) -> None:
    """Install, unless that has been done since the pyproject files last changed."""
    contents = b"".join(file.read_bytes() for file in [ROOT / "pyproject.toml", *MEMBERS])
    digest = hashlib.sha256(bytes(ROOT) + contents).hexdigest()
    stamp = ENV / f"{install.__name__}.sha256"
    if not stamp.exists() or stamp.read_text() != digest:
        print(f"Installing {what} in .venv; this can take a few minutes.", file=sys.stderr)
        install()
        stamp.write_text(digest)


def test_at(end: str, args: list[str]) -> int:
    """Run the tests at one end of the packages' declared ranges, in an environment of its own."""
    declared = {
        requirement
        for project in (read(member)["project"] for member in MEMBERS)
        for group in (project["dependencies"], *project.get("optional-dependencies", {}).values())
        for requirement in group
        if not requirement.startswith(("rl-", *(FRAMEWORKS if end == "oldest" else ())))
    }
    wanted = [x.replace(">=", "==") if end == "oldest" else x for x in sorted(declared)]
    for key in ("dependencies", "extra-dependencies"):
        wanted += [re.split("[=~]=", x)[0] for x in hatch_env()[key]]
    folder = ROOT / f".venv-{end}"
    python = folder / BIN / "python"
    venv.create(folder, with_pip=True, upgrade_deps=True)
    run(python, "-m", "pip", "install", "--upgrade", "--upgrade-strategy=eager", *wanted, *EDITABLE)
    run(python, "-m", "pip", "list")
    return subprocess.call([python, "-m", "pytest", *(args or ["-n", "2"])], cwd=ROOT)


def check_gpu() -> int:
    """It installs and downloads nothing, so that it runs on a machine with no network."""
    python = [sys.executable, "-m"]
    run(sys.executable, "-c", "import torch; assert torch.cuda.is_available(), 'there is no GPU'")
    files = sorted(ROOT.glob("tests/devices/test_gpu*.py"))
    tests = subprocess.call(
        [*python, "pytest", "-qn", "auto", "--dist=worksteal", *files], cwd=ROOT
    )
    rows = "compiled/(PPO, 64 tensor|SAC, 256)"
    bench = ["rl_core", "bench", "run", "--quick", "--device=cuda", f"--filter={rows}"]
    return max(tests, subprocess.call([*python, *bench]))


def main(args: list[str]) -> int:
    if not args or args[0] in ("-h", "--help"):
        print(__doc__)
        return 0
    if args[0] == "check-gpu":
        return check_gpu()
    if args[0] in ("test-oldest", "test-newest"):
        return test_at(args[0].removeprefix("test-"), args[1:])
    set_up("rl-core", install_packages)
    if args[0] == "build":
        build: list[str | Path] = [ENV / BIN / "python", "-m", "hatchling", "build", "--directory"]
        out = Path(args[1]).resolve() if args[1:] else ROOT / "dist"
        return max(subprocess.call([*build, out], cwd=member.parent) for member in MEMBERS)
    if args[0] in hatch_env()["scripts"]:
        # Hatch trusts its record of what it has installed, so that must go when .venv goes.
        os.environ["HATCH_DATA_DIR"] = str(ENV / "hatch")
        set_up("the extras, peers and tools", install_tools)
        os.chdir(ROOT)
        args = [str(HATCH), "run", *args]
    else:  # so that the commands which rl-core suggests reach this environment
        os.environ["RL_CORE_LAUNCHER"] = shlex.join(["python3", sys.argv[0]])
    os.environ["PATH"] = f"{ENV / BIN}{os.pathsep}{os.environ['PATH']}"
    if os.name != "nt":  # where exec would hand the prompt back at once
        os.execvp(args[0], args)
    return subprocess.call(args)


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except subprocess.CalledProcessError as error:
        sys.exit(f"dev.py: set-up failed; see the messages above (exit code {error.returncode})")
    except FileNotFoundError as error:
        sys.exit(f"dev.py: cannot run {sys.argv[1]}: {error.strerror}")
