"""What a run reports of a team whose agents come and go, or play against others."""

from pathlib import Path

import pytest
from levels import Keep, LevelSkirmish
from runs import rows
from team_games import Game, Martyrs, Shirker, TwoOnTwo, game, off_policy, on_policy

import rl_train

BOTH = {"all": ["agent_0", "agent_1"]}


def evaluated(run):
    return rl_train.evaluate(run, episodes=2)["return_mean"]


@pytest.mark.parametrize(
    ("loss", "changes"),
    [("vdn", {}), ("qmix", {"env.transforms": [{"name": "reward-clip", "clamp_max": 9.0}]})],
)
def test_a_lone_teams_one_reward_is_reported_as_it_is_learnt(loss, changes):
    recipe = off_policy(game("Martyrs"), 1200, loss, agent_id=True) | {"eval_frames": 600}
    run = rl_train.train(recipe, overrides=changes, quiet=True)
    assert min(row["return_mean"] for row in rows(run) if row["episodes"]) >= 1
    assert run.metrics["eval/return_mean"] == evaluated(run.directory) == 1.5
    assert rl_train.resume(run, frames=1264).metrics["return_mean"] >= 1


class Doomed(Martyrs):
    """Agent 0 dies, whatever it does."""

    def play(self, actions):
        return super().play({"agent_0": 1})


def test_agents_that_learn_from_their_own_rewards_report_their_mean():
    run = rl_train.train(on_policy(game("", id=Doomed), 1))
    assert run.metrics["return_mean"] == evaluated(run) == 0.75


class Fated(Shirker):
    """Agent 0 dies if `dies`."""

    def __init__(self, dies=False):
        self.dies = dies

    def play(self, actions):
        return super().play({"agent_0": int(self.dies)})


def test_once_agents_were_paid_unequally_the_absent_count_with_0():
    recipe = off_policy(game("", id=Fated), 64, "vdn") | {"eval_frames": 64}
    run = rl_train.train(recipe | {"eval_env": {"dies": True}}, out="run")
    assert run.metrics["return_mean"] == 0.75
    assert run.metrics["eval/return_mean"] == evaluated(run) == 0.625
    run = rl_train.resume(run, frames=128, overrides={"env.dies": True})
    assert run.metrics["return_mean"] == run.metrics["eval/return_mean"] == 0.625


class Latecomer(Game):
    """Agent 0 is paid 1 alone, and then both are paid 1."""

    def start(self):
        self.agents = ["agent_0"]

    def step(self, actions):
        observations, *rest = super().step(actions)
        if self.time == 1:
            self.agents = [*self.possible_agents]
        return observations | {x: self.see(x) for x in self.agents}, *rest

    def play(self, actions):
        return 1.0, self.agents * (self.time == 2)


@pytest.mark.parametrize(("individual", "expected"), [(False, 2), (True, 1.5)])
def test_a_lone_sides_return_is_the_runs_though_an_agent_comes_late(individual, expected):
    env = game("", id=Latecomer, sides=BOTH, individual_rewards=individual)
    run = rl_train.train(on_policy(env, 1))
    assert run.metrics["all/return_mean"] == expected
    assert run.metrics["return_mean"] == evaluated(run) == expected


def test_infos_are_the_same_with_sides_and_without():
    def infos(sides):
        env = game("", id=LevelSkirmish, info_keys=["time"], sides=sides, individual_rewards=True)
        run = rl_train.train(on_policy(env, 1))
        every = run.metrics, rl_train.evaluate(run, episodes=2, opponent="none")
        return [{key: x for key, x in each.items() if "info" in key} for each in every]

    with_sides = infos({"red": ["red_0", "red_1", "red_2"], "blue": ["blue"]})
    assert with_sides[0]["red/info/time"] == pytest.approx((2 + 4 + 4) / 3)
    assert with_sides == infos({})


class Telling(TwoOnTwo):
    """Each agent's info has its choice, and a 1."""

    sides = {x: [f"{x}_0", f"{x}_1"] for x in ("red", "blue")}  # noqa: RUF012

    def step(self, actions):
        infos = {agent: {"choice": x, "one": 1} for agent, x in actions.items()}
        return *super().step(actions)[:4], infos


def test_infos_against_an_opponent_are_the_policys_own():
    run = rl_train.train(on_policy(game("", id=Telling, info_keys=["choice", "one"]), 800))
    scores = rl_train.evaluate(run, episodes=2, opponent=lambda _: 0)
    assert scores["win_rate"] == 1
    assert {x for key, x in scores.items() if "info" in key} == {1}


def test_self_play_sums_the_infos_of_all_whom_it_divides_by():
    recipe, keep = on_policy(game("", id=Telling, info_keys=["one"]), 1), Keep()
    run = rl_train.train(recipe, overrides={"collector.name": "self-play"}, hooks=[keep])
    assert not keep.batches[0]["red", "mask"].all()
    assert run.metrics["info_sum/one"] == 1


@pytest.mark.parametrize(
    ("base", "name"),
    [
        ("team_games import Differ", "pettingzoo"),
        ("rl_marl._tasks.particles import Spread", "tensor-team"),
    ],
)
def test_a_class_in_a_file_is_trained_as_the_kind_of_env_that_it_is(base, name):
    Path("mine.py").write_text(f"from {base} as Base\nclass Mine(Base): pass")
    run = rl_train.train("mine.py:Mine", overrides={"frames": 1, "collector.steps": 4})
    assert run.recipe["env"]["name"] == name
    assert "mine.py" in (run.directory / "run.json").read_text()
