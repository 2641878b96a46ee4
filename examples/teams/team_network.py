"""A network across a team's agents: each hears the others before it acts, as in CommNet.

Sukhbaatar et al. 2016, arXiv:1605.07736. A team's policy is always called with an axis of agents
before that of the features, under every loss. In a recipe, name one of the three modules.
"""

import torch
from torch import nn

from rl_core.nn import Memory
from rl_marl import MultiAgentActorCritic
from rl_offpolicy import QValuePolicy, StochasticActorCritic


class Talk(nn.Module):
    """Adds to each agent's features the mean message of the others that are there."""

    def __init__(self, encoder):
        super().__init__()
        self.encoder, width = encoder, encoder.out_features
        self.say = nn.Sequential(nn.Linear(width, 32), nn.Tanh(), nn.Linear(32, width))

    def forward(self, td):
        features = self.encoder(td)  # [*batch, agents, features]
        there = td.get("mask", torch.ones_like(features[..., :1], dtype=torch.bool)).float()
        said = self.say(features) * there
        heard = said.sum(-2, keepdim=True) - said
        return features + heard / (there.sum(-2, keepdim=True) - there).clamp(min=1)


def let_talk(module, networks):
    for network in networks.values():
        owner = network.encoder if isinstance(network.encoder, Memory) else network
        owner.encoder = Talk(owner.encoder)  # so that a memory has what was heard
        network.in_keys = [*network.in_keys, "mask"]
    module.in_keys = [*module.in_keys, *((team, "mask") for team in networks)]


class TalkingActorCritic(MultiAgentActorCritic):
    """For PPO and its kin."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        let_talk(self, self.actor_network)


class TalkingQValues(QValuePolicy):
    """For DQN, VDN and QMIX."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        let_talk(self, self.value_network)


class TalkingSoftActorCritic(StochasticActorCritic):
    """For SAC and MASAC."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        let_talk(self, self.actor_network)
