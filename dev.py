"""Run a command in the development environment, which is created on first use.

python3 dev.py rl-core train cartpole-ppo    any installed command, in the current folder
python3 dev.py test | lint | format          the scripts in pyproject.toml
python3 dev.py build [DIR]                   every wheel and sdist, into dist or DIR
"""

import hashlib
import os
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
BIN = "Scripts" if os.name == "nt" else "bin"
HATCH = ROOT / ".hatch" / BIN / "hatch"
ENV = ROOT / ".venv"
MEMBERS = sorted(ROOT.glob("packages/*/pyproject.toml"))


def set_up() -> None:
    """Bring the environment up to date with the pyproject files."""
    contents = b"".join(file.read_bytes() for file in [ROOT / "pyproject.toml", *MEMBERS])
    digest = hashlib.sha256(bytes(ROOT) + contents).hexdigest()
    stamp = ENV / "pyproject.sha256"
    if stamp.exists() and stamp.read_text() == digest:
        return

    def run(*command: str | Path) -> None:
        subprocess.run(command, cwd=ROOT, stdout=sys.stderr, check=True)

    print("Setting up the environment in .venv; this can take a few minutes.", file=sys.stderr)
    if not any(HATCH.parent.glob("hatch*")):
        venv.create(ROOT / ".hatch", with_pip=True)
        run(HATCH.with_name("python"), "-m", "pip", "install", "--quiet", "hatch~=1.18")
    existed = ENV.exists()
    run(HATCH, "run", "python", "-c", "")
    if existed:  # hatch follows changed dependencies, but not changed entry points
        editable = [f"--editable={member.parent}" for member in MEMBERS]
        run(ENV / BIN / "python", "-m", "pip", "install", "--quiet", "--no-deps", *editable)
    stamp.write_text(digest)


def main(args: list[str]) -> int:
    if not args or args[0] in ("-h", "--help"):
        print(__doc__)
        return 0
    set_up()
    if args[0] == "build":
        build: list[str | Path] = [ENV / BIN / "python", "-m", "hatchling", "build", "--directory"]
        out = Path(args[1]).resolve() if args[1:] else ROOT / "dist"
        return max(subprocess.call([*build, out], cwd=member.parent) for member in MEMBERS)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    if args[0] in project["tool"]["hatch"]["envs"]["default"]["scripts"]:
        os.chdir(ROOT)
        args = [str(HATCH), "run", *args]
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
