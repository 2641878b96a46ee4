"""Train on a Gymnasium env of your own, and stop as soon as it is solved."""

import gymnasium
import numpy as np

import rl_train


class Corridor(gymnasium.Env):
    """Walk to the far end. Each step costs 0.1, and arriving pays 1."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, length=8):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        return self.observe(), {}

    def step(self, action):
        self.position = max(self.position + (1 if action else -1), 0)
        arrived = self.position == self.length
        return self.observe(), 1.0 if arrived else -0.1, arrived, False, {}

    def observe(self):
        return np.array([self.position / self.length], np.float32)


class StopWhenSolved:
    def rl_iteration_end(self, run, metrics):
        if "length_mean" in metrics:  # a batch in which no episode ended has none
            run.log("wasted_steps", metrics["length_mean"] - 10)
            if metrics["length_mean"] < 10.5:
                run.stop()


if __name__ == "__main__":
    env = {"id": Corridor, "length": 10, "max_episode_steps": 100}
    run = rl_train.train({"frames": 100_000, "env": env}, hooks=[StopWhenSolved()])
    print(f"Stopped after {run.frames:,} frames. Next: rl-core eval {run.directory}")
