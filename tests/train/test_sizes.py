"""Absurd input is refused by name before it takes the memory or the time that it asks for."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from runs import TINY, assert_same_run

import rl_train
from rl_core import UsageError, check_memory

SPOT = ["--set=env.id=toys:Spot", "--set=env.num_envs=1", "--set=collector.steps=2"]
WIDE = f"--set=module.hidden={[16_384] * 16}"
CASES = {
    "wide": (["cartpole-ppo", WIDE], "lower module.hidden"),
    "wide critics": (["pendulum-sac", WIDE], "lower module.hidden"),
    "many critics": (
        ["pendulum-redq", "--set=module.num_qvalue_nets=1000", "--set=module.hidden=[2048,2048]"],
        "lower module.hidden or module.num_qvalue_nets",
    ),
    "wide team": (["vmas-navigation-mappo", f"--set=module.hidden={[2048] * 64}"], "module.hidden"),
    "own encoder": (
        ["cartpole-ppo", "--set=module.encoder={name='own.py:Net', width=100000}"],
        "lower module.encoder",
    ),
    "resize": (
        ["cartpole-ppo", *SPOT, "--set=env.transforms=[{name='resize', w=4000}]"],
        "shrink the observation, in env.transforms",
    ),
    "agents": (["vmas-navigation-mappo", "--set=env.n_agents=10000"], "n_agents"),
    "replay batch": (["pendulum-sac", "--set=buffer.batch_size=1e7"], "lower buffer.batch_size"),
    "whole batch": (
        [
            *("cartpole-tensor-ppo", "--set=env.num_envs=10000", "--set=collector.steps=1000"),
            "--set=learner.minibatch_size=none",
        ],
        "lower learner.minibatch_size",
    ),
    "long batch": (
        ["cartpole-ppo", "--set=env.num_envs=60000", "--set=collector.steps=100000"],
        "lower env.num_envs or collector.steps",
    ),
    "buffer": (["cartpole-dqn", "--set=storage.max_size=1e9"], "lower storage.max_size"),
}
OWN = """
from torch import nn
def Net(width: int): return nn.Sequential(nn.Linear(4, width), nn.Linear(width, width))
"""
UNDER_A_CAP = """
import contextlib, io, json, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (4 * 10**9,) * 2)
from rl_core._cli import main
results = {}
for name, arguments in json.loads(sys.argv[1]).items():
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        results[name] = main(["train", *arguments, "--out", name]), errors.getvalue()
print(json.dumps(results))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on memory")
def test_what_would_not_fit_is_refused_with_its_key_and_the_limit(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1] / "support"), prepend=":")
    Path("own.py").write_text(OWN)
    commands = json.dumps({name: arguments for name, (arguments, _) in CASES.items()})
    output = subprocess.check_output([sys.executable, "-c", UNDER_A_CAP, commands], timeout=300)
    for name, (status, errors) in json.loads(output).items():
        assert (name, status) == (name, 2)
        assert CASES[name][1] in errors
        assert name == "agents" or "this process may use 4.0 GB" in errors
        assert not Path(name).exists()


def test_a_module_that_is_sized_first_is_the_same_module(monkeypatch):
    rl_train.train(TINY, out="plain")
    monkeypatch.setattr("rl_train._recipe.sizes._SMALL", 150)
    run = rl_train.train(TINY, out="sized")
    assert not any(x.is_meta for x in run.components["module"].parameters())
    assert_same_run("plain", "sized")


def test_a_gpu_is_held_to_its_own_memory(monkeypatch):
    card = type("Card", (), {"total_memory": 8e9})
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    check_memory(7e9, "it", "shrink it", device="cuda:1")
    with pytest.raises(UsageError, match=r"it needs 9\.0 GB and cuda:1 has 8\.0 GB; shrink it"):
        check_memory(9e9, "it", "shrink it", device="cuda:1")


KEY = ".".join(["a"] * 2000)


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("[module]\nhidden = " + "[" * 300 + "]" * 300, "hidden"),
        ("[env]\nsize = " + "{a=" * 300 + "1" + "}" * 300, "size"),
        (f"[env]\n{KEY} = 1", "a.a.a"),
        (f"[env.{'.'.join(['a'] * 400_000)}]", "env.a.a"),
        ("[env]\n" + ".".join(['"a b"'] * 2000) + " = 1", "_._"),
        (f"[env.{KEY[:39]}]\n{KEY[:39]} = 1", "env.a"),
    ],
    ids=range(6),
)
def test_a_file_that_is_nested_too_deeply(cli, text, key):
    Path("deep.toml").write_text(text)
    error = cli("train", "deep.toml").err
    assert error.startswith(f"error: {key}")
    assert error.endswith(" in deep.toml is nested more than 32 deep, which is the limit\n")
    assert len(error) < 200


@pytest.mark.parametrize("value", [f"env.{KEY}=1", "env.x=" + "[" * 300 + "]" * 300], ids=range(2))
def test_a_change_that_is_nested_too_deeply(cli, value):
    assert "nested more than 32 deep" in cli("train", "cartpole-ppo", "--set", value).err


def test_a_recipe_that_holds_itself():
    recipe = {"env": {"id": "CartPole-v1"}}
    recipe["env"]["again"] = [recipe, recipe]
    with pytest.raises(UsageError, match=r"env\.again in the recipe is nested more than 32 deep"):
        rl_train.train(recipe)


def test_brackets_and_dots_in_text_are_not_nesting_and_a_long_recipe_reopens():
    Path("free.py").write_text("import toys\ndef Free(notes): return toys.SavedCounter()")
    notes = ["[{." * 100] * 5000
    rl_train.train({**TINY, "env": {"name": "free.py:Free", "notes": notes}}, out="run")
    assert Path("run/recipe.toml").stat().st_size > 10**6
    assert rl_train.resume("run", frames=300).frames == 384
    assert Path("run/checkpoints/000000000384/checkpoint.json").stat().st_size < 5000
