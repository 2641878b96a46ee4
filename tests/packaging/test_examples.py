"""The scripts in examples/ run as a user runs them, and do what they say."""

import ast
import importlib
import re
import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from runs import rows
from thorough import few

import rl_train

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.py"))
LONG = [x for x in EXAMPLES if x.stem in ("hindsight", "tensor_env")]
SHORT = [x for x in EXAMPLES if x not in LONG]
LEAST_RETURN = {
    "by_hand": 150,
    "conv_encoder": 0.8,
    "dual_clip_ppo": 150,
    "hindsight": -8.5,  # the best is about -6.5, and a policy that never solves it has -15
    "replay_sampler": 50,
    "rmsprop": 150,
}


@pytest.mark.parametrize("script", LONG, ids=lambda path: path.stem)
def test_a_long_one_runs_when_cut_short(script, graphs, monkeypatch):
    monkeypatch.setattr(rl_train, "train", partial(rl_train.train, overrides={"frames": 4000}))
    runpy.run_path(script, run_name="__main__")
    assert rows(min(Path("runs").iterdir()))[-1]["updates"]


@pytest.mark.parametrize("script", few(EXAMPLES, *SHORT), ids=lambda path: path.stem)
def test_it_runs_and_the_command_line_reopens_its_run(script, cli):
    result = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "warning" not in result.stderr.lower()
    last, run = result.stdout.splitlines()[-1], min(Path("runs").iterdir())
    if script.stem == "own_env":
        assert rows(run)[-1]["frames"] < 50_000
        assert rows(run)[-1]["wasted_steps"] < 0.5
    elif script.stem == "tensor_env":
        # Each once, though the wind changes in every batch.
        compiled = re.findall(r"Compiling ([\w ]+)", result.stderr)
        assert sorted(compiled) == ["acting and stepping", "the estimator", "the update"]
        assert rows(run)[-1]["length_mean"] < 15
    elif script.stem == "curiosity":
        unbroken, resumed = re.findall(r"\d\.\d+", last)
        assert unbroken == resumed
    else:
        assert ast.literal_eval(last)["return_mean"] > LEAST_RETURN[script.stem]
    assert cli("eval", run, "--episodes", 1).status == (2 if script.stem == "by_hand" else 0)


@pytest.mark.parametrize("script", EXAMPLES, ids=lambda path: path.stem)
def test_it_uses_only_public_names(script):
    for node in ast.walk(ast.parse(script.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("rl_"):
            assert {x.name for x in node.names} <= {*importlib.import_module(node.module).__all__}
        if isinstance(node, ast.Attribute | ast.FunctionDef):
            name = node.attr if isinstance(node, ast.Attribute) else node.name
            assert not re.fullmatch(r"_[a-z].*", name)
