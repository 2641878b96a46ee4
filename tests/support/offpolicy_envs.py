"""Tasks that an off-policy learner solves in a few hundred updates."""

import torch
from tensordict import TensorDict

from rl_core import Bounded, Categorical, Composite, Env, Unbounded


class _TwoSteps(Env):
    """A cue, -1 or 1, shows at the first step. The answer given then is paid at the second."""

    def __init__(self, num_envs=8):
        self.batch_size = torch.Size([num_envs])
        self.observation_spec = Composite(observation=Unbounded(2)).batched(num_envs)

    def reset(self, td=None):
        cue = torch.randint(2, self.batch_size) * 2.0 - 1
        return self._show(torch.stack([cue, torch.zeros_like(cue)], -1))

    def _show(self, observation):
        return TensorDict({"observation": observation}, self.batch_size)

    def step(self, td):
        cue, owed = td["observation"].unbind(-1)
        done, earned = (cue == 0).unsqueeze(-1), self._earned(cue, td)
        following = self._show(torch.stack([torch.zeros_like(cue), earned], -1))
        flags = {"terminated": done, "done": done, "truncated": torch.zeros_like(done)}
        return td.set("next", following.update({"reward": owed.unsqueeze(-1), **flags}))

    def state_dict(self):
        return {"nothing": 0}

    def load_state_dict(self, state):
        pass


class Aim(_TwoSteps):
    """The best action, 4 + cue, earns 1."""

    def __init__(self, num_envs=8):
        super().__init__(num_envs)
        self.action_spec = Bounded(2, 6, 1).batched(num_envs)

    def _earned(self, cue, td):
        return 1 - (td["action"][:, 0] - 4 - cue).abs()


class Pick(_TwoSteps):
    """The best choice, 1 + cue, earns 1. Choice 1 is masked, and is an error."""

    def __init__(self, num_envs=8):
        super().__init__(num_envs)
        self.action_spec = Categorical(3).batched(num_envs)
        entries = {"observation": Unbounded(2), "action_mask": Categorical(2, 3, dtype=torch.bool)}
        self.observation_spec = Composite(entries).batched(num_envs)

    def _show(self, observation):
        allowed = torch.tensor([True, False, True]).repeat(len(observation), 1)
        return super()._show(observation).set("action_mask", allowed)

    def _earned(self, cue, td):
        assert (td["action"] != 1).all()
        return (td["action"] == 1 + cue).float()
