"""The table `[schedule]`, and `stop_return`."""

import math
from pathlib import Path

import pytest
import runs
import torch
from levels import LEVEL
from runs import TINY_DQN, assert_same_run, rows, weights

import rl_train
from rl_core import UsageError
from rl_core.nn import ActorCritic, MaskedCategorical

KEY = "schedule.loss.entropy_coeff"
# With no filler steps, its four batches start at exact quarters.
TINY = runs.TINY | {"env": runs.TINY["env"] | {"vectorization_mode": "sync"}}


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ({"end": 0}, [0.01, 0.0075, 0.005, 0.0025]),
        ({"start": 1, "end": 0.5, "end_fraction": 0.5}, [1, 0.75, 0.5, 0.5]),
        (
            {"start": 1, "end": 0, "shape": "cosine"},
            [1, 0.5 + math.sqrt(2) / 4, 0.5, 0.5 - math.sqrt(2) / 4],
        ),
        ({"start": 16, "end": 1, "shape": "exponential"}, [16, 8, 4, 2]),
        ({"start": 1, "warmup_ratio": 0.5}, [0, 0.5, 1, 1]),
        ({"start": 1, "end": 0, "warmup_ratio": 0.5}, [0, 0.5, 1, 0.5]),
        ([[64, 1], [192, 0]], [1, 1, 0.5, 0]),
        ([[128, 1], [128, 2]], [1, 1, 2, 2]),
        (lambda progress: 1 + progress, [1, 1.25, 1.5, 1.75]),
    ],
)
def test_the_loss_uses_the_scheduled_values(form, expected):
    logged = rows(rl_train.train(TINY, overrides={KEY: form}))
    assert [row["schedule/loss.entropy_coeff"] for row in logged] == pytest.approx(expected)
    used = [-row.get("loss_entropy", 0) / row["entropy"] for row in logged]
    assert used == pytest.approx(expected, rel=1e-4)


SCHEDULED = """
frames = 256
compile = false
env = { id = "CartPole-v1", num_envs = 4, vectorization_mode = "sync" }
module = { hidden = [8] }
collector = { steps = 16 }
learner = { epochs = 4, minibatch_size = 32, learning_rate = 0.02 }

[schedule]
learner.learning_rate = { end = 0.0, warmup_ratio = 0.25 }
loss.clip_epsilon = { start = 0.02, end = 0.001 }
"estimator.gamma" = [[0, 0.5], [256, 0.99]]
"""


def test_it_equals_setting_them_by_hand_and_holds_across_a_resume_and_compiled(graphs):
    Path("recipe.toml").write_text(SCHEDULED)
    run = rl_train.train("recipe.toml", out="whole")
    rates = [0, 0.02, 0.02 * 2 / 3, 0.02 / 3]
    assert [row["learning_rate"] for row in rows(run)] == pytest.approx(rates)
    with rl_train.Trainer(TINY, out="by hand") as trainer:
        parts = trainer.run.components
        for step, rate in enumerate(rates):
            parts["learner"].learning_rate = rate
            parts["loss"].clip_epsilon = 0.02 - 0.019 * step / 4
            parts["estimator"].gamma = 0.5 + 0.49 * step / 4
            trainer.step()
    torch.testing.assert_close(weights("by hand"), weights(run))
    with rl_train.Trainer("recipe.toml", out="parts") as trainer:
        trainer.step(), trainer.step()
    rl_train.resume("parts")
    assert_same_run("whole", "parts")
    rl_train.train("recipe.toml", out="compiled", overrides={"compile": True})
    torch.testing.assert_close(weights("compiled"), weights(run), atol=1e-4, rtol=1e-3)
    assert 0 < len(graphs) <= 3  # and not one for each value


def test_off_policy_teams_and_envs_in_workers_follow_it():
    run = rl_train.train(TINY_DQN, overrides={"schedule.learner.learning_rate": {"end": 0.0}})
    learnt = [row for row in rows(run) if row.get("updates")]
    assert all(
        x["learning_rate"] == pytest.approx(x["schedule/learner.learning_rate"]) for x in learnt
    )
    assert learnt[-1]["learning_rate"] < 0.001
    teams = {"frames": 32, "env": {"name": "pettingzoo", "id": "toy_teams:Skirmish", "num_envs": 2}}
    run = rl_train.train(teams, overrides={"collector.steps": 8, KEY: {"start": 1, "end": 0}})
    for team in ("red", "blue"):
        assert run.metrics[f"{team}/loss_entropy"] == pytest.approx(
            -0.5 * run.metrics[f"{team}/entropy"]
        )
    changes = {"env.num_workers": 2, "schedule.env.level": {"start": 1, "end": 6}}
    run = rl_train.train(LEVEL, overrides=changes)
    assert [row["return_mean"] / 3 for row in rows(run)] == [1, 2, 4, 5]  # whole, as its ends are


def test_an_env_has_its_own_value_again_once_its_schedule_is_gone():
    rl_train.train(LEVEL, out="run", overrides={"schedule.env.level": {"start": 5, "end": 9}})
    run = rl_train.resume("run", frames=120, overrides={"schedule.env.level": "none"})
    assert run.metrics["return_mean"] == 3


