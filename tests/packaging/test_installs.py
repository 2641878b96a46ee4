"""Real installs into new environments, outside the checkout.

pip installs our packages there with no index. What they declare from third parties, and nothing
else, is linked in from the development environment, which saves a copy of torch for each test.
"""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from thorough import few

ROOT = Path(__file__).parents[2]
OURS = {
    project["name"]: project
    for file in sorted(ROOT.glob("packages/*/pyproject.toml"))
    for project in [tomllib.loads(file.read_text())["project"]]
}
STORED_PLUGINS = Path(__file__).with_name("stored_plugins")
pytestmark = pytest.mark.skipif(os.name == "nt", reason="needs symbolic links")


def run(*command, status=0):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr * bool(status)


class Environment:
    def __init__(self, folder, *requirements):
        venv.create(folder, symlinks=True)
        self.python, self.command = folder / "bin/python", folder / "bin/rl-core"
        self.site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
        self.declared = set()
        for requirement in requirements:
            self.link(Requirement(requirement))

    def link(self, requirement):
        name = canonicalize_name(requirement.name)
        extras = {
            extra for extra in {"", *requirement.extras} if (name, extra) not in self.declared
        }
        self.declared |= {(name, extra) for extra in extras}
        dist = importlib.metadata.distribution(name)
        if name not in OURS and "" in extras:
            for top in {file.parts[0] for file in dist.files} - {"..", "__pycache__"}:
                if not (self.site / top).exists():
                    (self.site / top).symlink_to(dist.locate_file(top))
        for needed in map(Requirement, dist.requires or []):
            if any(not needed.marker or needed.marker.evaluate({"extra": x}) for x in extras):
                self.link(needed)

    def pip(self, *arguments):
        return run(sys.executable, "-m", "pip", "--python", self.python, *arguments)

    def install(self, *arguments):
        return self.pip("install", "--no-index", "--no-build-isolation", *arguments)

    def plugins(self):
        return {x["name"]: x for x in json.loads(run(self.command, "list-plugins", "--json"))}


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, ROOT / "dev.py", "build", folder)
    return folder


def from_wheels(folder, dist, *names, also=()):
    environment = Environment(folder, *names, *also)
    environment.install("--find-links", dist, *names)
    return environment


def assert_it_compiles(command):
    """Both installs compile the same graphs, so that the second finds them in the cache."""
    arguments = [command, "train", "cartpole-ppo", "--set", "frames=2000", "--set", "compile=true"]
    said = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "The run is in runs/" in said.stdout
    assert "Next:" in said.stdout
    assert "Compiling the update" in said.stderr
    assert "eager" not in said.stderr


def test_one_command_builds_every_wheel_and_sdist(dist):
    for name, project in OURS.items():
        stem = f"{name.replace('-', '_')}-{project['version']}"
        assert {f"{stem}-py3-none-any.whl", f"{stem}.tar.gz"} <= {x.name for x in dist.iterdir()}


IMPORT_ALL = """
import importlib, importlib.util, pathlib, pkgutil, sys
package = importlib.import_module(sys.argv[1])
assert package.__file__.startswith(sys.prefix)
assert pathlib.Path(package.__file__).with_name("py.typed").exists()
for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
    # Benchmarks import the plugins that they time, and these modules need an extra or a peer.
    # All are imported only on use, as the public names below show.
    of_extras = ("rl_envs_llm._model.kv_cache", "rl_objectives._estimators.trace_kernel")
    of_extras += ("rl_bench._harness.sb3", "rl_envs._mujoco.camera", "rl_envs._mujoco.simulation")
    of_extras += ("rl_envs._mujoco.mistakes",)
    of_extras += ("rl_marl._tasks.connect_four", "rl_marl._tasks.particles")
    if "._rows." not in found.name and found.name not in of_extras:
        importlib.import_module(found.name)
for name in getattr(package, "__all__", []):
    getattr(package, name)
print(*[x for x in ("gymnasium", "transformers", "torchrl") if importlib.util.find_spec(x)])
"""


