"""Envs whose reward is their `level`, so that a batch shows which level each had."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from toy_teams import Skirmish

from rl_core import Categorical, Unbounded
from rl_envs import TensorTask


class Level(gymnasium.Env):
    """Lasts 3 steps. It succeeds if its last action is 1, which it also shows."""

    action_space = spaces.Discrete(2)

    def __init__(self, level=1, width=2):
        self.level, self.observation_space = level, spaces.Box(0, 9, (width,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(self.observation_space.shape, np.float32), {"time": 0, "is_success": False}

    def step(self, action):
        self.time += 1
        info = {"time": self.time, "stats": {"level": self.level}, "text": "not a number"}
        if ended := self.time == 3:
            info["is_success"] = bool(action == 1)
        seen = np.resize([self.time, action], self.observation_space.shape).astype(np.float32)
        return seen, float(self.level), ended, False, info

    def raise_level(self, by=1):
        self.level += by
        return self.level


class LevelTask(TensorTask):
    observation_spec, action_spec = Unbounded(2), Categorical(2)

    def __init__(self, level: float = 1.0):
        self.level = level

    def reset(self, rng):
        return torch.zeros(2)

    def step(self, state, action, rng):
        state = torch.stack([state[0] + 1, action.float()])
        return state, self.level + 0 * state[0], state[0] == 3

    def info(self, state):
        success = torch.where(state[0] == 3, state[1], torch.nan)
        return {"is_success": success, "time": state[0]}

    def raise_level(self, by=1):
        self.level += by
        return self.level


class LevelSkirmish(Skirmish):
    """Each agent's info has the step, and blue's also the level."""

    level = 1

    def step(self, actions):
        observations, rewards, terminated, truncated, infos = super().step(actions)
        infos = {agent: {"time": self.time} for agent in infos}
        infos["blue"]["level"] = self.level
        return observations, dict.fromkeys(rewards, self.level), terminated, truncated, infos


class Keep:
    """A hook that keeps each batch."""

    def __init__(self):
        self.batches = []

    def rl_batch_collected(self, batch):
        self.batches.append(batch.clone())


LEVEL = {
    "frames": 96,
    "compile": False,
    "env": {"id": "levels:Level", "num_envs": 4},
    "module": {"hidden": [4]},
    "collector": {"steps": 6},
    "learner": {"epochs": 1},
}
_TENSOR = {"env.name": "tensor", "env.id": "levels:LevelTask"}
_WRAPPED = ["gymnasium.wrappers:RecordEpisodeStatistics"]
ARRANGEMENTS = {
    "copies": {},
    "wrapped, transformed": {"env.wrappers": _WRAPPED, "env.transforms": [{"name": "reward-sum"}]},
    "gymnasium's processes": {"env.vectorization_mode": "async", "env.wrappers": _WRAPPED},
    "env workers": {"env.num_workers": 2},
    "sync": {"collector.name": "sync", "env.num_envs": 2},
    "async": {"collector.name": "async"},
    "recurrent": {"module.name": "recurrent"},
    "tensor": _TENSOR,
    "tensor, compiled": _TENSOR | {"compile": True},
    "tensor, in workers": _TENSOR | {"env.num_workers": 2},
}
