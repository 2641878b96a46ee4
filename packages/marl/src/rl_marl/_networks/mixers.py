"""Mixers, which make a team's action value of its agents' values."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

_FIRST_SPREAD = 0.01  # enough to tell the hidden units apart


class VDNMixer(nn.Module):
    """The sum (Sunehag et al. 2017, arXiv:1706.05296): `[*batch, n_agents, 1]` to `[*batch, 1]`.

    Args:
        n_agents: How many agents.
        device: Unused, since it has no weights.
    """

    needs_state = False

    def __init__(self, n_agents: int, device: torch.device | str | None = None) -> None:
        super().__init__()
        self.n_agents = n_agents

    def forward(self, chosen_action_value: Tensor) -> Tensor:
        _check_values(chosen_action_value, self.n_agents)
        return chosen_action_value.sum(-2)


class QMixer(nn.Module):
    """QMIX's network of two layers (Rashid et al. 2018, arXiv:1803.11485).

    The state sets its weights, which are never negative. So the team's value rises with each
    agent's, and the agents' own best actions are together the team's best. It maps
    `[*batch, n_agents, 1]` and `[*batch, *state_shape]` to `[*batch, 1]`. Its state dict is that of
    TorchRL's class.

    It starts close to the sum of the agents' values. With torch's usual first weights, a team's
    first values can be several times any return, which sparse rewards take very long to undo.

    Args:
        state_shape: The global state's, without batch axes.
        mixing_embed_dim: The size of the hidden layer.
        n_agents: How many agents.
        device: Where to put the weights.
    """

    needs_state = True

    def __init__(
        self,
        state_shape: Sequence[int],
        mixing_embed_dim: int,
        n_agents: int,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.state_shape, self.n_agents = torch.Size(state_shape), n_agents
        inputs, hidden = math.prod(state_shape), mixing_embed_dim
        self.hyper_w_1 = nn.Linear(inputs, n_agents * hidden)
        self.hyper_b_1 = nn.Linear(inputs, hidden)
        self.hyper_w_final = nn.Linear(inputs, hidden)
        self.V = nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, 1))
        with torch.no_grad():
            for layer in (self.hyper_w_1, self.hyper_b_1, self.hyper_w_final, self.V[-1]):
                for parameter in layer.parameters():
                    parameter.mul_(_FIRST_SPREAD)
            for layer in (self.hyper_w_1, self.hyper_w_final):
                layer.bias.add_(hidden**-0.5)
        self.to(device)

    def forward(self, chosen_action_value: Tensor, state: Tensor) -> Tensor:
        _check_values(chosen_action_value, self.n_agents)
        batch = chosen_action_value.shape[:-2]
        if state.shape != (expected := batch + self.state_shape):
            raise ValueError(f"the state has shape {list(state.shape)}, expected {list(expected)}")
        state = state.reshape(*batch, self.state_shape.numel())
        weights = self.hyper_w_1(state).abs().unflatten(-1, (self.n_agents, -1))
        hidden = functional.elu((chosen_action_value * weights).sum(-2) + self.hyper_b_1(state))
        return (hidden * self.hyper_w_final(state).abs()).sum(-1, keepdim=True) + self.V(state)


def _check_values(values: Tensor, n_agents: int) -> None:
    if values.shape[-2:] != (n_agents, 1):
        raise ValueError(
            f"the values have shape {list(values.shape)}, which should end in {[n_agents, 1]}"
        )
