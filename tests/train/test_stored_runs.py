"""Runs that earlier releases stored. Never regenerate one: add folders for each new format.

Each was trained by its release, in its own folder. `expected.json` is what that release's policy
answered, and `a-batch-later.safetensors` is where that release took the weights in one more batch.
"""

import json
import shutil
import tomllib
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tomli_w
import torch
from runs import rows
from safetensors.torch import load_file
from thorough import THOROUGH
from torch.testing import assert_close

import rl_train
from rl_core import UsageError
from rl_core.nn import _arrays
from rl_objectives import KLPENPPOLoss
from rl_train._learn.minibatches import Minibatches
from rl_train._runs import trust

STORED = sorted((Path(__file__).parent / "stored_runs").iterdir())
AFRESH = "this env's state was not saved, so its episodes start afresh"
WARNINGS = {
    "format-1-teams": [AFRESH],
    "format-1-roles": [AFRESH],
    "format-1-team-critics": [AFRESH],
    "format-1-team-mixers": [mock.ANY, AFRESH],  # a new run would be asked for the sides
    "format-1-adapter": [
        "version 0.1.0 began this run and replaced the model's adapter by a new one; a new run "
        "would train it"
    ],
    "format-2-sharded": ["the run had 2 ranks, so its episodes start afresh"],
}


@pytest.fixture(params=STORED, ids=lambda path: path.name)
def run(request, monkeypatch):
    folder = shutil.copytree(request.param, Path(request.param.name)).resolve()
    monkeypatch.chdir(folder)
    trust.grant(folder)
    return folder


def tensors(tree):
    if isinstance(tree, dict):
        return {key: tensors(value) for key, value in tree.items()}
    return torch.tensor(tree)


def test_its_policy_answers_as_it_did(run, cli, request):
    if not THOROUGH:
        request.getfixturevalue("no_charts")
    expected = tensors(json.loads((run / "expected.json").read_text()))
    if run.name == "format-1-teams":  # its release counted from 0, and the simulator from 10
        expected["observations"]["blue"]["observation"] += 10
    policy = rl_train.load_policy(run)
    if "logits" in expected:
        assert_close(policy.model(expected["tokens"]).logits, expected["logits"])
    else:
        actions = policy(expected["observations"])
        if isinstance(actions, tuple):
            actions = {"action": actions[0], "state": actions[1]}
        assert_close(actions, expected["actions"], atol=1e-5, rtol=1e-4)
    assert cli("eval", run, "--episodes", 1).status == cli("report", run).status == 0
    assert cli("export", run, "--out", "policy.pt2").status == 0


@pytest.fixture
def drawing_as_then(run, monkeypatch):
    """Up to 0.1.2, replay samples were drawn apart, minibatches of any size, actions by NumPy."""
    if run.name.startswith("format-4"):
        return

    def sampler(part, today=_arrays._sampler):
        rng, sample = np.random.default_rng(int(torch.randint(2**62, ()))), today(part)

        def normal(x):
            return x.copy_(torch.from_numpy(rng.standard_normal(x.shape, np.float32)))

        def uniform(x, low, high):
            return x.copy_(torch.from_numpy(np.exp(-np.exp(-rng.gumbel(size=x.shape)))))

        def from_numpy(output):
            with mock.patch.multiple(torch.Tensor, normal_=normal, uniform_=uniform):
                return sample(output)

        return sample and from_numpy

    def by_exponentials(dist):
        return (dist.scores - torch.empty_like(dist.scores).exponential_().log()).argmax(-1)

    monkeypatch.setattr(_arrays, "_sampler", sampler)
    monkeypatch.setattr("rl_core.nn.MaskedCategorical.sample", by_exponentials)
    monkeypatch.setattr("rl_offpolicy._learners.ReplayLearner._can_sample_ahead", lambda _: False)
    monkeypatch.setattr(Minibatches, "_common_size", lambda *_: None)


