import json
import os
import pty
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
import tomli_w
import torch
import toys
from runs import TINY, rows, untimed

import rl_train


def test_train_then_eval_from_the_command_line(cli):
    Path("tiny.toml").write_text(tomli_w.dumps(TINY))
    result = cli("train", "tiny.toml", "--out", "my run", "--set", "learner.epochs=2")
    assert result.status == 0
    assert result.out.count("The run is in my run\nNext:\n  rl-core eval 'my run'\n")
    assert "frames/s" in result.err
    assert "\x1b" not in result.err
    log = rows(Path("my run"))
    assert log[-2]["frames"] < 256 <= log[-1]["frames"]
    assert {"seconds", "return_mean", "loss_objective", "clip_fraction"} <= log[-1].keys()
    assert "torch" in json.loads(Path("my run/run.json").read_text())["versions"]
    scores = json.loads(cli("eval", "my run", "--episodes", 23, "--json").out)
    assert scores["episodes"] == 23
    assert scores["return_mean"] == scores["length_mean"] > 7
    assert cli("eval", "my run", "--episodes", 23).out.split()[:2] == [
        "return_mean",
        f"{scores['return_mean']:g}",
    ]


def test_a_terminal_gets_a_live_bar():
    reader, writer = pty.openpty()
    command = [sys.executable, "-m", "rl_core", "train", "cartpole-ppo", "--set", "frames=2000"]
    subprocess.run(command, stderr=writer, check=True, env={**os.environ, "TERM": "xterm"})
    screen = os.read(reader, 100_000).decode()
    assert all(text in screen for text in ("━", "/2,000 frames", "return", "frames/s"))


@pytest.mark.parametrize("id", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1", "Blackjack-v1"])
def test_the_same_seed_gives_the_same_metrics(id):
    overrides = {
        "env.id": id,
        "module.normalize_observations": True,
        "learner.reward_scale": "running",
    }
    first, again, other = (
        untimed(rl_train.train(TINY, seed=seed, overrides=overrides).directory)
        for seed in (1, 1, 2)
    )
    assert first == again != other


def test_a_folder_that_holds_a_run_or_its_files_is_refused(cli):
    rl_train.train(TINY, out="taken")
    before = rows(Path("taken"))
    assert "already holds a run" in cli("train", "cartpole-ppo", "--out", "taken").err
    assert rows(Path("taken")) == before
    Path("recipe.toml").write_text("# mine")
    assert "would overwrite recipe.toml" in cli("train", "cartpole-ppo", "--out", ".").err
    assert "is a file" in cli("train", "cartpole-ppo", "--out", "recipe.toml").err
    assert "cannot start a run" in cli("train", "cartpole-ppo", "--out", "recipe.toml/x").err


def test_hooks_hear_the_run(install):
    source = """
        heard = []
        @hookimpl
        def rl_run_start(run): heard.append(("start", run.frames, run.directory.is_dir()))
        @hookimpl
        def rl_iteration_end(run, metrics): heard.append(dict(metrics))
        @hookimpl
        def rl_run_end(run): heard.append(("end", run.frames))
    """
    install("listener", source)
    run = rl_train.train(TINY)
    assert sys.modules["listener"].heard == [
        ("start", 0, True),
        *rows(run.directory),
        ("end", run.frames),
    ]


def test_a_module_beside_the_recipe_is_found_by_train_and_by_eval(tmp_path, monkeypatch):
    Path("project").mkdir()
    source = "import gymnasium\ngymnasium.register('Beside-v0', 'toys:GymCounter')"
    Path("project/beside.py").write_text(source)
    Path("project/r.toml").write_text(tomli_w.dumps({**TINY, "env": {"id": "beside:Beside-v0"}}))
    rl_train.train("project/r.toml", out=tmp_path / "run")
    command = [sys.executable, "-m", "rl_core", "eval", tmp_path / "run", "--json"]
    env = {**os.environ, "PYTHONPATH": str(Path(toys.__file__).parent)}
    result = subprocess.run(command, capture_output=True, check=True, cwd="/", env=env)
    assert json.loads(result.stdout)["length_mean"] == 3


def test_eval_cuts_endless_episodes_with_a_warning(caplog):
    run = rl_train.train({**TINY, "env": {"id": "toys:GymCounter-v0", "length": -1}})
    assert rl_train.evaluate(run, episodes=2, max_steps=30)["length_mean"] == 30
    assert "2 of 2 episodes were cut after 30 steps" in caplog.text


def test_eval_of_what_is_not_a_run(cli):
    run = rl_train.train(TINY)
    assert f"Did you mean {run.directory}?" in cli("eval", "runs").err
    assert "episodes = 0" in cli("eval", run.directory, "--episodes", 0).err
    (run.directory / "run.json").write_text('{"format": 99}')
    assert "has format 99" in cli("eval", run.directory).err


def test_a_run_that_ends_before_its_first_update_says_so(cli):
    assert "no update yet" in cli("train", "cartpole-dqn", "--set", "frames=8").out


def test_a_table_and_a_key_in_it_can_be_set_together():
    changes = {"optimizer": {"eps": 0.1}, "optimizer.schedule": "linear", "frames": 1}
    recipe = rl_train.train("cartpole-ppo", overrides=changes).recipe["optimizer"]
    assert (recipe["eps"], recipe["schedule"]) == (0.1, "linear")


def test_a_long_run_holds_no_more_than_a_short_one():
    changes = {"env.vectorization_mode": "sync", "logger.name": "toys:Census", "frames": 6400}
    tracemalloc.start()
    try:
        early, late = rl_train.train(TINY, overrides=changes).components["logger"].sizes
    finally:
        tracemalloc.stop()
    assert late - early < 90 * 100  # a kept row of metrics would be over 1,000 bytes


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_training_on_a_gpu():
    run = rl_train.train("cartpole-ppo", overrides={"device": "cuda", "frames": 40_000})
    assert rl_train.evaluate(run)["return_mean"] > 200
