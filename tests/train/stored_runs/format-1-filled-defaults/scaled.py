from rl_core.nn import ActorCritic
from rl_objectives import ClipPPOLoss


class Module(ActorCritic):
    provides = ("scale",)
    scale = 0.25


class Loss(ClipPPOLoss):
    def __init__(self, actor_network, critic_network, scale: float = 0.0):
        super().__init__(actor_network, critic_network, critic_coeff=scale)
