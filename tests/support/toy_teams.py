"""A PettingZoo env with everything awkward in it, whose right behaviour is plain to see."""

import pickle

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from rl_marl import PettingZooWrapper


class Skirmish(ParallelEnv):
    """Lasts 4 steps. red_0 dies in step 2, and red_2 turns up after step 1.

    Reds see the step and a secret bit, may not take action 0, and are paid 1 for action 1 + bit.
    The lone blue is paid for a force near 0.5.
    """

    metadata = {"name": "skirmish"}  # noqa: RUF012
    possible_agents = ("red_0", "blue", "red_1", "red_2")

    def __init__(self, masks="observation", has_state=True):
        self.masks, self.has_state, self.rng = masks, has_state, np.random.default_rng()
        self.state_space = spaces.Box(0, 4, (2,))
        self.received = []

    def observation_space(self, agent):
        if agent == "blue":
            return spaces.Discrete(5, start=10)
        box = spaces.Box(0, 4, (2,))
        masked = spaces.Dict(observation=box, action_mask=spaces.MultiBinary(3))
        return masked if self.masks == "observation" else box

    def action_space(self, agent):
        return spaces.Box(0, 1, (1,)) if agent == "blue" else spaces.Discrete(3)

    def state(self):
        if not self.has_state:
            raise NotImplementedError
        return np.array([self.time, self.bit], np.float32)

    def observe(self, agents):
        self.bit = int(self.rng.integers(2))
        seen, mask = np.array([self.time, self.bit], np.float32), np.array([0, 1, 1], np.int8)
        red = {"observation": seen, "action_mask": mask} if self.masks == "observation" else seen
        observations = {x: 10 + self.time if x == "blue" else red for x in agents}
        in_info = self.masks == "info"
        return observations, {
            x: {"action_mask": mask} if in_info and x != "blue" else {} for x in agents
        }

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.time, self.agents = 0, ["red_0", "blue", "red_1"]
        return self.observe(self.agents)

    def step(self, actions):
        assert list(actions) == self.agents
        assert all(Skirmish.action_space(self, x).contains(action) for x, action in actions.items())
        self.received.append(actions)
        rewards = {
            x: 1 - abs(action[0] - 0.5) * 2 if x == "blue" else float(action == 1 + self.bit)
            for x, action in actions.items()
        }
        self.time += 1
        present = [*self.agents, *["red_2"] * (self.time == 1)]
        terminated = {x: x == "red_0" and self.time == 2 for x in present}
        truncated = dict.fromkeys(present, self.time == 4)
        self.agents = [x for x in present if not (terminated[x] or truncated[x])]
        observations, infos = self.observe(present)
        return observations, rewards, terminated, truncated, infos


class SavedSkirmish(PettingZooWrapper):
    """The same in an env that can be checkpointed, with one kind of action for both teams."""

    def __init__(self, actions: str = "discrete", sides=None, has_state=True):
        super().__init__(_Alike(actions, has_state), sides=sides, individual_rewards=True)

    def state_dict(self):
        return {"pickled": pickle.dumps(vars(self))}

    def load_state_dict(self, state):
        vars(self).update(pickle.loads(state["pickled"]))


class _Alike(Skirmish):
    def __init__(self, actions, has_state):
        super().__init__("observation" if actions == "discrete" else None, has_state)
        self.discrete = actions == "discrete"

    def action_space(self, agent):
        return spaces.Discrete(3) if self.discrete else spaces.Box(0, 1, (1,))

    def step(self, actions):
        if self.discrete:
            actions["blue"] = np.float32([actions["blue"] / 2])
        else:
            actions = {k: x if k == "blue" else 1 + int(x[0] > 0.5) for k, x in actions.items()}
        return super().step(actions)
