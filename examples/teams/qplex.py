"""QPLEX (Wang et al. 2021, arXiv:2008.01062), as a mixer for the loss "qmix".

Unlike QMIX, it can represent any value whose best joint action is made of each agent's best. It
may still settle on a worse joint action, if the best one is among the worst on average. In a
recipe, take `module.mixer = "qplex.py:QPLEXMixer"`.
"""

import torch
from torch import nn
from torch.nn import functional


class QPLEXMixer(nn.Module):
    """Adds up the agents' values, and weighs their advantages by the state and the joint action.

    Its constructor and its `forward` get the arguments that they name.
    """

    def __init__(self, state_shape, n_agents, n_actions, mixing_embed_dim):
        super().__init__()

        def network(inputs):
            first = nn.Linear(inputs, mixing_embed_dim)
            return nn.Sequential(first, nn.ReLU(), nn.Linear(mixing_embed_dim, n_agents))

        (width,), self.n_actions = state_shape, n_actions
        self.scale, self.shift = network(width), network(width)
        self.importance = network(width + n_agents * n_actions)

    def forward(self, chosen_action_value, state, action_value, action, action_mask):
        chosen, scale = chosen_action_value.squeeze(-1), functional.softplus(self.scale(state))
        advantage = chosen - action_value.where(action_mask, -torch.inf).amax(-1)  # 0 or less
        joint = functional.one_hot(action, self.n_actions).flatten(-2)
        importance = functional.softplus(self.importance(torch.cat([state, joint], -1)))
        values = (
            scale * chosen + self.shift(state) + (importance - 1) * (scale * advantage).detach()
        )
        return values.sum(-1, keepdim=True)
