"""A policy and a critic for each team."""

import copy
import functools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Annotated, Any, Literal

import torch
from annotated_types import Interval, MaxLen
from tensordict import TensorDictBase
from torch import Tensor, nn

from rl_core import Composite, Side, UsageError, checked, sides_by_team
from rl_core import nn as parts
from rl_marl._modules.critics import Attention, Centralized, NormalizedCritic, WithOthers, WithState
from rl_marl._networks.mlp_and_conv import MultiAgentMLP

log = logging.getLogger("rl_marl")
_Sizes = Annotated[Sequence[Annotated[int, Interval(ge=1, le=4096)]], MaxLen(64)]
_LARGE_STATE = 2**18  # numbers, about as many as a colour image of 300 by 300 has


class MultiAgentActorCritic(nn.Module):
    """MLP policies and critics for an env with teams, sized from its specs.

    Each agent acts on its own observation. `actor_network` and `critic_network` hold one network
    for each team, so a recipe builds one loss and one estimator for each.

    Args:
        observation_spec: The env's.
        action_spec: The env's.
        groups: The env's teams.
        team_sides: What each of them knows of its side.
        encoder: A feature extractor of your own for the agents' observations, which maps
            `[batch, *shape]` to `[batch, features]`. Each team has one, for all its agents.
        centralized_critic: A team's critic sees the env's global `state`, or its side's
            observations if there is none (MAPPO), rather than one agent's own (IPPO).
        critic_sees: Whose observations those are. With "side", they are of every team on its side,
            or of all teams if the sides are not known. With "team", they are its own team's.
        share_params: The agents of a team use the same weights. A shared centralised critic runs
            once, with an output for each agent, since their rewards may differ.
        agent_id: Each agent also sees its own index, so that agents which share weights can take
            different roles.
        memory: "gru" or "lstm" gives each agent a state, which its actor and its critic both read.
            A team's agents share that cell's weights.
        state_size: The size of that state.
        critic: With "attention", each agent's critic attends to all the agents that are present.
            Its weights then fit a team of any size.
        normalize_values: The critics learn standardised returns, whatever the rewards' scale.
        hidden: The layer sizes of the actors, and of the critics.
        critic_hidden: Those of the critics, if they differ.
        activation: What follows each hidden layer: "tanh", "relu", "elu", "gelu" or "silu", or any
            class, as in "torch.nn:Mish".
        norm: With "layer", each hidden layer is normalised before its activation.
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
        team_sides: Mapping[str, Side] | None = None,
        encoder: parts.Encoder | None = None,
        centralized_critic: bool = True,
        critic_sees: Literal["side", "team"] = "side",
        share_params: bool = True,
        agent_id: bool = False,
        memory: Literal["gru", "lstm"] | None = None,
        state_size: Annotated[int, Interval(ge=1, le=8192)] = 64,
        critic: Literal["mlp", "attention"] = "mlp",
        normalize_values: bool = False,
        hidden: _Sizes = (64, 64),
        critic_hidden: _Sizes | None = None,
        activation: str | Callable[[], nn.Module] = "tanh",
        norm: Literal["layer"] | None = None,
        normalize_observations: bool = False,
        distribution: Literal["normal", "tanh-normal"] = "normal",
        log_std_init: Annotated[float, Interval(ge=-20, le=5)] = 0.0,
    ) -> None:
        super().__init__()
        if not all(groups):
            raise UsageError("this env has no teams; the module 'actor-critic' is for one agent")
        if critic == "attention" and not (centralized_critic and share_params):
            raise UsageError("an attention critic needs centralized_critic and share_params")
        batch_dims = len(observation_spec.shape)
        self._layers: Any = {"activation_class": parts.activation(activation)}
        self._layers["norm_class"] = nn.LayerNorm if norm else None
        self._critic_hidden = wide = hidden if critic_hidden is None else critic_hidden
        self._shares = share_params
        self.state_encoder = None
        if centralized_critic and "state" in observation_spec:
            state = observation_spec["state"].unbatched(batch_dims)
            _warn_of_a_large_state(*(spec.shape for _, spec in Composite(state=state).leaves()))
            self.state_encoder = parts.ObservationEncoder(
                state, "state", normalize=normalize_observations
            )
        self.actor_network: Any = parts.TeamNetworks()
        self.critic_network: Any = parts.TeamNetworks()
        # Copied now, while a lazy layer can still take each team's own size.
        own = encoder, self.state_encoder
        copies = [own, *(copy.deepcopy(own) for _ in groups[1:])]
        unused = copy.deepcopy(encoder)
        env = SimpleNamespace(observation_spec=observation_spec, groups=groups)
        sides = team_sides or sides_by_team(env)
        sees_others = centralized_critic and critic_sees == "side" and self.state_encoder is None

        def encoder_of(team: str, extractor: Any, ids: int = 0) -> parts.ObservationEncoder:
            spec = observation_spec[team, "observation"].unbatched(batch_dims + 1)
            options: Any = {"normalize": normalize_observations, "agent_ids": ids}
            return parts.ObservationEncoder(spec, encoder=extractor, **options)

        for team, (extractor, state_encoder) in zip(groups, copies, strict=True):
            size, others = observation_spec[team].shape[batch_dims], None
            features: Any = encoder_of(team, extractor, size * agent_id)
            if memory:
                width = features.out_features
                features = parts.Memory(features, width, state_size, masked=True, cell=memory)
            head = parts.ActionHead(
                action_spec[team, "action"].unbatched(batch_dims + 1),
                distribution=distribution,
                log_std_init=log_std_init,
                n_agents=None if share_params else size,
            )
            policy = self._each_agent(features.out_features, head.in_features, size, hidden)
            head.init_bias(parts.init_orthogonal(policy, 0.01))
            actor = parts.RecurrentActor if memory else parts.Actor
            self.actor_network[team] = actor(features, policy, head)

            if sees_others and sides[team].others:
                each = {x: encoder_of(x, copy.deepcopy(unused)) for x in sides[team].others}
                others = parts.OthersEncoder(each, sides[team].teams, pooled=critic == "attention")
            if state_encoder is not None and (memory or critic == "attention"):
                features = WithState(features, state_encoder)
            elif others is not None and critic == "attention":
                features = WithState(features, others)
            elif others is not None:
                state_encoder = WithOthers(features, size, others)  # type: ignore[assignment]
            if critic == "attention":
                width, follows = wide[0] if wide else 64, self._layers["activation_class"]()
                features = Attention(features, width, follows)
            if centralized_critic and not isinstance(features, WithState | Attention):
                features, value = self._whole_team(features, state_encoder, size)
            else:
                value = self._each_agent(features.out_features, 1, size, wide)
            valuer = NormalizedCritic if normalize_values else parts.Critic
            self.critic_network[team] = valuer(features, parts.init_orthogonal(value, 1.0))

        self.in_keys, self.out_keys = self.actor_network.in_keys, self.actor_network.out_keys

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        return self.actor_network(td)

    def update_statistics(self, batch: TensorDictBase) -> None:
        """Add the real observations of `batch` to the normalisers, if there are any."""
        parts.update_statistics(batch, *self.children())

    def _each_agent(self, inputs: int, outputs: int, size: int, hidden: Sequence[int]) -> nn.Module:
        network = _AnyNumber if self._shares else MultiAgentMLP
        options = {"centralized": False, "share_params": self._shares, **self._layers}
        return network(inputs, outputs, size, num_cells=hidden, **options)

    def _whole_team(self, features: Any, state: Any, size: int) -> tuple[Any, nn.Module]:
        """A centralised critic's encoder and network."""
        width = features.out_features * size if state is None else state.out_features
        if self._shares:
            value: nn.Module = parts.MLP(width, size, num_cells=self._critic_hidden, **self._layers)
        else:
            value = self._each_agent(width, 1, size, self._critic_hidden)
        return features if state is None else state, Centralized(value, size, joins=state is None)


class _AnyNumber(MultiAgentMLP):
    """Weights that the agents share can serve a team of another size."""

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.net(*inputs)


@functools.cache
def _warn_of_a_large_state(*shapes: torch.Size) -> None:
    if (largest := max(shapes, key=math.prod)).numel() > _LARGE_STATE:
        log.warning(
            "the env's state has shape %s, so the critics will be very large and slow. Leave it "
            "out with env.return_state = false, or shrink it with the transform "
            '{ name = "resize", w = 84, h = 84, in_keys = ["state"] }',
            list(largest),
        )
