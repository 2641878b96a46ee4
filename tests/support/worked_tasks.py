"""Small tasks whose best policy and true values can be worked out by hand.

Each state has a throttle `u` from 0 to 1: the choices 0 and 1, or an action from 2 to 4. An episode
starts in a random state of the chosen tasks, so one run can learn them all.
"""

from typing import NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv
from runs import TINY

GAMMA = 0.99


class Move(NamedTuple):
    reward: float
    to: str = "end"
    ending: str | None = "terminated"


class State(NamedTuple):
    """What no throttle and full throttle do. In between, each happens with its share of chance."""

    idle: Move
    full: Move
    best: float | None
    """The best throttle, unless it makes no difference."""
    value: float


GAMBLE = Move(1)  # every tenth also costs 30, so it pays -2
STATES = {
    "gamble": State(Move(0), GAMBLE, 0, 0),
    "forced gamble": State(GAMBLE, GAMBLE, None, -2),
    # Both show the prize as their last observation, which counts only where time ran out.
    "time limit": State(Move(1), Move(0, "prize", "truncated"), 1, GAMMA * 2),
    "termination": State(Move(1), Move(0, "prize"), 0, 1),
    "prize": State(Move(2), Move(2), None, 2),
    "now or later": State(Move(1), Move(0, "later", None), 1, GAMMA**2 * 2),
    "later": State(Move(0, "prize", None), Move(0, "prize", None), None, GAMMA * 2),
    # A third choice is masked. Its value is never learnt, and must not be taken for the best.
    "before the mask": State(Move(0, "masked", None), Move(0, "masked", None), None, -GAMMA),
    "masked": State(Move(-2), Move(-1), 1, -1),
    "aim": State(Move(0), Move(0), 0.75, 0),  # it pays -(action - 3.5)²
}
TASKS = {
    "skewed rewards": ["gamble", "forced gamble"],
    "a time limit against a termination": ["time limit", "termination", "prize"],
    "a delayed reward": ["now or later", "later", "prize"],
    "a mask": ["before the mask", "masked"],
    "bounds that exclude zero": ["aim"],
}
NAMES = [*STATES, "end"]


def states_of(tasks):
    return list(dict.fromkeys(state for task in tasks for state in TASKS[task]))


def observation(state):
    return np.float32([state == name for name in NAMES])


def mask(state):
    """The third choice does what the first does, where it is allowed."""
    return np.array([True, True, state != "masked"])


def throttle(action):
    action = np.asarray(action)
    return (
        np.clip(action[..., 0] / 2 - 1, 0, 1) if action.dtype.kind == "f" else 1.0 * (action == 1)
    )


def true_value(state, throttles):
    """Under a policy that draws from `throttles[state]`."""
    u = throttles[state]
    if state == "aim":
        return -np.mean((2 * u - 1.5) ** 2)

    def worth(move):
        ahead = 0 if move.ending == "terminated" else GAMMA * true_value(move.to, throttles)
        return (-2 if move is GAMBLE else move.reward) + ahead

    return (1 - u.mean()) * worth(STATES[state].idle) + u.mean() * worth(STATES[state].full)


class Tasks(gymnasium.Env):
    observation_space = spaces.Box(0, 1, (len(NAMES),))

    def __init__(self, tasks, continuous=False):
        self.starts, self.gambles = states_of(tasks), {}
        self.action_space = spaces.Box(2, 4, (1,)) if continuous else spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.starts[self.np_random.integers(len(self.starts))]
        return observation(self.state), self.info()

    def info(self):
        return {"action_mask": mask(self.state)} if self.action_space.shape == () else {}

    def step(self, action):
        assert self.action_space.contains(action)
        assert self.action_space.shape or mask(self.state)[action]
        return self.move(float(throttle(action)))

    def move(self, u):
        state = STATES[self.state]
        move = state.full if self.np_random.random() < u else state.idle
        reward = -((2 * u - 1.5) ** 2) if self.state == "aim" else move.reward
        if move is GAMBLE:
            count = self.gambles.setdefault(self.state, self.np_random.integers(10))
            self.gambles[self.state] += 1
            reward -= 30 * (count % 10 == 0)
        self.state, ending = move.to, move.ending
        return (
            observation(move.to),
            reward,
            ending == "terminated",
            ending == "truncated",
            self.info(),
        )


class TeamTasks(ParallelEnv):
    """Two agents see the state, and are paid for the mean of their throttles."""

    metadata = {"name": "tasks"}  # noqa: RUF012
    possible_agents = ("agent_0", "agent_1")

    def __init__(self, tasks, continuous=False):
        self.env = Tasks(tasks, continuous)

    def observation_space(self, agent):
        return self.env.observation_space

    def action_space(self, agent):
        return self.env.action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return tuple(dict.fromkeys(self.agents, x) for x in self.env.reset(seed=seed))

    def step(self, actions):
        assert self.env.action_space.shape or mask(self.env.state)[list(actions.values())].all()
        outcome = self.env.move(float(np.mean([throttle(x) for x in actions.values()])))
        self.agents = [] if any(outcome[2:4]) else self.agents
        return tuple(dict.fromkeys(self.possible_agents, x) for x in outcome)


class Sign(gymnasium.Env):
    """One step, which pays 100 for saying if the observation is above 1,000."""

    observation_space, action_space = spaces.Box(0, 2000, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.above = self.np_random.integers(2)
        return np.float32([999 + 2 * self.above]), {}

    def step(self, action):
        return np.float32([1000]), 100.0 * (action == self.above), True, False, {}


QUICK = {
    **TINY,
    "frames": 1000,
    "learner": {"learning_rate": 0.02},
    "loss": {"normalize_advantage": True},
}
"""A recipe that solves `Sign`, given observations near 0."""


class Throttle(gymnasium.Env):
    """One step, which pays the throttle, and one time in `rarity` costs 3 * `rarity` times that."""

    observation_space = action_space = gymnasium.spaces.Box(0, 1, (1,))

    def __init__(self, rarity=10):
        self.rarity, self.steps = rarity, 0

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        cost = 3 * self.rarity * (self.steps % self.rarity == 0)
        return np.ones(1, np.float32), float(action[0]) * (1 - cost), True, False, {}