@pytest.mark.parametrize("name", OURS)
def test_each_wheel_imports_with_only_its_declared_dependencies(tmp_path, dist, name):
    environment = from_wheels(tmp_path / "venv", dist, name)
    heavy = run(environment.python, "-c", IMPORT_ALL, name.replace("-", "_")).split()
    assert heavy == ["gymnasium"] * (name == "rl-envs")
    plugins, names = (
        environment.plugins(),
        ["rl-core", name, *["rl-envs-llm"] * (name == "rl-agents")],
    )
    assert {x: plugins[x]["status"] for x in plugins} == dict.fromkeys(names, "ok")
    if name == "rl-envs-llm":
        search = ("search", "--model", "distilbert/distilgpt2", "--prompt", "Hello")
        assert "pip install transformers" in run(environment.command, *search, status=2)


def test_training_from_wheels_then_uninstalling(tmp_path, dist):
    plugins = "rl-train", "rl-envs", "rl-objectives", "rl-compile"
    environment = from_wheels(tmp_path / "venv", dist, *plugins)
    command = environment.command
    launched = ["env", "RL_CORE_LAUNCHER=python3 dev.py", command, "train", "cartpole-ppo"]
    maze = ["--set", "env.id=gymnasium_robotics:PointMaze_UMaze-v3"]
    assert "Run: python3 dev.py pip install gymnasium-robotics" in run(*launched, *maze, status=2)
    assert_it_compiles(command)
    assert "Install the plugin rl-marl" in run(command, "train", "mpe-spread-ippo", status=2)
    assert "pip install matplotlib" in run(command, "report", "runs", "--out", "x.html", status=2)
    before = environment.plugins()
    environment.pip("uninstall", "--yes", "rl-objectives")
    assert "Install the plugin rl-objectives" in run(command, "train", "cartpole-ppo", status=2)
    environment.pip("uninstall", "--yes", "rl-train")
    kept = "rl-core", "rl-envs", "rl-compile"
    assert environment.plugins() == {name: before[name] for name in kept}
    assert "Install the plugin rl-train" in run(command, "train", "cartpole-ppo", status=2)
    assert "train" not in run(command, "--help")


def test_training_from_a_git_url(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(
        ROOT / "packages", source / "packages", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com")
    for arguments in (["init"], ["add", "."], ["commit", "-m", "source"]):
        run(*git, *arguments)
    environment = Environment(tmp_path / "venv", *OURS, "matplotlib", "hatchling")
    environment.install(f"git+{source.as_uri()}")
    shutil.rmtree(source)
    assert environment.plugins().keys() == OURS.keys()
    assert_it_compiles(environment.command)


LEARN = """
import rl_train, sys
for name in sys.argv[1:]:
    score = rl_train.evaluate(rl_train.train(name))["return_mean"]
    assert score > (0.4 if name.endswith("env") else 150), (name, score)
"""


def test_plugins_that_this_release_and_the_first_scaffold_install_pass_and_learn(tmp_path, dist):
    names = ["rl-train", "rl-objectives", "rl-envs"]
    environment = from_wheels(tmp_path / "venv", dist, *names, also=["hatchling", "pytest"])
    command, python = environment.command, environment.python
    plugins = sorted(Path(shutil.copytree(STORED_PLUGINS, "first")).iterdir())
    for kind in ("env", "module", "loss"):
        run(command, "new-plugin", f"My-{kind}", "--kind", kind)
        plugins.append(Path(f"My-{kind}"))
    environment.install(*(x.absolute() for x in plugins))
    found = environment.plugins()
    for plugin in plugins:
        assert plugin.name.endswith(found[plugin.name.lower()]["components"][0]["kind"])
    for name in few(["My-env", "My-module", "My-loss", "first-env"], "first-env"):
        assert "1 ok, 1 loaded, 0 skipped, 0 failed" in run(command, "check-plugin", name)
    assert "10 passed" in run(python, "-m", "pytest", "--import-mode=importlib", *plugins)
    run(python, "-c", LEARN, *few([x.name for x in plugins], "first-env", "My-module", "My-loss"))
