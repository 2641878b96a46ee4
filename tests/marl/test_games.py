"""Turn-based games, tuples of agents, opponents and self-play."""

import json
from pathlib import Path

import gymnasium
import lbforaging  # noqa: F401
import numpy as np
import pettingzoo
import pytest
import torch
from levels import Keep
from runs import assert_same_run, rows
from team_games import Tupled, game, on_policy
from torch.testing import assert_close

import rl_core
import rl_train
from rl_core import UsageError
from rl_core.batch import team_view
from rl_core.testing import check_env
from rl_envs import CommonReward, TransformedEnv
from rl_marl import GymTeamEnv, PettingZooEnv, VmasEnv
from rl_marl._envs.pettingzoo import _warn_of_lost_reward
from rl_objectives import GAE

TICTACTOE = {"name": "pettingzoo", "id": "classic/tictactoe-v3", "num_envs": 8}
DUEL = on_policy(game("Duel"), 800)


@pytest.mark.parametrize("id", ["classic/tictactoe-v3", "classic/connect_four-v3"])
def test_a_turn_based_game_is_pettingzoos_own_loop(id):
    ours, theirs = PettingZooEnv(id), pettingzoo.make("aec", id)
    check_env(ours)
    for _ in range(10):
        steps = rl_core.rollout(ours, 99)
        (team,), moves, returns = ours.groups, 0, {}
        own = steps[team]
        assert (own["acted"].sum(1) == 1).all()
        theirs.reset()
        for agent in theirs.agent_iter():
            seen, reward, *ended, _ = theirs.last()
            returns[agent], seat = (
                returns.get(agent, 0) + reward,
                theirs.possible_agents.index(agent),
            )
            if any(ended):
                theirs.step(None)
                continue
            assert own["acted"][moves, seat]
            assert own["observation"][moves, seat].tolist() == seen["observation"].tolist()
            assert own["action_mask"][moves, seat].tolist() == seen["action_mask"].tolist()
            theirs.step(own["action"][moves, seat].item())
            moves += 1
        assert moves == len(steps)
        assert steps["next", team, "terminated"][-1].all()
        assert steps["next", team, "reward"].sum(0)[:, 0].tolist() == [*returns.values()]


def test_a_loss_in_the_others_turn_is_credited_to_the_losers_last_move():
    env, moves = PettingZooEnv("classic/tictactoe-v3"), iter([0, 3, 1, 4, 2])
    steps = rl_core.rollout(
        env, 9, lambda td: td.set(("player", "action"), torch.full((2,), next(moves)))
    )
    view = team_view(steps, "player", env.groups)
    view["state_value"] = view["next", "state_value"] = torch.zeros(5, 2, 1)
    advantage = GAE(gamma=1.0, lmbda=1.0)(view)["advantage"]
    assert advantage[view["acted"]].tolist() == [1, -1, 1, -1, 1]


def test_a_waiting_players_action_is_not_counted():
    keep = Keep()
    run = rl_train.train(on_policy(game("TakingTurns"), 1), hooks=[keep])
    (batch,), loss = keep.batches, run.components["loss"]["agent"]
    steps = run.components["estimator"]["agent"](team_view(batch, "agent", ["agent"]))
    assert torch.equal(steps["acted"][..., 0], steps["action_mask"].any(-1))
    other = steps.clone()
    other["action"] = other["action"].where(steps["acted"][..., 0], 1 - other["action"])
    assert_close(dict(loss(other)), dict(loss(steps)))
    assert loss(steps)["count"] == batch.numel()


@pytest.mark.parametrize("id", ["classic/rps-v2", "classic/tictactoe-v3"])
def test_rivals_in_one_team_each_have_a_return(id):
    run = rl_train.train(on_policy(TICTACTOE | {"id": id}, 1))
    first, second = (
        x for key, x in run.metrics.items() if key.startswith("player_") and "return" in key
    )
    assert run.metrics["return_mean"] == 0 != first == -second


