"""Slips that would otherwise give a wrong result in silence."""

import pytest
from device_recipes import RECIPES, TEAM_RECIPES, merged
from torch import nn
from toy_teams import Skirmish

import rl_core
import rl_train
from rl_core import UsageError
from rl_marl import PettingZooWrapper

SWAPPED = {"red": ["red_1", "red_0", "red_2"], "blue": ["blue"]}


class Scaled(nn.Module):
    def __init__(self, n_agents, factor: float):
        super().__init__()
        self.factor, self.layer = factor, nn.Linear(2, 1)

    def forward(self, values, state):
        return self.factor * values.sum(-2) + self.layer(state)


def test_rewards_under_other_keys_than_the_agents():
    class ByTeam(Skirmish):
        def step(self, actions):
            observations, rewards, *rest = super().step(actions)
            return observations, {"red": 1.0, "blue": rewards["blue"]}, *rest

    with pytest.raises(UsageError, match="rewards have the key 'red', which is not"):
        rl_core.rollout(PettingZooWrapper(ByTeam()), 1)


def test_a_teams_agents_in_another_order():
    recipe = RECIPES["pettingzoo"] | {"frames": 8}
    swapped = merged(recipe, {"env": {"group_map": SWAPPED}})
    rl_train.train(swapped, out="swapped", quiet=True)
    rl_train.train(recipe, out="plain", quiet=True)
    rl_train.train(swapped | {"init_from": "swapped"}, quiet=True)
    rl_train.train(recipe | {"teams": {"blue": {"init_from": "swapped"}}}, quiet=True)
    for use in (
        lambda: rl_train.train(recipe | {"init_from": "swapped"}),
        lambda: rl_train.train(recipe | {"teams": {"red": {"init_from": "swapped"}}}),
        lambda: rl_train.evaluate("plain", opponent="swapped"),
        lambda: rl_train.resume("plain", frames=16, overrides={"env.group_map": SWAPPED}),
    ):
        with pytest.raises(UsageError, match=r"the team 'red' was \['red_.+set env\.group_map"):
            use()


def test_a_mixer_of_ones_own_takes_options_and_the_state_and_may_not_be_idle(caplog):
    def train(loss, mixer):
        changes = {"frames": 16, "loss": {"name": loss}, "module": {"mixer": mixer}}
        return rl_train.train(merged(TEAM_RECIPES["vdn"], changes), quiet=True)

    run = train("qmix", {"name": Scaled, "factor": 3})
    assert run.components["module"].mixer_network["red"].mixer.factor == 3
    assert run.metrics["red/updates"]
    assert not caplog.records
    with pytest.raises(UsageError, match=r"cannot make the mixer: .*'factor'"):
        train("qmix", Scaled)
    with pytest.raises(UsageError, match="has a mixer_network, which this loss neither uses"):
        train("vdn", {"name": Scaled, "factor": 3})


def test_a_report_says_that_no_update_was_taken():
    for starts, said in ((0, False), (99, True)):
        changes = {"frames": 16, "learner": {"learning_starts": starts}}
        run = rl_train.train(merged(TEAM_RECIPES["vdn"], changes), quiet=True)
        page = rl_train.report([run.directory], "report.html")
        assert ("It has taken no update" in page.read_text()) == said
