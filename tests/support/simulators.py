"""Batched simulators in each style, on one task whose right data is known.

Row `i` sees `[i, time]`, is paid its action, and ends after `3 + i` steps: in a terminal state if
`i` is odd, and otherwise by a time-out. All of them write every step into the same buffers.
"""

from types import SimpleNamespace
from typing import ClassVar

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from rsl_rl.env import VecEnv
from stable_baselines3.common.vec_env import DummyVecEnv
from tensordict import TensorDict


class Lab(gymnasium.Env):
    """In the style of Isaac Lab. `final` is the key under which it gives the last observations."""

    is_vector_env = True
    alive: ClassVar[list] = []

    def __init__(self, num_envs, final=None, seed=0, finite=False):
        assert not Lab.alive, "there can be only one"
        Lab.alive.append(self)
        self.num_envs, self.final, self.given_seed, self.seeds = num_envs, final, seed, []
        self.cfg = SimpleNamespace(is_finite_horizon=finite)
        self.single_action_space = spaces.Box(-1, 1, (1,))
        self.rows = torch.arange(num_envs)
        self.seen = torch.stack([self.rows, 0 * self.rows], 1).float()
        self.secret, self.reward = torch.zeros(num_envs, 3), torch.zeros(num_envs)
        self.terminated, self.truncated = torch.zeros(2, num_envs, dtype=torch.bool)
        self.extras, self.bonus = {}, 0.0

    def reset(self, seed=None, options=None):
        self.seeds.append(seed)
        self.seen[:, 1] = 0
        return {"policy": self.seen, "critic": self.secret}, self.extras

    def step(self, action):
        self.reward.copy_(action[:, 0] + self.bonus)
        action.zero_()
        self.seen[:, 1] += 1
        ended = self.seen[:, 1] >= 3 + self.rows
        self.terminated.copy_(ended & (self.rows % 2 == 1))
        self.truncated.copy_(ended & ~self.terminated)
        self.extras |= {"time": self.seen[:, 1].clone(), "terms": {"one": self.rows * 0 + 1}}
        self.extras["log"] = {"/Episode/rows": self.rows.float(), "level": 2, "name": "text"}
        if self.final == "overwritten":
            self.extras["final_obs"] = {"policy": self.seen}
        elif self.final and ended.any():
            self.extras[self.final] = {"policy": self.seen.clone()}
        self.seen[ended, 1] = 0
        observation = {"policy": self.seen, "critic": self.secret}
        return observation, self.reward, self.terminated, self.truncated, self.extras

    def close(self):
        Lab.alive.clear()


class SavedLab(Lab):
    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen.copy_(state["seen"])


class Legged(VecEnv):
    """On rsl_rl's own base class, which has no reset."""

    num_actions = 1

    def __init__(self, num_envs, final=None):
        self.num_envs, self.final, self.rows = num_envs, final, torch.arange(num_envs)
        self.max_episode_length = 3 + self.rows
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.int64)

    def get_observations(self):
        seen = torch.stack([self.rows, self.episode_length_buf], 1).float()
        return TensorDict(policy=seen, critic=torch.zeros(self.num_envs, 3), batch_size=len(seen))

    def step(self, actions):
        self.episode_length_buf += 1
        done = self.episode_length_buf >= self.max_episode_length
        extras = {"time_outs": done & (self.rows % 2 == 0), "time": self.episode_length_buf.clone()}
        extras |= {self.final: self.get_observations()} if self.final else {}
        self.episode_length_buf[done] = 0
        return self.get_observations(), actions[:, 0], done.long(), extras


class One(gymnasium.Env):
    observation_space = spaces.Dict(policy=spaces.Box(0, 99, (2,)))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, row=0):
        self.row = row

    def reset(self, seed=None, options=None):
        self.time = 0
        return {"policy": np.array([self.row, 0], "f")}, {}

    def step(self, action):
        self.time += 1
        ended, odd = self.time == 3 + self.row, self.row % 2 == 1
        seen = {"policy": np.array([self.row, self.time], "f")}
        return seen, float(action[0]), ended and odd, ended and not odd, {"time": self.time}


def sb3(num_envs):
    return DummyVecEnv([lambda row=row: One(row) for row in range(num_envs)])


def vector(num_envs, mode="SameStep"):
    makers = [lambda row=row: One(row) for row in range(num_envs)]
    return gymnasium.vector.SyncVectorEnv(makers, autoreset_mode=mode)


def pool(num_envs, seed):
    import envpool

    return envpool.make_gymnasium("CartPole-v1", num_envs=num_envs, seed=seed, num_threads=1)
