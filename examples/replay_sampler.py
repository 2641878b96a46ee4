"""A replay sampler that favours recent experience."""

import torch

import rl_train
from rl_offpolicy import Sampler


class RecentSampler(Sampler):
    """Draws a `share` of each sample from the newest `window` rows, and the rest from all."""

    def __init__(self, window: int = 1000, share: float = 0.5):
        self.window, self.share = window, share

    def sample(self, buffer, batch_size):
        recent = int(batch_size * self.share)
        ages = torch.randint(min(self.window, len(buffer)), (recent,))
        newest = (buffer.written - 1 - ages) % len(buffer)
        return torch.cat([newest, torch.randint(len(buffer), (batch_size - recent,))])


if __name__ == "__main__":
    changes = {"frames": 8_000, "sampler": {"name": RecentSampler, "window": 2000}}
    run = rl_train.train("cartpole-dqn", overrides=changes)
    print(rl_train.evaluate(run, episodes=10))
