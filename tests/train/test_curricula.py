"""Changing the training envs, and evaluating in another."""

import json
import threading

import pytest
import torch
from levels import ARRANGEMENTS, LEVEL, Keep
from runs import TINY, assert_same_run, rows

import rl_train
from rl_core import UsageError


def levels(batch):
    return set(batch["next", "reward"].flatten().tolist())


@pytest.mark.parametrize("name", ARRANGEMENTS)
def test_a_change_reaches_every_training_env_and_none_of_evaluation(name, graphs):
    keep, changes = Keep(), ARRANGEMENTS[name] | {"frames": 10**6, "eval_frames": 24}
    in_flight = 3 if name == "async" else 0

    def next_levels():
        for _ in range(1 + in_flight):
            trainer.step()
        seen = levels(keep.batches[-1])
        trainer.step()
        return seen | levels(keep.batches[-1])

    with rl_train.Trainer(LEVEL, overrides=changes, hooks=[keep]) as trainer:
        run = trainer.run
        assert next_levels() == {1}
        run.set_env_attr("level", 5.0)
        assert next_levels() == {5}
        results = run.env_method("raise_level", by=2)
        shared = {"tensor": 1, "tensor, compiled": 1, "tensor, in workers": 2, "async": 8}
        assert results == [7] * shared.get(name, 4)
        with pytest.raises(UsageError, match="has no 'levle'"):
            run.set_env_attr("levle", 1)
        if name != "gymnasium's processes":  # which Gymnasium closes after an error
            with pytest.raises((TypeError, UsageError), match="unexpected keyword"):
                run.env_method("raise_level", to=2)
        assert next_levels() == {7}
    assert run.metrics["eval/return_mean"] == 3
    with pytest.raises(UsageError, match="the run is over"):
        run.set_env_attr("level", 1)


def test_teams_are_reached():
    env = {"name": "pettingzoo", "id": "levels:LevelSkirmish", "num_envs": 2, "num_workers": 2}
    with rl_train.Trainer({"frames": 99, "env": env, "collector": {"steps": 4}}) as trainer:
        trainer.run.set_env_attr("level", 3)
        assert trainer.step()["blue/return_mean"] == 12
    env = {"name": "vmas", "scenario": "balance", "num_envs": 2}
    with rl_train.Trainer({"frames": 99, "env": env, "collector": {"steps": 4}}) as trainer:
        trainer.run.set_env_attr("max_steps", 2)
        assert trainer.step()["length_mean"] == 2
        assert len(trainer.run.env_method("done")[0]) == 2


def test_gymnasiums_own_vector_env_is_reached():
    with rl_train.Trainer(TINY) as trainer:
        trainer.run.set_env_attr("x_threshold", 0.0)
        assert trainer.step()["length_mean"] == 1


def test_envs_do_not_share_a_value_and_one_that_cannot_be_saved_is_refused():
    with rl_train.Trainer(LEVEL) as trainer:
        trainer.run.set_env_attr("level", torch.ones(()))
        assert trainer.run.env_method("raise_level") == [2] * 4
        with pytest.raises(UsageError, match="cannot be pickled"):
            trainer.run.set_env_attr("level", threading.Lock())
        with pytest.raises(UsageError, match="is not a method"):
            trainer.run.env_method("level")


class Harder:
    def rl_iteration_end(self, run):
        if run.frames == 24:
            run.set_env_attr("level", 4.0)


@pytest.mark.parametrize("name", ["copies", "gymnasium's processes", "sync", "tensor"])
def test_a_resumed_run_keeps_what_was_set(name):
    changes = ARRANGEMENTS[name] | {"frames": 48}
    rl_train.train(LEVEL, out="run", overrides=changes, hooks=[Harder()])
    rl_train.resume("run", frames=96, hooks=[])
    assert [row["return_mean"] for row in rows("run")] == [3, 12, 12, 12]
    rl_train.resume("run", frames=120, overrides={"env.level": 2.0})
    assert rows("run")[-1]["return_mean"] == 6


def test_a_collector_that_makes_envs_and_cannot_reach_them_is_named():
    def own(make_env, module):
        return rl_train.Collector(make_env(), module, steps=6)

    with rl_train.Trainer(LEVEL | {"collector": own}) as trainer:  # noqa: SIM117
        with pytest.raises(UsageError, match="makes envs of its own"):
            trainer.run.set_env_attr("level", 2)


def test_evaluation_has_its_own_table_which_follows_the_env(cli):
    recipe = LEVEL | {"eval_frames": 48, "eval_env": {"level": 10}}
    run = rl_train.train(recipe, out="run", overrides={"env.info_keys": ["time"]})
    rl_train.train(LEVEL, out="plain", overrides={"env.info_keys": ["time"]})
    assert [run.metrics[x] for x in ("return_mean", "eval/return_mean", "eval/info/time")] == [
        3,
        30,
        3,
    ]
    assert [x["entropy"] for x in rows("run")] == [x["entropy"] for x in rows("plain")]
    assert run.recipe["eval_env"] == {"level": 10}

    def evaluated(*arguments):
        return json.loads(cli("eval", *arguments, "--episodes", 2, "--json").out)["return_mean"]

    assert evaluated("run") == 30
    assert (
        evaluated("run", "--set", "env.level=2") == evaluated("plain", "--set", "env.level=2") == 6
    )
    assert evaluated("run", "--set", "eval_env.level=3") == 9
    assert (
        rl_train.resume("run", frames=144, overrides={"eval_env.level": 20}).metrics[
            "eval/return_mean"
        ]
        == 60
    )


def test_a_run_with_an_evaluation_env_resumes_exactly():
    recipe = TINY | {"eval_frames": 64, "eval_env": {"max_episode_steps": 3}}
    assert rl_train.train(recipe, out="whole").metrics["eval/length_mean"] == 3
    rl_train.train(recipe | {"frames": 128}, out="parts")
    rl_train.resume("parts", frames=256)
    assert_same_run("whole", "parts")


def test_an_evaluation_that_cannot_work_is_refused_before_training(cli):
    with pytest.raises(UsageError, match=r"'observation' was of shape \[2\].* is of shape \[3\]"):
        rl_train.train(LEVEL | {"eval_env": {"width": 3}}, out="run")
    with pytest.raises(UsageError, match="levle"):
        rl_train.train(LEVEL | {"eval_env": {"levle": 3}}, out="run")
    rl_train.train(LEVEL, out="run")
    assert "does not fit" in cli("eval", "run", "--set", "env.width=3").err
    assert "would change nothing" in cli("eval", "run", "--set", "loss.clip_epsilon=1").err
    assert "cannot change" in cli("eval", "run", "--set", "module.activation=relu").err


def test_stochastic_evaluation_samples_as_the_policy_does(cli):
    run = rl_train.train(LEVEL, out="run", overrides={"env.info_keys": ["is_success"]})
    assert rl_train.evaluate(run)["info/is_success"] in (0, 1)
    sampled = json.loads(cli("eval", "run", "--stochastic", "--episodes", 400, "--json").out)
    assert sampled["info/is_success"] == pytest.approx(0.5, abs=0.1)
    assert sampled == rl_train.evaluate(run, stochastic=True, episodes=400)