def test_a_schedule_can_change_or_end_on_a_resume():
    rl_train.train(TINY, out="run", overrides={KEY: {"start": 1, "end": 0}})
    run = rl_train.resume("run", frames=320, overrides={f"{KEY}.end": 0.5})
    assert run.metrics["schedule/loss.entropy_coeff"] == pytest.approx(0.6)
    run = rl_train.resume("run", frames=384, overrides={KEY: "none"})
    assert run.metrics["loss_entropy"] == pytest.approx(-0.01 * run.metrics["entropy"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"schedule.loss.entropy_coef": {"end": 0}}, "no such option.*entropy_coeff"),
        ({"schedule.los.entropy_coeff": {"end": 0}}, r"no table \[los\].*loss"),
        ({"schedule.optimizer.eps": {"end": 0}}, "schedule.learner.learning_rate"),
        ({"schedule.learner.epochs": {"end": 1}}, "only a coefficient"),
        ({"schedule.end": 0}, "needs a table's name"),
        ({KEY: 0.1}, "should be a table such as"),
        ({KEY: {"start": 1}}, "needs an end"),
        ({KEY: {"ende": 1}}, "ende"),
        ({KEY: {"end": 0, "shape": "exponential"}}, "an exponential cannot"),
        ({KEY: [[9, 1], [3, 0]]}, "must rise"),
        ({KEY: [[0, 1], [0.5, 0]]}, "not with a share"),
        ({KEY: {"start": 1, "end": 0}, "loss.entropy_coeff": 0.5}, "would have no effect"),
        ({"learner.learning_rate": lambda progress: 1}, "goes in schedule.learner.learning_rate"),
        ({KEY: lambda: 1}, "must take one argument"),
        ({"schedule.estimator.gamma": {"end": 2}}, "schedule.estimator.gamma"),
        ({"schedule.env.nothing": {"start": 0, "end": 1}}, "has no 'nothing'"),
        (
            {"schedule.learner.learning_rate": {"end": 0}, "optimizer.schedule": "linear"},
            "multiplied by the optimiser's own",
        ),
    ],
)
def test_a_schedule_that_could_not_act_is_refused(changes, message):
    with pytest.raises(UsageError, match=message):
        rl_train.train(TINY, out="run", overrides=changes)
    assert not Path("run").exists()


RISING = LEVEL | {"frames": 240, "schedule": {"env": {"level": {"start": 0, "end": 10}}}}


def test_a_run_stops_once_enough_episodes_reach_its_return():
    # Each batch has 8 episodes, which return 0, 3, 6 and so on. The last 16 first reach 6 at 7.5.
    run = rl_train.train(RISING, out="run", overrides={"stop_return": 6, "eval_episodes": 16})
    assert [row["return_mean"] for row in rows(run)] == [0, 3, 6, 9]
    assert rl_train.resume("run").frames == 96
    assert rl_train.resume("run", overrides={"stop_return": 10}).frames == 120
    assert rl_train.resume("run", overrides={"stop_return": "none"}).frames == 240


@pytest.mark.parametrize("eval_frames", [None, 24])
def test_a_return_that_was_reached_in_another_env_does_not_stop_a_resumed_run(eval_frames):
    changes = {"env.level": 9, "stop_return": 20, "eval_episodes": 4, "eval_frames": eval_frames}
    assert rl_train.train(LEVEL, out="run", overrides=changes).frames == 24
    assert rl_train.resume("run", overrides={"env.level": 1}).frames == LEVEL["frames"]


def test_too_few_episodes_do_not_stop_a_run():
    assert rl_train.train(RISING, overrides={"stop_return": 0, "eval_episodes": 17}).frames == 72


def test_with_evaluation_it_goes_by_that():
    changes = {"stop_return": 6, "eval_frames": 72}
    assert rl_train.train(RISING, overrides=changes).frames == 240
    assert rl_train.train(RISING, overrides=changes | {"eval_env.level": 2}).frames == 72


class Leaning(ActorCritic):
    def __init__(self, observation_spec, action_spec, lean: float = -50.0):
        super().__init__(observation_spec, action_spec)
        self.lean = lean

    def get_dist(self, td):
        return MaskedCategorical(super().get_dist(td).logits + torch.tensor([0, self.lean]))


def test_a_loaded_policy_has_the_scheduled_values_of_its_checkpoint():
    recipe = TINY | {"module": {"name": Leaning}, "checkpoint_frames": 64, "keep_checkpoints": 9}
    run = rl_train.train(recipe, overrides={"schedule.module.lean": lambda x: 200 * x - 50})
    observations = torch.randn(20, 4)
    for checkpoint, lean, action in ((64, -50, 0), ("last", 100, 1)):
        policy = rl_train.load_policy(run, checkpoint=checkpoint)
        assert policy.module.lean == lean
        assert policy(observations).tolist() == [action] * 20
    rl_train.resume(run, frames=320, overrides={"schedule.module.lean": "none"})
    assert rl_train.load_policy(run).module.lean == -50
