"""A convolutional feature extractor of your own, on a game that is seen as pixels."""

import gymnasium
import numpy as np
from torch import nn

import rl_train


class Catch(gymnasium.Env):
    """A ball falls, and a paddle on the bottom row must be under it. Random play returns -0.6."""

    observation_space = gymnasium.spaces.Box(0, 255, (1, 6, 5), np.uint8)
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, self.ball, self.paddle = 0, self.np_random.integers(5), 2
        return self.draw(), {}

    def step(self, action):
        self.row, self.paddle = self.row + 1, np.clip(self.paddle + action - 1, 0, 4)
        landed = self.row == 5
        return self.draw(), landed * (1.0 if self.paddle == self.ball else -1.0), landed, False, {}

    def draw(self):
        image = np.zeros((1, 6, 5), np.uint8)
        image[0, self.row, self.ball] = image[0, 5, self.paddle] = 255
        return image


class Convolutions(nn.Sequential):
    """Gets `[batch, channels, height, width]` floats from 0 to 1, and gives `[batch, features]`."""

    def __init__(self, spec, width: int = 8):
        super().__init__(nn.Conv2d(spec.shape[0], width, 3, padding=1), nn.ReLU(), nn.Flatten())


if __name__ == "__main__":
    recipe = {
        "frames": 15_000,
        "env": {"id": Catch},
        "module": {"encoder": {"name": Convolutions, "width": 16}},
        "loss": {"normalize_advantage": True},
    }
    print(rl_train.evaluate(rl_train.train(recipe)))
