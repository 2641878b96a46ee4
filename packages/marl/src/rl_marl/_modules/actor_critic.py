"""A policy and a critic for each team."""

import copy
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from annotated_types import Interval, MaxLen
from tensordict import TensorDictBase
from torch import Tensor, nn

from rl_core import Composite, UsageError, checked
from rl_core import nn as parts
from rl_core.batch import real_steps
from rl_marl._networks.mlp_and_conv import MultiAgentMLP


class MultiAgentActorCritic(nn.Module):
    """MLP policies and critics for an env with teams, sized from its specs.

    Each agent acts on its own observation. `actor_network` and `critic_network` hold one network
    for each team, so a recipe builds one loss and one estimator for each.

    Args:
        observation_spec: The env's.
        action_spec: The env's.
        groups: The env's teams.
        encoder: A feature extractor of your own for the agents' observations, which maps
            `[batch, *shape]` to `[batch, features]`. Each team has one, for all its agents.
        centralized_critic: A team's critic sees the env's global `state`, or all the team's
            observations if there is none (MAPPO), rather than one agent's own (IPPO).
        share_params: The agents of a team use the same weights. A shared centralised critic runs
            once, with an output for each agent, since their rewards may differ.
        hidden: The layer sizes of the actors, and of the critics.
        activation: What follows each hidden layer.
        normalize_observations: Standardise inputs by running moments, saved with the weights.
        distribution: For continuous actions: a normal, which the env clips to its bounds, or a
            tanh-normal, which stays inside them.
        log_std_init: The logarithm of continuous actions' first standard deviation.
    """

    @checked
    def __init__(
        self,
        observation_spec: Composite,
        action_spec: Composite,
        groups: Sequence[Any],
        *,
        encoder: parts.Encoder | None = None,
        centralized_critic: bool = True,
        share_params: bool = True,
        hidden: Annotated[Sequence[Annotated[int, Interval(ge=1, le=4096)]], MaxLen(64)] = (64, 64),
        activation: Literal["tanh", "relu", "elu", "gelu", "silu"] = "tanh",
        normalize_observations: bool = False,
        distribution: Literal["normal", "tanh-normal"] = "normal",
        log_std_init: Annotated[float, Interval(ge=-20, le=5)] = 0.0,
    ) -> None:
        super().__init__()
        if not all(groups):
            raise UsageError("this env has no teams; the module 'actor-critic' is for one agent")
        batch_dims = len(observation_spec.shape)
        layers: Any = {"num_cells": hidden, "activation_class": parts.activation(activation)}
        self.state_encoder = None
        if centralized_critic and "state" in observation_spec:
            state = observation_spec["state"].unbatched(batch_dims)
            self.state_encoder = parts.ObservationEncoder(
                state, "state", normalize=normalize_observations
            )
        self.actor_network: Any = nn.ModuleDict()
        self.critic_network: Any = nn.ModuleDict()
        # Copied now, while a lazy layer can still take each team's own size.
        extractors = [encoder, *(copy.deepcopy(encoder) for _ in groups[1:])]
        for team, extractor in zip(groups, extractors, strict=True):
            size = observation_spec[team].shape[batch_dims]
            features = parts.ObservationEncoder(
                observation_spec[team, "observation"].unbatched(batch_dims + 1),
                normalize=normalize_observations,
                encoder=extractor,
            )
            head = parts.ActionHead(
                action_spec[team, "action"].unbatched(batch_dims + 1),
                distribution=distribution,
                log_std_init=log_std_init,
                n_agents=None if share_params else size,
            )
            own = {"n_agents": size, "centralized": False, "share_params": share_params, **layers}
            policy = MultiAgentMLP(features.out_features, head.in_features, **own)
            head.init_bias(parts.init_orthogonal(policy, 0.01))
            self.actor_network[team] = parts.Actor(features, policy, head)

            width, seen = features.out_features, self.state_encoder or features
            if centralized_critic:
                width = width * size if seen is features else seen.out_features
            value: nn.Module
            if centralized_critic and share_params:
                value = parts.MLP(width, size, **layers)
            else:
                value = MultiAgentMLP(width, 1, **own)
            if centralized_critic:
                value = _Centralized(value, size, joins=seen is features)
            self.critic_network[team] = parts.Critic(seen, parts.init_orthogonal(value, 1.0))

        actors: Any = self.actor_network.items()
        self.in_keys = [_under(team, key) for team, actor in actors for key in actor.in_keys]
        self.out_keys = [_under(team, key) for team, actor in actors for key in actor.out_keys]

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        for team, actor in self.actor_network.items():
            actor(td[team])
        return td

    def update_statistics(self, batch: TensorDictBase) -> None:
        """Add the real observations of `batch` to the normalisers, if there are any."""
        if self.state_encoder is not None:
            self.state_encoder.update_statistics(batch)
        real = real_steps(batch)
        for team, actor in self.actor_network.items():
            actor.encoder.update_statistics(batch[team] if real is None else batch[team][real])


def _under(team: str, key: Any) -> tuple[str, ...]:
    return (team, key) if isinstance(key, str) else (team, *key)


class _Centralized(nn.Module):
    """Each agent's value from one vector: the global state, or the team's observations joined."""

    def __init__(self, network: nn.Module, size: int, *, joins: bool) -> None:
        super().__init__()
        self.network, self.size, self.joins = network, size, joins

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(-2) if self.joins else x
        if isinstance(self.network, MultiAgentMLP):
            return self.network(x.unsqueeze(-2).expand(*x.shape[:-1], self.size, -1))
        return self.network(x).unsqueeze(-1)
