"""The examples of each page run in order, in one folder and one namespace.

A block whose first line is `# name.py` or `# name.toml` is saved under that name. Of a shell block,
the `rl-core` lines run, with training cut short, and so does the install of a local plugin.
"""

import ctypes.util
import io
import re
import shlex
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from importlib import import_module
from pathlib import Path

from sphinx.util.inventory import InventoryFile
from thorough import THOROUGH

ROOT = Path(__file__).parents[2]
PAGES = ("README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/**/*.md", "packages/*/README.md")


def shorter(page, command, arguments):
    if THOROUGH and command != "sweep" and "rl-core resume" in page.read_text(encoding="utf-8"):
        return []  # so that the new total has to exceed the real one
    if command == "resume":
        return ["--frames", "6000"]
    longer = THOROUGH or "walk.toml" in arguments  # whose page asserts that its run has learnt
    frames = 4000 if longer and command == "train" else 1000
    cut = ["--set", f"frames={frames}"]
    cut += ["--set", "eval_frames=1000"] * any(x.startswith("eval_frames=") for x in arguments)
    few = ["--episodes", "2", "--max-steps", "20"] * (page.stem == "robots")
    return {"train": cut, "sweep": [*cut, "--episodes", "2"], "eval": few}.get(command, [])


def install_editable(folder, install, monkeypatch):
    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    monkeypatch.syspath_prepend(folder.resolve() / "src")
    (target,) = project["entry-points"]["rl_core"].values()
    install(project["name"], "", entry_points=f"[rl_core]\nplugin = {target}\n")
    Path("site", project["name"].replace("-", "_") + ".py").unlink()


def stand_in_for_a_chat_model(name):
    """A tiny model with that one's chat template, in a folder of its name."""
    from llm_models import language_model

    language_model("qwen2_5.jinja").export(Path(name))


def pytest_generate_tests(metafunc):
    if "page" not in metafunc.fixturenames:
        return
    root = ROOT
    if revision := metafunc.config.getoption("--docs-of"):
        root = Path(tempfile.mkdtemp())
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", revision])
        tarfile.open(fileobj=io.BytesIO(archive)).extractall(root, filter="data")  # noqa: SIM115
    pages = [page for pattern in PAGES for page in sorted(root.glob(pattern))]
    metafunc.parametrize("page", pages, ids=lambda page: str(page.relative_to(root)))


def test_the_site_builds_with_no_warning_and_has_every_public_name(tmp_path):
    build = ["sphinx", "--quiet", "--fail-on-warning", "--conf-dir", "docs", ".", tmp_path]
    subprocess.run([sys.executable, "-m", *build], cwd=ROOT, check=True)

    listed = InventoryFile.loads((tmp_path / "objects.inv").read_bytes(), uri="").data
    documented = {name for names in listed.values() for name in names}
    modules = set(listed["py:module"])
    assert modules >= {stub.parent.name for stub in ROOT.glob("packages/*/src/*/__init__.pyi")}
    public = {f"{module}.{name}" for module in modules for name in import_module(module).__all__}
    assert public - documented == set()

    for page in tmp_path.rglob("*.html"):
        assert not re.search(r'(src|<link[^>]* href)="(https?:)?//', page.read_text("utf-8")), page


def test_the_files_that_the_architecture_page_names_exist():
    text = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    names = re.findall(r"`([\w/]+\.(?:py|cpp))`", text)
    assert [name for name in names if not any(ROOT.glob(f"packages/*/src/**/{name}"))] == []


def test_examples_run_and_links_lead_somewhere(page, cli, install, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "example"}
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        file = page.parent / target if target else page
        assert file.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", file.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]

    Path("examples").symlink_to(ROOT / "examples")
    if page.stem == "robots" and not ctypes.util.find_library("EGL"):
        text = text.replace("--video student.mp4", "")
    for name in set(re.findall(r'"(Qwen/[^"]+)"', text)):
        stand_in_for_a_chat_model(name)
    for language, code in re.findall(r"(?ms)^```(\w*)\n(.*?)^```", text):
        if named := re.match(r"# ([\w-]+\.(py|toml))\n", code):
            Path(named[1]).write_text(code, encoding="utf-8")
        elif language == "python":
            exec(compile(code, page, "exec"), namespace)
        elif language == "toml":
            tomllib.loads(code)
        elif language == "sh":
            for line in code.replace("\\\n", "").splitlines():
                words = shlex.split(line.removeprefix("python3 dev.py "), comments=True)
                if words[:3] == ["pip", "install", "-e"]:
                    install_editable(Path(words[3]), install, monkeypatch)
                elif words[:1] == ["rl-core"]:
                    fewer = ["--trials", "2"] * ("--trials" in words)
                    result = cli(*words[1:], *shorter(page, words[1], words[2:]), *fewer)
                    assert result.status == 0, f"{line}\n{result.err}{result.out}"
    if page.name == "tutorial.md":
        assert namespace["steps_balanced"] > 100
    if page == ROOT / "README.md":
        assert namespace["policy"]([0.4]) == 1