def test_it_resumes_whole_and_learns_what_its_release_would_have(run, caplog, drawing_as_then):
    before = rows(run)
    resumed = rl_train.resume(run, frames=before[-1]["frames"] + 1)
    warned = [x.getMessage() for x in caplog.records if x.levelname != "DEBUG"]
    assert warned == WARNINGS.get(run.name, [])
    assert rows(run)[:-1] == before
    weights = load_file(run / f"checkpoints/{resumed.frames:012}/weights.safetensors")
    expected = load_file(run / "a-batch-later.safetensors")
    for key in weights.keys() - expected.keys():  # the teams had shared one encoder of the state
        expected[key] = expected[key.replace("critic_network.red.", "critic_network.blue.")]
    assert_close(weights, expected, atol=2e-4, rtol=1e-3)


def test_a_stored_table_of_cross_play_is_reported():
    stored = shutil.copytree(Path(__file__).with_name("stored_runs") / "format-4-sides", "stored")
    _, trained = json.loads(Path(stored, "cross_play.json").read_text())["players"]
    page = rl_train.report(stored, "report.html").read_text()
    assert trained["name"] in page
    assert f">{trained['elo']:,.0f}<" in page


def test_a_new_run_takes_a_stored_ones_temperature():
    stored = shutil.copytree(Path(__file__).with_name("stored_runs") / "format-3-pieces", "stored")
    (saved,) = Path(stored).glob("checkpoints/0*/carried.safetensors")
    with rl_train.Trainer(f"{stored}/recipe.toml", overrides={"init_from": stored}) as trainer:
        log_alpha = trainer.run.components["loss"].log_alpha
        assert log_alpha == load_file(saved)["loss.log_alpha"] != 0


@pytest.mark.parametrize(
    ("name", "best", "distance"), [("format-1", 79 / 3, "smooth_l1"), ("format-2", 70 / 3, "l2")]
)
def test_a_stored_sweep_goes_on_with_its_defaults_and_repeats_nothing(name, best, distance):
    shutil.copytree(Path(__file__).with_name("stored_sweeps") / name, "sweep")
    recipe = {
        "frames": 32,
        "compile": False,
        "env": {"id": "CartPole-v1", "num_envs": 2},
        "module": {"hidden": [4]},
        "collector": {"steps": 8},
    }
    before = {x: x.stat().st_mtime_ns for x in Path("sweep").glob("run*/*")}
    grid = {"learner.learning_rate": [0.1, 0.001]}
    ranked = rl_train.sweep(recipe, "sweep", grid=grid, episodes=3, quiet=True)
    assert [x["score"] for x in ranked] == pytest.approx([best, 26 / 3])
    assert before == {x: x.stat().st_mtime_ns for x in before}
    grid["learner.learning_rate"].append(0.01)
    rl_train.sweep(recipe, "sweep", grid=grid, episodes=3, quiet=True)
    losses = [tomllib.loads(x.read_text())["loss"] for x in Path("sweep").glob("*/recipe.toml")]
    assert [x["loss_critic_type"] for x in losses] == [distance] * 3


def test_a_stored_run_goes_on_with_what_a_new_one_is_refused_for(caplog):
    run = shutil.copytree(Path(__file__).with_name("stored_runs") / "format-1", Path("stored"))

    class Idle(KLPENPPOLoss):
        def forward(self, td):
            return super().forward(td).set("loss_idle", torch.ones(()))

    shutil.rmtree(run / "checkpoints")  # so that its loss may change
    assert rl_train.resume(run, overrides={"loss.name": Idle}).frames
    assert caplog.text.count("'loss_idle' has no gradient") == 1
    with pytest.raises(UsageError, match="'loss_idle' has no gradient"):
        rl_train.train(run / "recipe.toml", overrides={"loss.name": Idle})


def test_the_word_none_in_a_stored_recipe_means_what_it_did():
    run = shutil.copytree(Path(__file__).with_name("stored_runs") / "format-1", Path("stored"))
    recipe = tomllib.loads((run / "recipe.toml").read_text())
    recipe["noted"] = {"name": "noting.py:Noted", "noise": "none"}
    (run / "recipe.toml").write_text(tomli_w.dumps(recipe))
    Path("noting.py").write_text(
        "class Noted:\n def __init__(self, noise): self.noise = noise\n def rl_run_start(self): ..."
    )
    with rl_train.Trainer.resume(run, trust=True) as old, rl_train.Trainer(recipe) as new:
        assert [x.run.components["noted"].noise for x in (old, new)] == [None, "none"]
