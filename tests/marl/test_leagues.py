"""Wins of sides, opponents of every kind, and cross-play."""

import json
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Discrete
from levels import Keep
from runs import checkpoints
from team_games import game, on_policy

import rl_train
from rl_core import UsageError
from rl_train._deploy.cross_play import elo_ratings

SEARCH = f"{Path(__file__).parents[2]}/examples/teams/two_move_search.py:play"
SHARED = {"group_map": {"all": ["red_0", "red_1", "blue_0", "blue_1"]}}
SIDES = {"sides": {"red": ["red_0", "red_1"], "blue": ["blue_0", "blue_1"]}}
CONNECT_FOUR = {"name": "tensor-team", "id": "connect_four_v3"}


@pytest.fixture
def duel():
    """It starts at random, and ends by always taking the highest choice."""
    changes = {"checkpoint_frames": 160, "keep_checkpoints": 5}
    return rl_train.train(on_policy(game("Duel"), 800), out="duel", overrides=changes, quiet=True)


def test_two_against_two_with_shared_weights_win_as_sides():
    recipe = on_policy(game("TwoOnTwo", **SHARED, **SIDES), 800)
    run = rl_train.train(recipe, out="run", overrides={"collector.name": "self-play"})
    scores = rl_train.evaluate(run, episodes=400)  # against random play, since it is zero-sum
    assert scores["win_rate"] == pytest.approx(0.75, abs=0.05)
    assert scores["red/win_rate"] + scores["red/draw_rate"] == 1
    assert scores["return_mean"] == scores["win_rate"]
    assert rl_train.evaluate(run, opponent="none", episodes=2)["return_mean"] == 0
    with pytest.raises(UsageError, match="may be allies; say who wins together"):
        rl_train.evaluate(run, opponent="random", overrides={"env.sides": {}})


def test_teams_whose_rewards_cancel_are_not_taken_for_sides():
    across = {"first": ["red_0", "blue_0"], "second": ["red_1", "blue_1"]}
    run = rl_train.train(on_policy(game("TwoOnTwo", group_map=across), 1))
    with pytest.raises(UsageError, match="the team 'first' cancel, so its agents are rivals"):
        rl_train.evaluate(run, opponent="random")


def test_the_default_opponent_depends_on_the_game_alone(duel):
    assert all("win_rate" in rl_train.evaluate(duel, episodes=1, seed=x) for x in range(6))
    frozen = rl_train.train(on_policy(game("Duel"), 1), overrides={"teams.red.frozen": True})
    assert "win_rate" not in rl_train.evaluate(frozen, episodes=4)


def test_an_opponent_is_any_checkpoint_or_a_function(duel):
    def wins(opponent):
        return rl_train.evaluate(duel, opponent=opponent, stochastic=True, episodes=200)["win_rate"]

    assert wins("duel@160") == wins(checkpoints("duel")[0]) > wins("duel@last") + 0.2
    assert wins(lambda observation: 0) > 0.9
    assert wins(lambda observation, agent: 2 * (agent == "red")) == pytest.approx(0.5, abs=0.05)
    for opponent, message in (
        (lambda observation: 3, "the action of <lambda>"),
        ("duel@7", "has no checkpoint '7'"),
        ("absent@last", "there is none at"),
    ):
        with pytest.raises(UsageError, match=message):
            wins(opponent)


def test_a_search_beats_an_untrained_policy_and_a_function_keeps_to_the_mask(cli):
    run = rl_train.train(on_policy(CONNECT_FOUR, 1), out="run")
    options = "--opponent", SEARCH, "--stochastic", "--episodes", 20, "--json"
    assert json.loads(cli("eval", "run", *options).out)["loss_rate"] > 0.8
    usual = lambda seen: Discrete(7).sample(seen["action_mask"])  # noqa: E731
    assert rl_train.evaluate(run, opponent=usual, episodes=2)["length_mean"] >= 7
    with pytest.raises(UsageError, match="an action that the mask forbids"):
        rl_train.evaluate(run, opponent=lambda seen: 0, stochastic=True)


def test_self_play_meets_fixed_opponents(duel):
    keep, options = Keep(), {"name": "self-play", "opponent_share": 1.0, "fixed_share": 1.0}
    options["fixed_opponents"] = ["duel@last", lambda observation: 0]
    rl_train.train(on_policy(game("Duel"), 1) | {"collector": options}, hooks=[keep])
    theirs = keep.batches[0]["red", "action"][~keep.batches[0]["red", "mask"][..., 0]]
    assert (theirs.bincount() / len(theirs)).tolist() == pytest.approx([0.5, 0, 0.5], abs=0.08)


def test_ratings_are_those_that_made_the_scores():
    ratings = np.array([0, 150, -400, 900.0])
    scores = 1 / (1 + 10 ** ((ratings - ratings[:, None]) / 400))
    assert elo_ratings(scores, 10**9) == pytest.approx(ratings, abs=0.01)
    # With the added draw, 199 wins make odds of 399 to 1.
    assert elo_ratings(np.array([[np.nan, 0], [1, np.nan]]), 199)[1] == pytest.approx(
        1040.4, abs=0.1
    )


def test_cross_play_rates_checkpoints_and_the_report_draws_it(duel, cli):
    Path("<b>.py").write_text("def lowest(observation):\n    return 0")
    printed = cli("cross-play", "duel", "<b>.py:lowest", "--episodes", 100).out
    players = json.loads(Path("duel/cross_play.json").read_text())["players"]
    random, first, *_, last, lowest = players
    assert [x["frames"] for x in players] == [None, 160, 320, 480, 640, 800, None]
    assert lowest["elo"] < random["elo"] == 0 < first["elo"] < last["elo"]
    assert last["win_rates"][0] == pytest.approx(2 / 3, abs=0.1)
    assert lowest["win_rates"] == [0] * 6 + [None]
    assert "duel@800" in printed
    page = rl_train.report("duel", "report.html").read_text()
    assert "Elo rating of each checkpoint" in page
    assert "&lt;b&gt;.py:lowest" in page


def test_a_zero_sum_game_is_ranked_by_wins():
    for rate in (0.0, 0.01):
        changes = {"learner.learning_rate": rate, "eval_frames": 480, "eval_episodes": 50}
        rl_train.train(on_policy(game("Duel"), 480), out=f"runs/{rate}", overrides=changes)
    page = rl_train.report("runs", "report.html").read_text()
    assert "Win rate in evaluation" in page
    assert page.index("learning_rate = 0.01") < page.index("learning_rate = 0<")
