import gymnasium
import numpy as np


class Walk(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-9, 9, (2,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.time = self.np_random.uniform(-1, 1), 0
        return np.array([self.place, 0], np.float32), {}

    def step(self, action):
        self.place, self.time = self.place + action - 0.5, self.time + 1
        seen = np.array([self.place, self.time], np.float32)
        return seen, self.place, False, self.time == 7, {}
