"""Stepping a run by hand."""

import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from runs import TINY, TINY_DQN, assert_same_run, checkpoints, rows, untimed

import rl_train
from rl_core import UsageError
from rl_train import Trainer

STATEFUL = {"module.normalize_observations": True, "optimizer.schedule": "linear"}


@pytest.mark.parametrize(
    ("recipe", "changes"),
    [
        (TINY, {"loss.name": "ppo-kl", "learner.reward_scale": "running", "eval_frames": 100}),
        (TINY, {"module.name": "recurrent"}),
        (TINY, {"collector.name": "sync", "collector.steps": 8}),
        (TINY, {"optimizer.name": "torch.optim:RMSprop", "optimizer.momentum": 0.9}),
        (TINY_DQN, {"sampler.name": "prioritized"}),
    ],
    ids=["ppo", "recurrent", "workers", "rmsprop", "dqn"],
)
def test_stepping_leaving_and_resuming_gives_the_metrics_of_one_train(recipe, changes):
    changes = changes | STATEFUL
    rl_train.train(recipe, out="whole", overrides=changes)
    with Trainer(recipe, out="parts", overrides=changes) as trainer:
        stepped = [trainer.step()]
    assert int(checkpoints("parts")[-1].name) == trainer.run.frames == stepped[0]["frames"]
    with Trainer.resume("parts") as trainer:
        torch.rand(3), np.random.rand(), random.random()  # the caller's own draws disturb nothing
        stepped.append(trainer.step())
        torch.manual_seed(5)
        stepped.append(trainer.step())
    rl_train.resume("parts")
    assert_same_run("parts", "whole")
    assert stepped == rows("parts")[:3]


def test_trainers_that_take_turns_each_repeat_their_own_run():
    with Trainer(TINY, out="a", seed=1) as one, Trainer(TINY, out="b", seed=2) as other:
        while not (one.done and other.done):
            for trainer in (x for x in (one, other) if not x.done):
                trainer.step()
    assert untimed("a") == untimed(rl_train.train(TINY, seed=1))
    assert untimed("b") == untimed(rl_train.train(TINY, seed=2))


def test_without_a_block_save_and_close_do_its_work():
    trainer = Trainer({**TINY, "env": {"name": "toys:SavedCounter"}}, out="run")
    trainer.step()
    assert not Path("run/checkpoints").exists()
    trainer.save()
    assert rl_train.evaluate(trainer.run, episodes=2)["length_mean"] == 3
    with pytest.raises(UsageError, match="another process is writing"):
        rl_train.resume("run")
    trainer.step()
    trainer.close()
    trainer.close()
    assert [int(x.name) for x in checkpoints("run")] == [128, 256]
    assert all(env.closed for env in trainer.run.components["env"].envs)
    with pytest.raises(UsageError, match="is closed"):
        trainer.step()
    with pytest.raises(UsageError, match="the run is over"):
        trainer.run.log("late", 1)


def test_a_finished_run_takes_no_further_step():
    with Trainer(TINY, overrides={"frames": 10}) as trainer:
        trainer.step()
        with pytest.raises(UsageError, match="has all its frames"):
            trainer.step()  # where a schedule would be at a rate of 0


def test_an_error_in_the_callers_code_still_leaves_a_checkpoint():
    def work():
        with Trainer(TINY, out="run") as trainer:
            trainer.step()
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        work()
    assert len(checkpoints("run")) == 1
    rl_train.resume("run")
    assert_same_run("run", rl_train.train(TINY))


@pytest.mark.parametrize("steps_after", [0, 5])
def test_a_signal_between_steps_is_neither_lost_nor_early(steps_after):
    def work():
        with Trainer(TINY, out="run") as trainer:
            trainer.step()
            os.kill(os.getpid(), signal.SIGTERM)
            for _ in range(steps_after):
                trainer.step()

    with pytest.raises(SystemExit, match="143"):
        work()
    assert len(rows("run")) == 1 + bool(steps_after)
    assert int(checkpoints("run")[-1].name) == rows("run")[-1]["frames"]


@pytest.mark.parametrize("killed", [False, True])
def test_weights_that_are_changed_after_a_batchs_checkpoint_are_saved_over_it(killed):
    with Trainer(TINY, out="run", overrides={"checkpoint_frames": 1}) as trainer:
        trainer.step()
        torch.nn.init.constant_(trainer.run.components["module"].actor_network.network[0].bias, 7)
    (only,) = checkpoints("run")
    if killed:  # between the old one's removal and the new one's taking its name
        only.rename(only.with_suffix(".new"))
    with Trainer.resume("run") as trainer:
        assert trainer.run.components["module"].actor_network.network[0].bias.tolist() == [7] * 8


def test_the_untrained_policy_can_be_saved_evaluated_and_resumed():
    with Trainer(TINY, out="run") as trainer:
        trainer.save()
    assert rl_train.evaluate("run", checkpoint=0, episodes=1)["episodes"] == 1
    assert_same_run(rl_train.resume("run"), rl_train.train(TINY))


@pytest.mark.parametrize("recipe", [TINY, TINY_DQN], ids=["ppo", "dqn"])
def test_the_learners_rate_can_be_changed(recipe):
    with Trainer(recipe) as trainer:
        trainer.run.components["learner"].learning_rate = 0.02
        while not trainer.done:
            trainer.step()
    assert_same_run(trainer.run, rl_train.train(recipe, overrides={"learner.learning_rate": 0.02}))


def test_a_hook_that_saves_in_the_middle_of_a_step_saves_the_runs_random_state():
    class Saver:
        def rl_iteration_end(self):
            trainer.save()
            shutil.copytree("run", "copy", dirs_exist_ok=True)

    with Trainer(TINY, out="run", hooks=[Saver()]) as trainer:
        trainer.step()
        shutil.move("copy", "first")
        expected = trainer.step()
    with Trainer.resume("first") as resumed:
        assert resumed.step()["loss_objective"] == expected["loss_objective"]


def test_a_trainer_that_is_left_open_ends_its_program_quietly():
    script = f"""
import rl_train, torch
torch.trainer = rl_train.Trainer({TINY!r}, quiet=True)  # where it outlives most modules
torch.trainer.step()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    ours, _, _ = result.stderr.partition("nanobind: leaked")  # Triton's, with a torch for GPUs
    assert (result.returncode, ours) == (0, "")
