"""The tensor envs with teams, against PettingZoo's from the same states."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import rl_core
import rl_train
from rl_core import Categorical, Composite, Unbounded, UsageError
from rl_core.testing import check_env
from rl_envs import TeamTask, TensorEnv, TensorTeamEnv
from rl_marl import PettingZooEnv

PARTICLES = [
    ("simple_spread_v4", {}),
    ("simple_spread_v4", {"N": 5, "local_ratio": 0.2, "continuous_actions": True}),
    ("simple_spread_v4", {"N": 1}),
    ("simple_speaker_listener_v4", {}),
    ("simple_speaker_listener_v4", {"continuous_actions": True}),
    ("simple_tag_v4", {}),
    ("simple_tag_v4", {"num_good": 3, "num_adversaries": 4, "num_obstacles": 0, "sides": {}}),
    ("simple_tag_v4", {"num_good": 2, "continuous_actions": True}),
]


def copy_state(ours, world):
    def of(entities, name):
        return torch.tensor(np.array([getattr(x.state, name) for x in entities])).view(-1, 2)

    movers = [agent for agent in world.agents if agent.movable]
    state = {"position": of(movers, "p_pos"), "velocity": of(movers, "p_vel")}
    state["landmarks"] = of(world.landmarks, "p_pos")
    if "goal" in ours.state:
        state["goal"] = torch.eye(3)[[world.landmarks.index(world.agents[0].goal_b)]]
        state["word"] = torch.tensor(world.agents[0].state.c)[None]
    ours.state = {key: x.float()[None] for key, x in state.items()}


@pytest.mark.parametrize(("id", "options"), PARTICLES)
def test_particles_follow_mpes(id, options):
    ours, theirs = TensorTeamEnv(id, num_envs=1, **options), PettingZooEnv(f"mpe2.{id}", **options)
    assert (ours.group_map, ours.sides) == (theirs.group_map, theirs.sides)
    world, rewards = theirs.pettingzoo_env.unwrapped.world, []
    theirs.set_seed(0)
    for episode in range(4):
        ours.reset(), theirs.reset()
        for agent in world.agents:  # in a crowd, and far out
            agent.state.p_pos *= (0.2, 1.0, 1.3, 0.4)[episode]
        for _ in range(25):
            copy_state(ours, world)
            actions = theirs.action_spec.rand()
            step, expected = (
                ours.step(actions[None].clone())["next"][0],
                theirs.step(actions)["next"],
            )
            expected = expected.exclude(*((team, "mask") for team in ours.groups))
            assert_close(step.to_dict(), expected.to_dict(), atol=2e-4, rtol=1e-4)
            rewards.append(step[ours.groups[0], "reward"].max())
        assert step["truncated"]
    assert id != "simple_tag_v4" or max(rewards) >= 10


def test_connect_four_follows_pettingzoos():
    ours, theirs = (
        TensorTeamEnv("connect_four_v3", num_envs=1),
        PettingZooEnv("classic/connect_four-v3"),
    )
    assert (ours.group_map, ours.sides) == (theirs.group_map, theirs.sides)
    # Columns in this order fill the board with no line.
    draw = [int(x) for x in "010101101010232323323232454545545454666666"]
    results = []
    for game in range(60):
        step, expected = ours.reset()[0], theirs.reset()
        for time in range(42):
            assert_close(
                step["player"].select(*ours.observation_spec["player"]).to_dict(),
                expected["player"].select(*ours.observation_spec["player"]).to_dict(),
            )
            actions = rl_core.act_at_random(theirs, expected).select(("player", "action"))
            if not game:
                actions["player", "action"][:] = draw[time]
            step, expected = (
                ours.step(actions[None].clone())["next"][0],
                theirs.step(actions)["next"],
            )
            outcome = [("player", x) for x in ("observation", "reward", "terminated", "truncated")]
            assert_close(*(x.select(*outcome, "done").to_dict() for x in (step, expected)))
            if step["done"]:
                break
        results.append(step["player", "reward"][0].item())
    assert results[0] == 0
    assert {*results[1:]} >= {-1, 1}


@pytest.mark.parametrize("id", [*dict(PARTICLES), "connect_four_v3"])
def test_it_keeps_the_protocol(id):
    check_env(TensorTeamEnv(id, num_envs=3))


@pytest.mark.parametrize(
    ("id", "theirs"),
    [("simple_tag_v4", "mpe2.simple_tag_v4"), ("connect_four_v3", "classic/connect_four-v3")],
)
def test_a_policy_of_ours_plays_in_pettingzoo(id, theirs):
    recipe = {"frames": 1, "env": {"name": "tensor-team", "id": id}, "collector": {"steps": 2}}
    run = rl_train.train(recipe | {"eval_env": {"name": "pettingzoo", "id": theirs}})
    assert rl_train.evaluate(run, episodes=2)["episodes"] == 2


class Pair(TeamTask):
    """Each is paid its choice."""

    group_map = {"pair": ["left", "right"]}  # noqa: RUF012
    observation_spec, action_spec = Composite(pair=Unbounded(1)), Composite(pair=Categorical(3))

    def __init__(self, rewards=2):
        self.rewards = rewards

    def reset(self, rng):
        return torch.zeros(2, 1)

    def step(self, state, action, rng):
        return state + 1, {"pair": action["pair"][: self.rewards]}, state[0, 0] > 0

    def observe(self, state):
        return {"pair": state}

    def info(self, state):
        return {"time": state[0, 0]}


def test_a_task_of_ones_own_has_sides_and_infos():
    env = TensorTeamEnv(Pair, num_envs=5, sides={"all": ["left", "right"]}, info_keys=["time"])
    steps = rl_core.rollout(env, 2)
    mean = steps["pair", "action"].float().mean(-1, keepdim=True)
    assert_close(steps["next", "pair", "reward"][..., 0], mean.expand(5, 2, 2))
    run = rl_train.train(
        {"frames": 1, "env": {"name": "tensor-team", "id": Pair, "info_keys": ["time"]}}
    )
    assert run.metrics["info/time"] == 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: TensorEnv(Pair), 'needs env.name = "tensor-team"'),
        (lambda: TensorTeamEnv("CartPole-v1"), 'needs env.name = "tensor"'),
        (lambda: TensorTeamEnv(Pair, rewards=1), r"shape \[1\] as its reward.pair"),
        (lambda: TensorTeamEnv("simple_tag_v4", num_goods=1), "Did you mean 'num_good'"),
    ],
)
def test_a_mistake_is_named(make, message):
    with pytest.raises(UsageError, match=message):
        make()
