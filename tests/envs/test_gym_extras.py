"""Action masks, wrappers, MuJoCo and Atari."""

import sys
from pathlib import Path

import gymnasium
import masked
import numpy as np
import pytest
import torch
from runs import TINY

import rl_train
from rl_core import UsageError, rollout
from rl_core.testing import check_env
from rl_envs import GymEnv, GymWrapper


@pytest.mark.parametrize("place", ["InInfo", "InMethod", "InObservation"])
@pytest.mark.parametrize(("rows", "mode"), [(None, None), (3, None), (2, "async")])
def test_a_mask_is_found_and_follows_its_row_through_resets(place, rows, mode):
    env = GymEnv(f"masked:{place}", num_envs=rows, vectorization_mode=mode)
    env.set_seed(0)
    steps = rollout(env, 40, break_when_any_done=False)
    for td in (steps, steps["next"]):
        assert torch.equal(td["action_mask"], td["observation"].unsqueeze(-1) != torch.arange(4))
    assert steps["next", "done"].any()
    check_env(env, steps=10)
    env.close()


@pytest.mark.parametrize("joined", [False, True])
def test_masks_of_unequal_choices_are_padded(joined):
    steps = rollout(
        GymEnv("masked:TwoChoices", num_envs=2, joined=joined), 9, break_when_any_done=False
    )
    assert (steps["action_mask"][..., 0, :] == torch.tensor([False, True, False, False])).all()
    assert (steps["action"][..., 0] == 1).all()


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_masks_under_autoreset(mode):
    vector = gymnasium.vector.SyncVectorEnv([masked.InInfo] * 3, autoreset_mode=mode)
    steps = rollout(GymWrapper(vector, action_mask=True), 40, break_when_any_done=False)
    assert torch.equal(steps["action_mask"], steps["observation"].unsqueeze(-1) != torch.arange(4))


def test_training_evaluation_and_the_loaded_policy_keep_to_the_mask():
    recipe = {**TINY, "env": {"id": "masked:InObservation"}}
    run = rl_train.train(recipe, quiet=True)  # the env raises on a masked action
    rl_train.resume(run, frames=400, quiet=True)
    assert rl_train.evaluate(run, episodes=20)["episodes"] == 20
    only = {"observation": 0, "action_mask": np.array([0, 0, 1, 0], np.int8)}
    assert rl_train.load_policy(run)(only) == 2


def test_taxis_mask_is_used_unless_it_is_turned_off():
    steps = rollout(GymEnv("Taxi-v4"), 50)
    taxi = gymnasium.make("Taxi-v4").unwrapped
    expected = np.array([taxi.action_mask(int(state)) for state in steps["observation"]])
    assert (steps["action_mask"].numpy() == expected).all()
    assert "action_mask" not in GymEnv("Taxi-v4", action_mask=False).observation_spec
    with pytest.raises(UsageError, match="need Discrete or MultiDiscrete"):
        GymEnv("Pendulum-v1", action_mask=True)


def test_wrappers_from_a_recipe_give_what_gymnasium_does():
    Path("mine.py").write_text(
        "import gymnasium\n"
        "class Twice(gymnasium.RewardWrapper):\n"
        "    def reward(self, reward): return 2 * reward\n"
    )
    wrappers = [
        {"name": "FrameStackObservation", "stack_size": 3},
        "FlattenObservation",
        {"name": "mine.py:Twice"},
    ]
    env = GymEnv("CartPole-v1", num_envs=2, wrappers=wrappers)
    env.set_seed(4)
    steps = rollout(env, 6)
    theirs = gymnasium.wrappers.FrameStackObservation(gymnasium.make("CartPole-v1"), 3)
    theirs.reset(seed=5)
    expected = np.array([theirs.step(int(x))[0].ravel().copy() for x in steps["action"][1]])
    assert (steps["next", "observation"][1].numpy() == expected).all()

    run = rl_train.train({**TINY, "env": {"id": "CartPole-v1", "wrappers": wrappers}}, quiet=True)
    result = rl_train.evaluate(run, episodes=3)
    assert result["return_mean"] == 2 * result["length_mean"]


@pytest.mark.parametrize(
    ("wrapper", "message"),
    [
        ("FrameStackObservations", "Did you mean 'FrameStackObservation'"),
        ({"name": "FrameStackObservation", "stack": 2}, "Did you mean 'stack_size'"),
        ({"name": "FrameStackObservation"}, "stack_size"),
        ({"stack_size": 2}, "needs a name"),
        ("Autoreset", "would hide restarts"),
    ],
)
def test_a_wrong_wrapper_is_named(wrapper, message):
    with pytest.raises(UsageError, match=message):
        GymEnv("CartPole-v1", wrappers=[wrapper])


@pytest.mark.parametrize("id", ["HalfCheetah-v5", "ALE/Pong-v5"])
def test_a_batch_of_real_simulators_gives_what_a_single_one_does(id):
    env = GymEnv(id, num_envs=2)
    env.set_seed(0)
    steps = rollout(env, 30)
    theirs = gymnasium.make(id)
    theirs.reset(seed=1)
    expected = np.array([theirs.step(x.numpy()[()])[0] for x in steps["action"][1]])
    actual = steps["next", "observation"][1].numpy()
    assert (actual == expected.astype(actual.dtype)).all()
    assert env.state_dict() == {}


def test_missing_atari_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    with pytest.raises(UsageError, match="pip install ale-py"):
        GymEnv("ALE/Pong-v5")
