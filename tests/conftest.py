import gc
import importlib
import logging
import multiprocessing
import os
import sys
import tempfile
import textwrap
from multiprocessing import forkserver
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch._logging
from hypothesis import HealthCheck, settings
from interpreting import noting_builds

import rl_core
from rl_core._cli import main

pytest.register_assert_rewrite("device_checks", "runs")
os.environ["OMP_NUM_THREADS"] = "1"  # for the processes that tests start
torch.set_num_threads(1)
# Importing TorchRL would make it "spawn", and each of Gymnasium's workers would import torch anew.
multiprocessing.set_start_method("fork", force=True)
# pytest gives its handlers to a logger that does not propagate, and torch then logs each graph.
logging.getLogger("torch.__trace").propagate = True
logging.getLogger("torch.__trace").disabled = True
# PEFT imports it, and on some CPUs it then warns that it could not fetch a faster kernel.
logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--inductor", action="store_true", help="compile every traced graph")
    parser.addoption("--docs-of", metavar="REVISION", help="run that revision's examples")
    parser.addoption("--thorough", action="store_true", help="run every case of the slow tests")


def pytest_configure(config):
    config.addinivalue_line("markers", "thorough: a slow test, which needs --thorough")
    config.addinivalue_line("markers", "inductor: its `graphs` are always machine code")
    gc.set_threshold(100_000)
    home = tempfile.TemporaryDirectory()  # for the list of trusted runs
    config.add_cleanup(home.cleanup)
    os.environ["RL_CORE_HOME"] = home.name
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process compiles our source anew
    if config.getoption("--thorough"):
        os.environ["RL_CORE_THOROUGH_TESTS"] = "1"
    else:
        path = str(Path(__file__).parent / "support" / "startup")
        sys.path.append(path)  # which some tests hand on instead
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), path]))


def pytest_runtest_setup(item):
    if item.get_closest_marker("thorough") and not item.config.getoption("--thorough"):
        pytest.skip("needs --thorough")


@pytest.fixture
def graphs(request, monkeypatch):
    """What has been compiled. Unless Inductor is asked for, the captured graphs are interpreted."""
    for_real = request.config.getoption("--inductor") or request.node.get_closest_marker("inductor")
    return noting_builds(monkeypatch, interpret=not for_real)


@pytest.fixture(autouse=True)
def _seeded_and_elsewhere(tmp_path, monkeypatch):
    # With no GPU, `manual_seed` notes its caller's whole stack, which takes 10 ms.
    (torch if torch.cuda.is_available() else torch.default_generator).manual_seed(0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "100")


@pytest.fixture(autouse=True, scope="module")
def _no_fork_server():
    """A sweep leaves multiprocessing's running, which other tests would take for a stray child."""
    yield
    forkserver._forkserver._stop()


@pytest.fixture(autouse=True, scope="module")
def _short_collections():
    """Or each full collection, which some tests ask for, walks all that was ever imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def no_charts(monkeypatch):
    """Drawing takes longer than a small run does."""
    for name in ("curves", "svg"):
        monkeypatch.setattr(f"rl_train._report.charts.{name}", lambda *_: "")


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Run `rl-core ...` in this process."""

    def run(*arguments):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return Result(status, *capsys.readouterr())

    return run


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lay out a one-module plugin as pip would."""
    site = tmp_path / "site"
    site.mkdir()
    monkeypatch.syspath_prepend(site)
    modules = []

    def install(name, source, *, requires=None, entry_points=None):
        module = name.replace("-", "_")
        modules.append(module)
        header = "from rl_core import Component, hookimpl\n"
        (site / f"{module}.py").write_text(header + textwrap.dedent(source))
        info = site / f"{module}-1.2.dist-info"
        info.mkdir()
        needs = f"Requires-Dist: {requires}\n" if requires else ""
        (info / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.2\n{needs}"
        )
        (info / "entry_points.txt").write_text(entry_points or f"[rl_core]\nplugin = {module}\n")
        importlib.invalidate_caches()
        os.utime(site, ns=(len(modules), len(modules)))  # importlib.metadata caches by this time
        rl_core.list_plugins.cache_clear()

    yield install
    for module in modules:
        sys.modules.pop(module, None)
    rl_core.list_plugins.cache_clear()


@pytest.fixture
def offer(install):
    """Offer classes from tests/support as components: `offer(("env", "counter", Counter))`."""

    def offer(*components):
        listed = [(kind, name, f"{x.__module__}:{x.__name__}") for kind, name, x in components]
        install(
            "offered", f"@hookimpl\ndef rl_components(): return [Component(*x) for x in {listed}]"
        )

    return offer
