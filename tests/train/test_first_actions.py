"""A new policy starts inside its action range."""

import numpy as np
import pytest
import torch
from scripted import Thermostat

import rl_train
from rl_core import Bounded, Categorical, Composite, Unbounded
from rl_core.nn import ActorCritic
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
