"""Games in which only the right algorithm finds the best play."""

import numpy as np
import pytest
import torch
from team_games import game, off_policy, on_policy

import rl_train


def score(recipe, **overrides):
    run = rl_train.train(recipe, overrides=overrides, quiet=True)
    return rl_train.evaluate(run, episodes=40)


@pytest.mark.parametrize(("loss", "best"), [("qmix", 8), ("vdn", 7)])
def test_the_two_step_game_under_full_exploration(loss, best):
    recipe = off_policy(game("TwoStep"), 1600, loss, eps_end=1.0, agent_id=True)
    assert score(recipe)["return_mean"] == best


@pytest.mark.parametrize(
    ("module", "best"), [({}, 0), ({"agent_id": True}, 1), ({"share_params": False}, 1)]
)
@pytest.mark.parametrize("loss", ["ppo-clip", "dqn"])
def test_agents_that_see_the_same_need_ids_or_their_own_weights_to_differ(loss, module, best):
    recipe = on_policy(game("Differ"), 1200, **module)
    if loss == "dqn":
        recipe = off_policy(game("Differ"), 1000, loss, annealing_num_steps=500, **module)
    assert score(recipe)["return_mean"] == best


@pytest.mark.parametrize("loss", ["ppo-clip", "qmix"])
def test_agents_with_memory_repeat_their_own_bits(loss):
    recipe = on_policy(game("Remember"), 6000, memory="gru", state_size=16)
    if loss == "qmix":
        recipe = off_policy(game("Remember"), 2000, loss, memory="gru", state_size=16)
        recipe["module"]["annealing_num_steps"] = 1500
        recipe["learner"] |= {"sequence_length": 4, "burn_in": 1, "updates_per_frame": 0.125}
        recipe["buffer"]["batch_size"] = 128
    assert score(recipe)["return_mean"] >= 0.95


def test_one_agents_dqn_has_memory_too():
    recipe = off_policy({"id": "toys:Recall"}, 2000, "dqn", memory="gru", state_size=16)
    assert score(recipe, **{"sampler.name": "prioritized"})["return_mean"] >= 0.95


@pytest.mark.parametrize(("transforms", "best"), [([], 1), (["common-reward"], 10)])
def test_an_agent_dies_for_its_team_only_with_a_common_reward(transforms, best):
    recipe = on_policy(game("Sacrifice", transforms=transforms), 1200, agent_id=True)
    assert score(recipe)["team_return_mean"] == best


def test_value_decomposition_credits_the_dead_without_that():
    recipe = off_policy(game("Sacrifice"), 800, "vdn", agent_id=True)
    assert score(recipe)["team_return_mean"] == 10


@pytest.mark.parametrize(("loss", "learns"), [("maddpg", True), ("masac", True), ("ddpg", False)])
def test_only_a_centralised_critic_sees_what_an_action_does_for_another(loss, learns):
    alpha = {"loss.alpha_init": 0.02} if loss == "masac" else {}
    assert (score(off_policy(game("Meet"), 1200, loss), **alpha)["return_mean"] > -0.15) == learns


@pytest.mark.parametrize("loss", ["ppo-clip", "dqn"])
def test_a_reward_reaches_a_move_across_the_turns_of_waiting(loss):
    env = game("TakingTurns")
    recipe = on_policy(env, 1600)
    if loss == "dqn":  # the first move must show, or no value after it could depend on it
        recipe = off_policy(env, 1200, loss, memory="gru", state_size=8)
        recipe["learner"] |= {"sequence_length": 4, "burn_in": 0, "updates_per_frame": 0.125}
    assert score(recipe)["agent_0/return_mean"] == 1


def test_normalised_values_learn_large_returns_and_keep_their_units():
    def values(**module):
        env = game("Sacrifice", transforms=["common-reward"])
        recipe = on_policy(env, 1600, agent_id=True, **module)
        run = rl_train.train(recipe, overrides={"learner.reward_scale": 1000.0}, quiet=True)
        return run, rl_train.load_policy(run).value({"agent_0": [0.0], "agent_1": [0.0]})

    run, normalised = values(normalize_values=True)
    assert normalised["agent_0"] == pytest.approx(9801, rel=0.1)
    assert run.metrics["agent/loss_critic"] < 1
    assert values()[1]["agent_0"] < 1000

    critic, seen = run.components["module"].critic_network["agent"], run.components["env"].reset()
    before = critic(seen["agent"].copy())["state_value"]
    critic.update_value_statistics(torch.from_numpy(np.linspace(-1e5, 1e5, 999)))
    torch.testing.assert_close(critic(seen["agent"])["state_value"], before, rtol=1e-3, atol=0)
