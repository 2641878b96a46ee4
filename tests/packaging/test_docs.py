"""The examples of each page run in order, in one folder and one namespace.

A block whose first line is `# name.py` or `# name.toml` is saved under that name. Of a shell block,
the `rl-core` lines run, with training cut short, and so does the install of a local plugin.
"""

import re
import shlex
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("packages/*/README.md")]
SHORTER = {
    "train": ["--set", "frames=4000"],
    "sweep": ["--set", "frames=1000", "--episodes", "2"],
}


def install_editable(folder, install, monkeypatch):
    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    monkeypatch.syspath_prepend(folder.resolve() / "src")
    (target,) = project["entry-points"]["rl_core"].values()
    install(project["name"], "", entry_points=f"[rl_core]\nplugin = {target}\n")
    Path("site", project["name"].replace("-", "_") + ".py").unlink()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_examples_run_and_links_lead_somewhere(page, cli, install, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "example"}
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        file = page.parent / target if target else page
        assert file.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", file.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]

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
                    result = cli(*words[1:], *SHORTER.get(words[1], []), *fewer)
                    assert result.status == 0, f"{line}\n{result.err}{result.out}"
