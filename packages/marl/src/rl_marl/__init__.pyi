from ._envs.pettingzoo import PettingZooEnv as PettingZooEnv
from ._envs.pettingzoo import PettingZooWrapper as PettingZooWrapper
from ._envs.vmas import VmasEnv as VmasEnv
from ._modules.actor_critic import MultiAgentActorCritic as MultiAgentActorCritic
from ._networks.base import MultiAgentNetBase as MultiAgentNetBase
from ._networks.mlp_and_conv import MultiAgentConvNet as MultiAgentConvNet
from ._networks.mlp_and_conv import MultiAgentMLP as MultiAgentMLP
