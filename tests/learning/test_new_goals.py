"""Hindsight replay pays and ends episodes as the env would have, had the goal been its own."""

import contextlib

import goal_envs
import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from torch.testing import assert_close

import rl_core
from rl_core import UsageError
from rl_envs import GymEnv
from rl_offpolicy import HindsightReplayBuffer, LazyTensorStorage


class Costly(goal_envs.Line):
    """A step costs 5, and 1 more unless it is at the goal."""

    def step(self, action):
        self.place, self.time = self.place + 1 + int(action), self.time + 1
        seen, info = self.observe(), {"cost": 5.0}
        reward = self.pay(seen["achieved_goal"], seen["desired_goal"], info)
        return seen, reward, self.crashed(), self.time == self.length, info

    def pay(self, *step):
        return self.compute_reward(*step)

    def compute_reward(self, achieved_goal, desired_goal, info):
        return float((achieved_goal == desired_goal).all()) - 1 - info.get("cost", 0)


class Indexed(Costly):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return (float((achieved_goal == desired_goal).all()) - 6) * info["cost"] / 5


class InStep(Costly):
    def pay(self, achieved_goal, desired_goal, info):
        return self.compute_reward(achieved_goal, desired_goal, {}) - 5

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1) - 1.0


def replayed(id, **options):
    env = GymEnv(id, num_envs=2, **options)
    env.set_seed(0)
    replay = HindsightReplayBuffer(env, storage=LazyTensorStorage(999))
    replay.extend(rl_core.rollout(env, 100, break_when_any_done=False))
    again = HindsightReplayBuffer(env, storage=LazyTensorStorage(999))
    again.load_state_dict(replay.state_dict())
    return torch.cat([x.sample(200) for x in (replay, again)])["next"]


def doubled(env):
    return wrappers.TransformReward(env, lambda x: 2 * x)


@pytest.mark.parametrize(
    ("id", "outer", "scale"),
    [(Costly, [], 1), (Indexed, [], 1), (InStep, [], 1), (Costly, [doubled], 2)],
)
def test_hindsight_pays_what_the_env_would_have(id, outer, scale):
    steps = replayed(id, wrappers=outer)
    reached = steps["observation", "achieved_goal"] == steps["observation", "desired_goal"]
    assert 0 < reached.sum() < len(reached)
    assert_close(steps["reward"], scale * (reached.float() - 6))


class Near(InStep):
    """Its goal is at 3, and ends the episode."""

    def observe(self):
        return super().observe() | {"desired_goal": np.array([3.0])}

    def crashed(self):
        return self.place == 3


def test_hindsight_ends_an_episode_at_the_new_goal_if_the_env_ends_at_its_own():
    steps = replayed(Near)
    reached = steps["observation", "achieved_goal"] == steps["observation", "desired_goal"]
    assert torch.equal(steps["terminated"], reached)
    assert (steps["observation", "desired_goal"][reached] != 3).any()


def test_hindsight_refuses_a_bonus_that_compute_reward_lacks():
    class Bonus(Near):
        def pay(self, *step):
            return super().pay(*step) + 10 * self.crashed()

    with pytest.raises(UsageError, match="depends on the goal in a way that its compute_reward"):
        replayed(Bonus)


class Walk(gymnasium.Env):
    """On a line, to a goal that ends the episode. It pays `extra` besides that goal's reward."""

    place = spaces.Box(-9, 9, (1,))
    observation_space = spaces.Dict(achieved_goal=place, desired_goal=place)
    action_space = spaces.Discrete(3)

    def __init__(self, extra):
        self.extra = extra

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.goal = 0, self.np_random.choice([-3, -2, 2, 3])
        return self.observe(), {}

    def observe(self):
        return {"achieved_goal": np.float32([self.x]), "desired_goal": np.float32([self.goal])}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1) - 1.0

    def step(self, action):
        self.x += action - 1
        reward = (self.x == self.goal) - 1 + self.extra(self.x, self.goal, action)
        return self.observe(), reward, self.x == self.goal, abs(self.x) == 5, {}


@pytest.mark.parametrize(
    ("extra", "is_of_goal"),
    [
        (lambda x, goal, action: -0.1 * abs(x - goal), True),
        (lambda x, goal, action: (x == goal) - 0.5 * (action != 1), True),
        (lambda x, goal, action: -0.5 * (action != 1), False),
        (lambda x, goal, action: -9.0 * (abs(x) == 5), False),
        (lambda x, goal, action: np.random.normal(), False),
    ],
    ids=["shaping", "a bonus and a cost", "a cost", "a cliff", "noise"],
)
def test_only_an_extra_that_follows_the_goal_is_refused(extra, is_of_goal):
    refused = pytest.raises(UsageError, match="depends on the goal")
    with refused if is_of_goal else contextlib.nullcontext():
        steps = replayed(Walk, extra=extra)
        assert steps["reward"].std() > 0
