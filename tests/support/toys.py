"""Tiny envs whose right behaviour can be worked out by hand."""

import gc
import sys
import tracemalloc

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict

from rl_core import Categorical, Composite, Env, Unbounded, hookimpl


class Counter(Env):
    """Observes its step count and episode number, and pays the action. Ends after `length`."""

    def __init__(self, length: int = 3):
        self.length, self.count, self.episode = length, 0, -1
        self.batch_size = torch.Size()
        self.observation_spec = Composite(observation=Unbounded(2))
        self.action_spec = Categorical(2)
        self.seed, self.closed = None, False

    def observe(self):
        return torch.tensor([self.count, self.episode], dtype=torch.float32)

    def reset(self, td=None):
        self.count, self.episode = 0, self.episode + 1
        return TensorDict(observation=self.observe())

    def step(self, td):
        self.count += 1
        done = torch.tensor([self.count == self.length])
        td["next"] = TensorDict(
            observation=self.observe(),
            reward=td["action"].float().reshape(1),
            terminated=done,
            truncated=torch.tensor([False]),
            done=done,
        )
        return td

    def set_seed(self, seed):
        self.seed = seed

    def close(self):
        self.closed = True


class GymCounter(gymnasium.Env):
    """The same for Gymnasium. Even episodes terminate and odd ones are truncated."""

    observation_space = spaces.Box(0, np.inf, (2,), np.float64)
    action_space = spaces.Discrete(2)

    def __init__(self, length=3, nan_at=None):
        self.length, self.nan_at, self.count, self.episode, self.total = length, nan_at, 0, -1, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count, self.episode = 0, self.episode + 1
        return np.array([0.0, self.episode]), {}

    def step(self, action):
        self.count, self.total = self.count + 1, self.total + 1
        end, even = self.count == self.length, self.episode % 2 == 0
        observation = np.array([np.nan if self.total == self.nan_at else self.count, self.episode])
        return observation, int(action), end and even, end and not even, {}


class Echo(gymnasium.Env):
    """Draws observations from any space, and keeps the actions that reach it."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space
        self.actions, self.seen = [], []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.seen.append(self.observation_space.sample())
        return self.seen[-1], {}

    def step(self, action):
        self.actions.append(action)
        self.seen.append(self.observation_space.sample())
        return self.seen[-1], 0.0, len(self.actions) % 5 == 0, False, {}


class Match(gymnasium.Env):
    """Pays up to 1 a step, for two steps, for an action that matches the observed sign."""

    observation_space = spaces.Box(-1, 1, (1,))

    def __init__(self, kind="discrete"):
        self.kind = kind
        choice, force = spaces.Discrete(2), spaces.Box(-1, 1, (1,))
        self.action_space = {
            "discrete": choice,
            "continuous": force,
            "multi": spaces.MultiDiscrete([2, 3]),
            "mixed": spaces.Dict(choice=choice, force=force),
        }[kind]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.draw(), {}

    def draw(self):
        self.sign = int(self.np_random.choice([-1, 1]))
        return np.array([self.sign], np.float32)

    def step(self, action):
        def choice(x):
            return float(x == (self.sign > 0))

        def force(x):
            return 1 - abs(float(x[0]) - self.sign / 2)

        reward = {
            "discrete": lambda: choice(action),
            "continuous": lambda: force(action),
            "multi": lambda: (choice(action[0]) + choice(action[1])) / 2,
            "mixed": lambda: (choice(action["choice"]) + force(action["force"])) / 2,
        }[self.kind]()
        self.count += 1
        return self.draw(), reward, self.count == 2, False, {}


for _env in (GymCounter, Echo, Match):
    gymnasium.register(f"{_env.__name__}-v0", f"toys:{_env.__name__}", disable_env_checker=True)


class SavedCounter(Counter):
    def __init__(self, length: int = 3, reward: float = 1.0):
        super().__init__(length)
        self.reward = reward

    def step(self, td):
        td = super().step(td)
        return td.set(("next", "reward"), td["next", "reward"] * self.reward)

    def state_dict(self):
        return {"count": self.count, "episode": self.episode}

    def load_state_dict(self, state):
        vars(self).update(state)


class Census:
    """Notes the memory that Python holds after 640 frames and after 6,400."""

    def __init__(self):
        self.sizes = []

    @hookimpl
    def rl_iteration_end(self, run):
        if run.frames in (640, 6400):
            gc.collect()
            sys._clear_type_cache()  # it fills slowly, up to a fixed size
            self.sizes.append(tracemalloc.get_traced_memory()[0])


class Recall(gymnasium.Env):
    """Shows a sign at its first step only, and pays 1 for naming it after `delay` blank steps."""

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, delay=4):
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, self.count = int(self.np_random.choice([-1, 1])), 0
        return np.array([self.sign, 0], np.float32), {}

    def step(self, action):
        over = self.count == self.delay
        self.count += 1
        asking = np.array([0, self.count == self.delay], np.float32)
        return asking, float(over and action == (self.sign > 0)), over, False, {}


class Spot(gymnasium.Env):
    """Shows a bright square at the top or the bottom of an image, and pays for saying which."""

    action_space = spaces.Discrete(2)

    def __init__(self, size=12):
        self.size, self.observation_space = size, spaces.Box(0, 255, (size, size, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.half, column = self.np_random.integers([2, self.size - 3])
        image = self.np_random.integers(0, 40, self.observation_space.shape, np.uint8)
        row = self.half * (self.size - 3)
        image[row : row + 3, column : column + 3] = 255
        return image, {}

    def step(self, action):
        reward = float(action == self.half)
        return np.zeros(self.observation_space.shape, np.uint8), reward, True, False, {}


class Drift(gymnasium.Env):
    """Each frame is new noise."""

    observation_space = gymnasium.spaces.Box(0, 255, (12, 12), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.integers(256, size=(12, 12), dtype=np.uint8), {}

    def step(self, action):
        return self.reset()[0], float(action), False, False, {}
