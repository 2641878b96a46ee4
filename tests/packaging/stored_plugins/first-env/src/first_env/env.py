import torch
from tensordict import TensorDict

from rl_core import Bounded, Categorical, Composite, Env


class Corridor(Env):
    """Walk to the far end. Action 0 goes back and 1 goes on; each step costs 0.1.

    This is one env with no batch axis. A recipe's `num_envs` makes copies of it.

    Args:
        length: How far the end is.
        max_steps: Truncate an episode after this many steps.
    """

    def __init__(self, length: int = 8, max_steps: int = 50):
        self.length, self.max_steps = length, max_steps
        self.batch_size = torch.Size([])
        self.observation_spec = Composite(observation=Bounded(0, 1, shape=(1,)))
        self.action_spec = Categorical(2)
        self.random = torch.Generator()

    def set_seed(self, seed):
        self.random.manual_seed(seed)

    def reset(self, td=None):
        self.position = int(torch.randint((self.length + 1) // 2, (), generator=self.random))
        self.steps = 0
        return TensorDict(observation=self.observe())

    def step(self, td):
        self.position = max(self.position + (1 if td["action"] == 1 else -1), 0)
        self.steps += 1
        terminated = self.position == self.length  # the task is over: nothing follows
        truncated = self.steps == self.max_steps  # we stopped watching: more would have followed
        td["next"] = TensorDict(
            observation=self.observe(),
            reward=torch.tensor([1.0 if terminated else -0.1]),
            terminated=torch.tensor([terminated]),
            truncated=torch.tensor([truncated]),
            done=torch.tensor([terminated or truncated]),
        )
        return td

    def observe(self):
        return torch.tensor([self.position / self.length])
