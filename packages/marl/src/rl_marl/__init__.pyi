from ._actor_critic import MultiAgentActorCritic as MultiAgentActorCritic
from ._base import MultiAgentNetBase as MultiAgentNetBase
from ._networks import MultiAgentConvNet as MultiAgentConvNet
from ._networks import MultiAgentMLP as MultiAgentMLP
from ._pettingzoo import PettingZooEnv as PettingZooEnv
from ._pettingzoo import PettingZooWrapper as PettingZooWrapper
from ._vmas import VmasEnv as VmasEnv
