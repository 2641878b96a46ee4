"""Going on with a run is the same as never having stopped, and a refusal changes nothing."""

from pathlib import Path

import pytest
import torch
from gymnasium import spaces
from levels import LEVEL
from runs import RAW, TINY, assert_same_run, checkpoints, rows
from toys import Echo

import rl_train
from rl_core import Bounded, Categorical, NonFiniteError, UsageError
from rl_envs import TensorTask
from rl_train._runs import checkpoints as checkpoint_files


class Halving:
    def rl_iteration_end(self, run):
        run.components["loss"].entropy_coeff /= 2
        run.components["learner"].learning_rate *= 0.9
        run.components["estimator"].gamma *= 0.99


def test_options_that_a_hook_has_changed_stay_so():
    recipe = {**TINY, "frames": 512, "halving": Halving, "loss": {"entropy_coeff": 0.01}}
    whole = rl_train.train(recipe, out="whole")
    rl_train.train(recipe | {"frames": 128}, out="parts")
    rl_train.resume("parts", frames=256)
    resumed = rl_train.resume("parts", frames=512)
    assert resumed.components["loss"].entropy_coeff == 0.01 / 2 ** len(rows(whole))
    assert_same_run(whole, resumed)


def test_a_value_that_is_given_on_resuming_replaces_a_hooks():
    first = rl_train.train({**TINY, "halving": Halving}, out="run")
    with rl_train.Trainer.resume("run", overrides={"loss.entropy_coeff": 0.5}) as trainer:
        assert trainer.run.components["loss"].entropy_coeff == 0.5
        gammas = [run.components["estimator"].gamma for run in (first, trainer.run)]
        assert gammas[0] == gammas[1] < 0.99


class Climb(TensorTask):
    observation_spec, action_spec, max_episode_steps = Bounded(0, 1, 1), Categorical(2), 2

    def __init__(self):
        self.level = 1.0

    def harder(self):
        self.level += 1

    def reset(self, rng):
        return torch.zeros(1)

    def step(self, state, action, rng):
        return state, state + self.level, state > 0


def test_what_a_method_has_changed_in_a_tensor_env_is_kept():
    with rl_train.Trainer({**TINY, "env": {"name": "tensor", "id": Climb}}, out="run") as trainer:
        trainer.run.env_method("harder")
        assert trainer.step()["return_mean"] == 4
    assert rl_train.resume("run", frames=512).metrics["return_mean"] == 4


class Spoiling:
    def rl_batch_collected(self, run, batch):
        if run.frames > 100:
            batch["next", "reward"][:] = torch.nan


def test_a_refused_resume_leaves_the_weights_that_were_rescued_from_a_nan():
    with pytest.raises(NonFiniteError):
        rl_train.train({**TINY, "checkpoint_frames": 100, "spoiling": Spoiling}, out="run")
    before = sorted(Path("run").rglob("*"))
    with pytest.raises(UsageError, match="cannot change seed"):
        rl_train.resume("run", overrides={"seed": 5})
    assert sorted(Path("run").rglob("*")) == before


@pytest.mark.parametrize("eval_frames", [None, 12])
def test_the_best_checkpoint_is_the_best_in_the_present_env(eval_frames):
    settings = {"eval_frames": eval_frames, "checkpoint_frames": 1, "keep_checkpoints": 1}
    easy = rl_train.train(LEVEL | settings, overrides={"env.level": 9, "frames": 48}, out="run")
    rl_train.resume("run", frames=96, overrides={"env.level": 1})
    best = rl_train.load_policy("run", checkpoint="best").state_dict()
    later = [int(x.name) for x in checkpoints("run") if int(x.name) > easy.frames]
    torch.testing.assert_close(best, rl_train.load_policy("run", checkpoint=later[-1]).state_dict())
    assert len(checkpoints("run")) == len(later) + 1  # the easier env's best is kept too


def test_a_checkpoint_before_any_episode_ends_in_a_harder_env_has_no_score_from_the_easier():
    changes = {"collector.steps": 1, "checkpoint_frames": 1, "env.level": 9, "frames": 12}
    rl_train.train(LEVEL, overrides=changes, out="run")
    rl_train.resume("run", frames=36, overrides={"env.level": 1})
    assert checkpoint_files.named(Path("run"), "best")[0].summary("score") == 3


@pytest.mark.parametrize("change", [{"env.info_keys": ["time"]}, {"eval_env.info_keys": ["time"]}])
def test_logging_more_of_an_env_leaves_the_best_checkpoint_the_best(change):
    falling = {"schedule": {"env": {"level": [[0, 9], [48, 9], [49, 1]]}}, "checkpoint_frames": 1}
    rl_train.train(LEVEL | falling, out="run")
    rl_train.resume("run", frames=144, overrides=change)
    assert checkpoint_files.named(Path("run"), "best")[0].summary("score") == 27


def test_a_run_in_which_no_episode_has_ended_says_so_until_one_has(cli):
    short = ["--set", "frames=8", "--set", "collector.steps=1", "--set", "compile=false"]
    assert "No episode has ended" in cli("train", "levels:Level", "--out", "run", *short).out
    assert "No episode has ended" not in cli("resume", "run", "--frames", "32").out


def bounded(bound=1.0):
    return Echo(spaces.Box(-1, 1, (2,)), spaces.Box(-bound, bound, (1,)))


@pytest.mark.parametrize(
    "changes", [{"module.distribution": "tanh-normal"}, {"loss.name": "sac"}, {"loss.name": "td3"}]
)
def test_other_action_bounds_leave_a_policys_actions_as_they_were(changes, caplog):
    recipe = {"frames": 64, "env": {"id": bounded, "num_envs": 2}, "collector": {"steps": 8}}
    rl_train.train(recipe, out="run", overrides=RAW | changes)
    seen = torch.randn(9, 2)
    before = rl_train.load_policy("run")(seen)
    assert before.any()
    frozen = {"env.bound": 10.0, "learner.learning_rate": 0.0}
    rl_train.train(recipe, out="warm", overrides=changes | frozen | {"init_from": "run"})
    rl_train.resume("run", frames=96, overrides=frozen)
    assert caplog.text.count("bounds are now [-10.0] to [10.0]") == 2
    for run, checkpoint in (("run", 64), ("run", "last"), ("warm", "last")):
        torch.testing.assert_close(rl_train.load_policy(run, checkpoint=checkpoint)(seen), before)
