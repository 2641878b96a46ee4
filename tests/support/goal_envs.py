"""Goal envs whose rewards can be worked out by hand."""

import gymnasium
import numpy as np


class Line(gymnasium.Env):
    """Walks from 0 in steps of 1 or 2, towards a goal of 100 that it has no time to reach."""

    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, length=5):
        self.length, self.prize = length, 1.0
        place = gymnasium.spaces.Box(0, 100, (1,), np.float64)
        self.observation_space = gymnasium.spaces.Dict(
            observation=place, achieved_goal=place, desired_goal=place
        )

    def reset(self, *, seed=None, options=None):
        self.place = self.time = 0
        return self.observe(), {}

    def observe(self):
        values = {"observation": self.time, "achieved_goal": self.place, "desired_goal": 100}
        return {key: np.array([x], float) for key, x in values.items()}

    def step(self, action):
        self.place, self.time = self.place + 1 + int(action), self.time + 1
        seen, info = self.observe(), {"effort": float(action)}
        reward = self.compute_reward(seen["achieved_goal"], seen["desired_goal"], info)
        return seen, reward, self.crashed(), self.time == self.length, info

    def crashed(self):
        return False

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.prize * (achieved_goal == desired_goal)[..., 0]


class Ending(Line):
    """Its goal ends an episode, and so does a crash at the last step. It takes no batches."""

    def crashed(self):
        return self.time == self.length

    def compute_reward(self, achieved_goal, desired_goal, info):
        return float(np.linalg.norm(achieved_goal - desired_goal) == 0) - info["effort"] / 10

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(np.linalg.norm(achieved_goal - desired_goal) == 0)


class Unscored(Line):
    compute_reward = None
