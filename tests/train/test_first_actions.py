"""A new policy starts inside its action range."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from scripted import Thermostat
from team_games import game, on_policy
from thorough import few

import rl_train
from rl_bench._rows.tracking import Tracking
from rl_core import Bounded, Categorical, Composite, Unbounded
from rl_core.nn import ActionHead, ActorCritic
from rl_marl import MultiAgentActorCritic

INF = float("inf")
RANGES = [
    (16, 28, 22),
    (-28, -16, -22),
    (16, INF, 17),
    (-INF, 0, -1),
    (16, 3e38, 17),
    (0, 1, 0.5),
    (0, 10, 5),
    (-2, 18, 8),
    (0, 1000, 1),
    (-1, 1000, 0),
    (-0.4, 0.4, 0),
    (-INF, INF, 0),
    (5, 5, 5),
]
LOW, HIGH, FIRST = map(list, zip(*RANGES, strict=True))
SEEN = Composite(observation=Unbounded(2))


def test_the_first_mean_in_torch_and_in_numpy():
    module = ActorCritic(SEEN, Bounded(LOW, HIGH))
    assert module(SEEN.zero())["loc"].tolist() == FIRST
    assert module.array_policy()(np.zeros((1, 2), np.float32))["loc"].tolist() == [FIRST]


@pytest.mark.parametrize("shared", [True, False])
def test_the_first_mean_of_a_teams_action_in_parts(shared):
    parts = Composite(a=Categorical(3), b=Bounded(10, 20, 1, dtype=torch.int64))
    seen, actions = (Composite(red=x.batched(2)) for x in (SEEN, Composite(action=parts)))
    module = MultiAgentActorCritic(seen, actions, ["red"], share_params=shared)
    params = module(seen.zero())["red", "params"]
    assert params["b", "loc"].tolist() == [[15], [15]]
    assert not params["a", "logits"].any()


def test_a_squashed_policy_starts_in_the_middle():
    module = ActorCritic(SEEN, Bounded(16, 28), distribution="tanh-normal")
    assert module.get_dist(SEEN.zero()).mode.item() == 22


def test_ppo_finds_the_best_action_of_a_range_that_is_far_from_zero():
    recipe = {"frames": 6144, "compile": False, "env": {"id": Thermostat, "best": 23}}
    policy = rl_train.load_policy(rl_train.train(recipe, quiet=True))
    assert policy(np.ones(1)).item() == pytest.approx(23, abs=0.3)


class Dial(Thermostat):
    """Pays most at seven tenths of its range."""

    def __init__(self, low, high):
        self.action_space = spaces.Box(low, high, (1,))

    def step(self, action):
        low, high = self.action_space.low, self.action_space.high
        share = ((action - low) / (high - low)).item()
        return np.ones(1, np.float32), -abs(share - 0.7), True, False, {}


@pytest.mark.parametrize(("low", "high"), few([(0, 1000), (-500, 500), (-1e-3, 1e-3)], (0, 1000)))
def test_ppo_finds_the_best_action_of_a_range_of_any_width(low, high):
    """A squashed normal aims too far out until its deviation has shrunk, which takes a while."""
    recipe = {"frames": 24_576, "compile": False, "env": {"id": Dial, "low": low, "high": high}}
    action = rl_train.load_policy(rl_train.train(recipe, quiet=True))(np.ones(1)).item()
    assert (action - low) / (high - low) == pytest.approx(0.7, abs=0.05)


@pytest.mark.parametrize(
    ("loss", "env", "distribution"),
    [
        ("a2c", {"id": Dial, "low": 0, "high": 1000}, "tanh-normal"),
        ("reinforce", {"id": Dial, "low": 0, "high": 1000}, "tanh-normal"),
        ("ppo-clip", {"id": Dial, "low": -1e-3, "high": 1e-3}, "tanh-normal"),
        ("ppo-clip", {"id": Dial, "low": -10, "high": 10}, "normal"),
        ("ppo-clip", {"id": Dial, "low": 0, "high": INF}, "normal"),
        ("ppo-clip", {"id": Dial, "low": -3e38, "high": 3e38}, "normal"),
        ("ppo-clip", {"name": "batched", "id": Tracking, "clip_actions": 100}, "normal"),
    ],
)
def test_only_a_range_that_is_meant_is_explored_whole(loss, env, distribution):
    with rl_train.Trainer({"env": env, "loss": {"name": loss}}, quiet=True) as trainer:
        assert trainer.run.recipe["module"]["distribution"] == distribution


def test_a_team_finds_the_best_action_of_a_wide_range():
    run = rl_train.train(on_policy(game("Dials", high=1000), 8000), quiet=True)
    assert rl_train.evaluate(run, episodes=2)["return_mean"] > -0.05


@pytest.mark.parametrize(("high", "squashed"), [(1000, True), (1, False)])
@pytest.mark.parametrize("teams", [{}, {"agent": {"module": {"hidden": [4]}}}])
def test_a_team_is_reopened_with_the_distribution_that_it_trained(high, squashed, teams):
    recipe = on_policy(game("Dials", high=high), 160) | {"teams": teams}
    with rl_train.Trainer(recipe, out="run", quiet=True) as trainer:
        trainer.step()
        trained = trainer.run.components["module"]
    for module in (trained, rl_train.load_policy("run").module):
        heads = [x for x in module.modules() if isinstance(x, ActionHead)]
        assert ["pre_tanh" in x.out_keys for x in heads] == [squashed]
