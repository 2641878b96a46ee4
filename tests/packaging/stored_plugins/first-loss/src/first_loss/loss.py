import torch
from tensordict import TensorDict
from torch import nn


class PenaltyLoss(nn.Module):
    """A proximal policy loss that penalises the squared log-ratio in place of clipping it.

    A recipe passes the module's networks to any component that has these parameter names.

    Args:
        strength: The weight of the penalty.
    """

    def __init__(self, actor_network, critic_network, strength: float = 1.0):
        super().__init__()
        self.actor_network, self.critic_network = actor_network, critic_network
        self.strength = strength

    def forward(self, td):
        # Drop the steps that are not real, and work on a copy: networks write into their input.
        td = td[td["mask"].squeeze(-1)] if "mask" in td else td.copy()
        count = td["advantage"].numel()

        def mean(x):
            return x.sum() / max(count, 1)

        log_ratio = self.actor_network.get_dist(td).log_prob(td["action"]) - td["action_log_prob"]
        gain = log_ratio.exp() * td["advantage"].squeeze(-1)
        error = self.critic_network(td)["state_value"] - td["value_target"]
        return TensorDict(
            loss_objective=mean(self.strength * log_ratio.square() - gain),
            loss_critic=mean(error.square()) / 2,
            kl_approx=mean(-log_ratio).detach(),  # anything not called loss_* is a metric
            count=torch.tensor(count),
        )
