"""Envs that hand over whatever a test tells them to."""

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

CHOICE = spaces.Discrete(2)


class Scripted(gymnasium.Env):
    """Starts with `first` (by default, a sample) and `first_info`; each step gives the rest."""

    def __init__(
        self,
        space=CHOICE,
        observation=0,
        *,
        actions=CHOICE,
        reward=0.0,
        terminated=False,
        truncated=False,
        info=None,
        first=None,
        first_info=None,
    ):
        self.observation_space, self.action_space = space, actions
        self.start = space.sample() if first is None else first, first_info or {}
        self.outcome = observation, reward, terminated, truncated, info or {}

    def reset(self, *, seed=None, options=None):
        return self.start

    def step(self, action):
        return self.outcome


class ScriptedTeam(ParallelEnv):
    """Two agents, each with a `Scripted` env of its own. They never leave `agents`."""

    metadata = {}  # noqa: RUF012
    possible_agents = ("red_0", "red_1")

    def __init__(self, *args, **options):
        self.env = Scripted(*args, **options)

    def observation_space(self, agent):
        return self.env.observation_space

    def action_space(self, agent):
        return self.env.action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return [dict.fromkeys(self.agents, x) for x in self.env.reset()]

    def step(self, actions):
        return [dict.fromkeys(self.agents, x) for x in self.env.step(None)]


class Thermostat(gymnasium.Env):
    """Pays most for `best` degrees."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Box(16, 28, (1,))

    def __init__(self, best=22):
        self.best = best

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), -abs(action[0] - self.best), True, False, {}
