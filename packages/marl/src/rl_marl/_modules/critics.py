"""The parts of a team's critic."""

import math
from collections.abc import Sequence
from typing import Protocol

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn

from rl_core.nn import Critic, RunningMoments
from rl_marl._networks.mlp_and_conv import MultiAgentMLP

_LEAST_SCALE = 0.1  # targets that hardly vary would otherwise blow up the last layer


class Features(Protocol):
    """A network that turns the entries `in_keys` into `out_features` numbers."""

    out_features: int

    @property
    def in_keys(self) -> Sequence[NestedKey]: ...

    def __call__(self, td: TensorDictBase, /) -> Tensor: ...


class Centralized(nn.Module):
    """Each agent's value from one vector: the global state, or the team's observations joined."""

    def __init__(self, network: nn.Module, size: int, *, joins: bool) -> None:
        super().__init__()
        self.network, self.size, self.joins = network, size, joins

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(-2) if self.joins else x
        if isinstance(self.network, MultiAgentMLP):
            return self.network(x.unsqueeze(-2).expand(*x.shape[:-1], self.size, -1))
        return self.network(x).unsqueeze(-1)


class WithOthers(nn.Module):
    """One vector for a side: the features of a team's agents, followed by the other teams'."""

    def __init__(self, agents: Features, size: int, others: Features) -> None:
        super().__init__()
        self.agents, self.others = agents, others
        self.in_keys = [*agents.in_keys, *others.in_keys]
        self.out_features = agents.out_features * size + others.out_features

    def forward(self, td: TensorDictBase) -> Tensor:
        return torch.cat([self.agents(td).flatten(-2), self.others(td)], -1)


class WithState(nn.Module):
    """Each agent's features, followed by those of the global state or of the other teams."""

    def __init__(self, agents: Features, state: Features) -> None:
        super().__init__()
        self.agents, self.state = agents, state
        self.in_keys = [*agents.in_keys, *state.in_keys]
        self.out_features = agents.out_features + state.out_features

    def forward(self, td: TensorDictBase) -> Tensor:
        own, shared = self.agents(td), self.state(td)
        return torch.cat([own, shared.unsqueeze(-2).expand(*own.shape[:-1], -1)], -1)


class Attention(nn.Module):
    """Each agent's embedding, followed by what it gathers from those of all that are present.

    No weight depends on the number of agents or on their order.
    """

    def __init__(self, encoder: Features, width: int, activation: nn.Module) -> None:
        super().__init__()
        self.encoder, self.heads = encoder, math.gcd(width, 4)
        self.embed = nn.Sequential(nn.Linear(encoder.out_features, width), activation)
        self.project = nn.Linear(width, 3 * width)
        self.in_keys = list(dict.fromkeys([*encoder.in_keys, "mask"]))
        self.out_features = 2 * width

    def forward(self, td: TensorDictBase) -> Tensor:
        own = self.embed(self.encoder(td))
        projected = self.project(own).unflatten(-1, (3, self.heads, -1))
        query, key, value = (x.transpose(-2, -3) for x in projected.unbind(-3))
        scores = query @ key.mT / math.sqrt(query.shape[-1])  # [*batch, heads, agents, agents]
        if "mask" in td:
            scores = scores.where(td["mask"].mT.unsqueeze(-3), torch.finfo(scores.dtype).min)
        gathered = (scores.softmax(-1) @ value).transpose(-2, -3).flatten(-2)
        return torch.cat([own, gathered], -1)


class NormalizedCritic(Critic):
    """Its network learns standardised values, and `state_value` is in the rewards' units.

    When the statistics move, the last layer is rescaled so that the values stay as they were. This
    is PopArt (van Hasselt et al. 2016, arXiv:1602.07714).
    """

    def __init__(self, encoder: Features, network: nn.Module) -> None:
        super().__init__(encoder, network)
        self.moments = RunningMoments()

    @property
    def value_scale(self) -> Tensor:
        return self.moments.var.sqrt().clamp(min=_LEAST_SCALE)

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        standard = self.network(self.encoder(td))
        return td.set("state_value", standard * self.value_scale + self.moments.mean)

    @torch.no_grad()
    def update_value_statistics(self, targets: Tensor) -> None:
        mean, scale = self.moments.mean.clone(), self.value_scale
        self.moments.update(targets)
        last = [layer for layer in self.network.modules() if isinstance(layer, nn.Linear)][-1]
        last.weight.mul_(scale / self.value_scale)
        last.bias.copy_((last.bias * scale + mean - self.moments.mean) / self.value_scale)
