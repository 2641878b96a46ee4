import gymnasium
import numpy as np


class Film(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (32,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.np_random.random(32, np.float32), {}

    def step(self, action):
        self.time += 1
        seen = self.np_random.random(32, np.float32)
        return seen, float(action), False, self.time == 7, {"effort": action}
