import runpy
from pathlib import Path

import pytest
import tomli_w
from runs import TINY

import rl_core
import rl_train
from rl_core import UsageError
from rl_core._plugins.catalogue import CATALOGUE


def test_new_plugin_never_overwrites(cli):
    assert cli("new-plugin", "my-plugin").status == 0
    Path("my-plugin/README.md").write_text("mine")
    assert "never overwrites" in cli("new-plugin", "my-plugin", "--kind", "loss").err
    assert Path("my-plugin/README.md").read_text() == "mine"
    assert "pip install -e ./my-plugin" in cli("check-plugin", "my-plugin").err


@pytest.mark.parametrize(
    "name", ["../up", "a b", "9lives", "a\n", "x" * 99, "torch", "class", "gym"]
)
def test_names_that_would_not_work_are_refused(cli, tmp_path, name):
    assert cli("new-plugin", name).status == 2
    assert not list(tmp_path.iterdir())


def test_a_recipe_names_a_class_in_a_file_beside_it(cli, tmp_path, monkeypatch):
    Path("project").mkdir()
    Path("project/sibling.py").write_text("LENGTH = 5")
    source = '''
from sibling import LENGTH
from toys import Counter

class Mine(Counter):
    """My own env."""
    def __init__(self, extra: int = 0):
        super().__init__(LENGTH + extra)
'''
    Path("project/random.py").write_text(source)  # it must not shadow the standard module
    recipe = {**TINY, "env": {"name": "random.py:Mine", "extra": 2}}
    Path("project/recipe.toml").write_text(tomli_w.dumps(recipe))
    assert "extra = 0" in cli("describe", "env", "project/random.py:Mine").out
    assert "Did you mean 'extra'?" in cli("train", "project/recipe.toml", "--set", "env.extr=1").err
    rl_train.train("project/recipe.toml", out="run")
    monkeypatch.chdir("/")
    assert rl_train.evaluate(tmp_path / "run", episodes=2)["length_mean"] == 7


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mien.py:Mine", "there is no file mien.py. Did you mean 'mine.py'?"),
        ("mine.py:Mien", "mine.py has no 'Mien'. Did you mean 'Mine'?"),
        ("faulty.py:Mine", "cannot import faulty.py, line 2: ZeroDivisionError"),
        ("nowhere:Mine", "No module named 'nowhere'"),
    ],
)
def test_mistakes_in_naming_ones_own_code(name, message):
    Path("mine.py").write_text("class Mine: ...", encoding="utf-8-sig")
    Path("faulty.py").write_text("\n1 / 0")
    with pytest.raises(UsageError, match=message):
        rl_core.make("env", name)


def test_a_strangers_missing_plugin_is_named():
    with pytest.raises(UsageError, match="Install the plugin their-envs"):
        rl_train.train({"env": {"name": "their-envs/maze"}})


def test_the_catalogue_of_what_to_install_is_true():
    for plugin in rl_core.list_plugins():
        if plugin.name != "rl-core":
            kinds = CATALOGUE[plugin.name.removeprefix("rl-")]
            listed = {(kind, name) for kind, names in kinds.items() for name in names.split()}
            assert listed == {(c.kind, c.name) for c in plugin.components if c.kind != "benchmark"}


@pytest.mark.parametrize("kind", ["env", "module", "loss"])
def test_a_new_plugin_for_teams_passes_its_checks_and_trains(kind, cli, install, monkeypatch):
    name = f"my_{kind}"
    assert cli("new-plugin", name, "--kind", kind, "--teams").status == 0
    monkeypatch.syspath_prepend(Path(name, "src").resolve())
    install(name, "", entry_points=f"[rl_core]\nplugin = {name}.plugin\n")
    Path("site", f"{name}.py").unlink()
    assert "1 ok, 1 loaded, 0 skipped, 0 failed" in cli("check-plugin", name).out
    tests = runpy.run_path(f"{name}/tests/test_{kind}.py")
    for test in (x for key, x in tests.items() if key.startswith("test_")):
        test(*["runner"] * (kind == "loss"))
    run = rl_train.train(name, overrides={"frames": 16_000 if kind == "env" else 1})
    assert kind != "env" or run.metrics["all/return_mean"] > 0.5
