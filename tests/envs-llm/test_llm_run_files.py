"""A fine-tuning run keeps to its own prompts and reward, and leaves its model or says why not."""

from pathlib import Path

import pytest
from llm_models import save_tiny

import rl_train
from rl_core import UsageError, WriteError

RECIPE = """
frames = 1

[env]
name = "prompts"
prompts = "prompts.txt"
reward = "rewards.py:score"
max_new_tokens = 1
num_envs = {num_envs}

[module]
model = "tiny"

[collector]
samples = 2
"""
REWARDS = """
def score(prompt):
    with open("scored.txt", "a") as file:
        print(prompt, file=file)
    return {pay}
"""
PROMPTS = [f"{x} {y} {z}" for x in "abcde" for y in "abcde" for z in "abc"]


def project(name, prompts, pay=1, num_envs=2):
    folder = Path(name)
    save_tiny(folder / "tiny")
    (folder / "prompts.txt").write_text("\n".join(prompts))
    (folder / "rewards.py").write_text(REWARDS.format(pay=pay))
    (folder / "recipe.toml").write_text(RECIPE.format(num_envs=num_envs))
    return folder / "recipe.toml"


def scored():
    """The prompts that the reward has seen since the last call."""
    prompts = set(Path("scored.txt").read_text().splitlines())
    Path("scored.txt").unlink()
    return prompts


def test_prompts_that_are_added_move_none_across_the_holdout(caplog):
    rl_train.train(project("a", PROMPTS[:50], num_envs=70), out="run")
    trained = scored()
    assert len(trained) == 45
    Path("a/prompts.txt").write_text("\n".join(PROMPTS[:70]))
    rl_train.evaluate("run", episodes=70)
    held = scored()
    assert held & {*PROMPTS[:50]} == {*PROMPTS[:50]} - trained
    assert "prompts.txt has changed since this checkpoint" in caplog.text
    rl_train.resume("run", frames=150)
    assert scored() == {*PROMPTS[:70]} - held


def test_the_share_that_is_held_out_cannot_change():
    rl_train.train(project("a", PROMPTS), out="run")
    with pytest.raises(UsageError, match=r"env\.holdout cannot become 0\.5"):
        rl_train.resume("run", overrides={"env.holdout": 0.5})


def test_another_projects_prompts_and_reward_are_never_used(monkeypatch):
    project("a", PROMPTS[:30], pay=10), project("b", PROMPTS[30:], pay=-50)
    monkeypatch.chdir("b")
    assert rl_train.train("../a/recipe.toml", out="../a/run").metrics["return_mean"] == 10
    assert rl_train.evaluate("../a/run", episodes=4)["return_mean"] == 10
    assert scored() <= {*PROMPTS[:30]}


def test_a_folder_in_the_models_place_is_an_error_and_resume_saves_the_model(cli):
    class Obstruct:
        def rl_iteration_end(self, run):
            (run.directory / "model/notes").mkdir(parents=True)

    with pytest.raises(WriteError, match=r"cannot write .*model"):
        rl_train.train(project("a", PROMPTS), out="run", hooks=[Obstruct()])
    assert cli("resume", "run").status == 2
    Path("run/model/notes").rmdir()
    assert cli("resume", "run").status == 0
    assert Path("run/model/config.json").exists()


def test_a_new_run_overwrites_no_model(cli):
    save_tiny("run/model")
    before = Path("run/model/model.safetensors").read_bytes()
    result = cli("train", project("a", PROMPTS), "--out", "run")
    assert (result.status, Path("run/model/model.safetensors").read_bytes()) == (2, before)
    assert "would overwrite" in result.err