def test_a_tuple_of_agents_is_the_real_simulators():
    ours = GymTeamEnv("Foraging-5x5-2p-1f-v3")
    theirs = gymnasium.make("Foraging-5x5-2p-1f-v3", disable_env_checker=True)
    total, _ = 0, theirs.reset(seed=0)
    for seed in range(12):
        ours.set_seed(seed)
        steps, _ = rl_core.rollout(ours, 99), theirs.reset(seed=seed)
        for step in steps:
            seen, rewards, *ends, _ = theirs.step(step["agent", "action"].tolist())
            assert step["next", "agent", "observation"].tolist() == np.array(seen).tolist()
            assert step["next", "agent", "reward"][:, 0].tolist() == pytest.approx(rewards)
            assert step["next", "done"] == any(ends)
            total += sum(rewards)
    assert total > 0


def test_a_foraging_run_repeats_and_reopens():
    recipe = {
        "frames": 256,
        "env.num_envs": 2,
        "learner.learning_starts": 240,
        "module.hidden": [4],
    }
    assert_same_run(*(rl_train.train("foraging-vdn", out=x, overrides=recipe) for x in "ab"))
    scores = rl_train.evaluate("a", episodes=2)
    assert scores["team_return_mean"] == 2 * scores["return_mean"]


def test_a_reward_for_an_agent_that_has_left_is_warned_of(caplog):
    _warn_of_lost_reward.cache_clear()
    rl_core.rollout(GymTeamEnv(Tupled, bonus=1), 9)
    assert "counts for nothing" in caplog.text


def test_rware_and_an_env_of_ones_own():
    check_env(GymTeamEnv("rware-tiny-2ag-v2", max_episode_steps=5))
    env = GymTeamEnv(Tupled, info_keys=["time"], bonus=1)
    env.set_attr("bonus", 10)
    steps = rl_core.rollout(env, 9)
    assert steps["agent", "mask"][..., 0].tolist() == [[True, True], [False, True]]
    assert steps["next", "agent", "reward"][:, 1, 0].tolist() == [12, 12]
    assert steps["next", "agent", "info", "time"][:, 1, 0].tolist() == [1, 2]
    common = TransformedEnv(GymTeamEnv(Tupled), CommonReward("mean"))
    check_env(common)
    steps = rl_core.rollout(common, 9)
    assert steps["agent", "mask"].all()
    assert steps["agent", "acted"][..., 0].tolist() == [[True, True], [False, True]]
    assert steps["next", "agent", "done"][..., 0].tolist() == [[False, False], [True, True]]
    assert steps["next", "agent", "reward"][1, :, 0].tolist() == [1, 1]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"id": "lbforaging:Foraging-5x5-2p-1f-v3"}, 'env.name = "gym-team"'),
        ({"id": "rware:rware-tiny-2ag-v2"}, 'env.name = "gym-team"'),
        ({"id": "team_games:Tupled"}, 'env.name = "gym-team"'),
        ({"name": "gym-team", "id": "CartPole-v1"}, 'env.name = "gym"'),
        ({"name": "gym-team", "id": "Foraging-5x5-2p-1f-v9"}, "cannot make the env"),
        ({"name": "gym-team", "id": "Foraging-5x5-2p-1f-v3", "sigth": 1}, "sigth"),
        ({"id": "CartPole-v1", "transforms": ["common-reward"]}, "needs an env with teams"),
    ],
)
def test_the_wrong_kind_of_env_is_named(env, message):
    with pytest.raises(UsageError, match=message):
        rl_train.train({"env": env, "frames": 1})


def test_envs_and_scenarios_load_from_files():
    Path("mine.py").write_text(
        "from team_games import TwoStep, Tupled\nfrom vmas.scenarios.balance import Scenario"
    )
    assert PettingZooEnv("mine.py:TwoStep").groups == GymTeamEnv("mine.py:Tupled").groups
    assert VmasEnv("mine.py:Scenario", num_envs=2, n_agents=2).groups == ["agents"]


