"""A goal env of your own, which DQN solves only with hindsight replay."""

import gymnasium
import numpy as np

import rl_train


class BitFlip(gymnasium.Env):
    """Flip one bit in each step, until all are as in the goal. Each other step costs 1."""

    def __init__(self, bits: int = 15):
        self.bits = bits
        row = gymnasium.spaces.Box(0, 1, (bits,))
        self.observation_space = gymnasium.spaces.Dict(achieved_goal=row, desired_goal=row)
        self.action_space = gymnasium.spaces.Discrete(bits)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, self.bits)).astype(np.float32)
        return self.observe(), {}

    def step(self, action):
        self.state[action] = 1 - self.state[action]
        reward = self.compute_reward(self.state, self.goal, {})
        solved = bool(self.compute_terminated(self.state, self.goal, {}))
        return self.observe(), reward, solved, False, {"is_success": solved}

    def observe(self):
        return {"achieved_goal": self.state.copy(), "desired_goal": self.goal.copy()}

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1)

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0


RECIPE = {
    "frames": 30_000,
    "threads": 1,
    "env": {"id": BitFlip, "max_episode_steps": 15, "info_keys": ["is_success"]},
    "module": {"hidden": [256], "eps_end": 0.1},
    "loss": {"name": "dqn", "gamma": 0.9, "target_update_interval": 50},
    "buffer": {"name": "hindsight", "batch_size": 128},
    "learner": {"learning_rate": 2e-3, "updates_per_frame": 0.125},
}

if __name__ == "__main__":
    print(rl_train.evaluate(rl_train.train(RECIPE)))
