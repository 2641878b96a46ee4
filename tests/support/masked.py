"""One game, with its action mask in each of the places where Gymnasium envs keep one."""

import gymnasium
import numpy as np
from gymnasium import spaces


class InInfo(gymnasium.Env):
    """Observes a number from 0 to 3, and raises if the action is that number."""

    observation_space = spaces.Discrete(4)
    action_space = spaces.Discrete(4)

    def allowed(self):
        return (np.arange(4) != self.banned).astype(np.int8)

    def output(self):
        return self.banned, {"action_mask": self.allowed()}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.banned = int(self.np_random.integers(4))
        return self.output()

    def step(self, action):
        assert np.ravel(action)[-1] != self.banned, "a masked action was taken"
        self.banned = int(self.np_random.integers(4))
        observation, info = self.output()
        return observation, 1.0, bool(self.np_random.random() < 0.3), False, info


class InMethod(InInfo):
    def output(self):
        return self.banned, {}

    def action_masks(self):
        return self.allowed().astype(bool).tolist()


class InObservation(InInfo):
    observation_space = spaces.Dict(
        observation=spaces.Discrete(4), action_mask=spaces.MultiBinary(4)
    )

    def output(self):
        return {"observation": self.banned, "action_mask": self.allowed()}, {}


class TwoChoices(InInfo):
    action_space = spaces.MultiDiscrete([2, 4])

    def __init__(self, joined=False):
        self.joined = joined

    def output(self):
        parts = (np.array([0, 1], np.int8), self.allowed())
        return self.banned, {"action_mask": np.concatenate(parts) if self.joined else parts}