def test_win_rates_against_a_random_and_a_stored_opponent(cli, caplog):
    run = rl_train.train(
        DUEL, out="best", overrides={"eval_opponent": "random", "eval_frames": 800}
    )
    assert run.metrics["eval/loss_rate"] == 0
    scores = json.loads(cli("eval", "best", "--episodes", 300, "--json").out)
    for side in ("", "red/", "blue/"):  # it always plays the highest of three
        assert scores[f"{side}win_rate"] == pytest.approx(2 / 3, abs=0.08)
        assert scores[f"{side}win_rate"] + scores[f"{side}draw_rate"] == pytest.approx(1)
        assert scores[f"{side}return_mean"] == pytest.approx(scores[f"{side}win_rate"])
    assert "win_rate" not in cli("eval", "best", "--opponent", "none").out
    assert rl_train.evaluate(run, opponent=run, episodes=5)["draw_rate"] == 1
    assert caplog.text.count("all one game") == 1

    class Contrary:
        def rl_batch_collected(self, batch):
            batch["next", "blue", "reward"] = -batch["next", "blue", "reward"]

    rl_train.train(on_policy(game("Duel"), 800, memory="gru"), out="meek", hooks=[Contrary()])
    scores = rl_train.evaluate(run, opponent="meek", episodes=5)
    assert (scores["red/win_rate"], scores["blue/draw_rate"], scores["win_rate"]) == (1, 1, 0.5)
    rl_train.train(on_policy(game("Differ"), 1), out="other")
    assert "does not fit" in cli("eval", "best", "--opponent", "other").err
    assert "there is none at" in cli("eval", "best", "--opponent", "nowhere").err


def test_a_random_opponent_keeps_to_the_rules():
    scores = rl_train.evaluate(
        rl_train.train(on_policy(TICTACTOE, 1)), opponent="random", stochastic=True, episodes=300
    )
    # Between random players, X wins 58.5% of games and 12.7% are drawn.
    assert scores["player_1/win_rate"] == pytest.approx(0.585, abs=0.08)
    assert scores["player_2/loss_rate"] == pytest.approx(0.585, abs=0.08)
    assert scores["draw_rate"] == pytest.approx(0.127, abs=0.04)


@pytest.mark.parametrize("changes", [{"eval_opponent": "random"}, {"collector.name": "self-play"}])
def test_one_agent_has_no_opponent(changes):
    with pytest.raises(UsageError, match="an opponent needs an env with several teams"):
        rl_train.train({"env": {"id": "CartPole-v1"}}, overrides=changes)


class Lowest:
    """A pool of one's own, whose only opponent always takes choice 0."""

    def add(self, module):
        self.weights = {k: torch.zeros_like(x) for k, x in module.state_dict().items()}
        for team in ("red", "blue"):
            self.weights[f"actor_network.{team}.network.net.2.bias"][0] = 99

    def draw(self):
        return self.weights


def test_the_pool_plays_its_share_and_is_not_learnt_from():
    keep, changes = Keep(), {"collector.name": "self-play", "collector.opponent_share": 0.6}
    run = rl_train.train(DUEL | {"opponents": Lowest}, overrides=changes, hooks=[keep])
    steps = torch.cat(keep.batches)
    red, blue = (steps[team, "mask"].flatten() for team in ("red", "blue"))
    assert (red | blue).all()
    for team, ours in (("red", red), ("blue", blue)):
        assert (~ours).float().mean() == pytest.approx(0.3, abs=0.06)
        assert (steps[team, "action"].flatten()[~ours] == 0).all()
    last, against = keep.batches[-1], ~(red & blue)[-160:]
    won = (last["red", "action"] + last["blue", "action"]).flatten()[against] > 0
    assert run.metrics["self_play/win_rate"] == pytest.approx(won.float().mean().item())
    assert run.metrics["self_play/loss_rate"] == 0
    assert rows(run)[-1]["red/return_mean"] == pytest.approx(
        last["next", "red", "reward"].mean().item()
    )


def test_the_pool_is_a_uniform_sample_of_the_past_and_outlives_a_resume():
    module, kept = torch.nn.Linear(1, 1), []
    for _ in range(100):
        pool = rl_core.make("opponents", "pool", size=4, interval=2)
        for batch in range(40):
            module.bias.data.fill_(batch)
            pool.add(module)
        kept += [pool.draw()["bias"].item() for _ in range(4)]
    assert set(kept) == set(range(0, 40, 2))
    assert np.mean(kept) == pytest.approx(19, abs=3)
    changes = {"collector.name": "self-play", "opponents.interval": 1}
    rl_train.train(on_policy(TICTACTOE, 320), out="run", overrides=changes)
    assert len(rl_train.resume("run", frames=480).components["opponents"].state_dict()["kept"]) == 3
