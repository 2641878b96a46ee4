"""A policy and a critic for each team."""

import copy
import functools
import logging
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from types import SimpleNamespace
from typing import Annotated, Any, Literal

import torch
from annotated_types import Interval, MaxLen
from tensordict import TensorDictBase
from torch import Tensor, nn

from rl_core import Composite, Side, UsageError, checked, sides_by_team
from rl_core import nn as parts
from rl_marl._modules.critics import (
    Attention,
    Centralized,
    Features,
    NormalizedCritic,
    WithOthers,
    WithState,
)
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
        actor_keys: The entries of a dict observation that the actors read, by default all. A loaded
            or exported policy takes only these. "!name" leaves one out.
        critic_keys: The entries that the critics read. If they differ from the actors', a critic
            shares no layer with them, and has no memory.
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

    @staticmethod
    def tuned_defaults(spaces: Collection[str], recipe: Mapping[str, Any]) -> Mapping[str, Any]:
        """A deviation of 1 would explore little of a wide range, and only a narrow one's ends."""
        module = {"name": MultiAgentActorCritic, "distribution": "tanh-normal"}
        return {"module": module} if "rescaled" in spaces else {}

    @checked
    def __init__(
        self,
        observation_spec: Composite,
        action_spec: Composite,
        groups: Sequence[Any],
        *,
        team_sides: Mapping[str, Side] | None = None,
        actor_keys: Sequence[str] | None = None,
        critic_keys: Sequence[str] | None = None,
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
        self._layer_options: dict[str, Any] = {
            "activation_class": parts.activation(activation),
            "norm_class": nn.LayerNorm if norm else None,
        }
        self._critic_hidden = hidden if critic_hidden is None else critic_hidden
        self._share_params, self._centralized = share_params, centralized_critic
        self._attends = critic == "attention"
        self.state_encoder = None
        if centralized_critic and "state" in observation_spec:
            state = observation_spec["state"].unbatched(batch_dims)
            _warn_of_a_large_state(*(spec.shape for _, spec in Composite(state=state).leaves()))
            self.state_encoder = parts.ObservationEncoder(
                state, "state", normalize=normalize_observations
            )
        self.actor_network, self.critic_network = parts.TeamNetworks(), parts.TeamNetworks()
        # Copied now, while a lazy layer can still take each team's own size.
        own = encoder, self.state_encoder
        copies = [own, *(copy.deepcopy(own) for _ in groups[1:])]
        unused = copy.deepcopy(encoder)
        env = SimpleNamespace(observation_spec=observation_spec, groups=groups)
        sides = team_sides or sides_by_team(env)
        sees_others = centralized_critic and critic_sees == "side" and self.state_encoder is None

        def encoder_of(
            team: str, extractor: parts.Encoder | None, keys: Sequence[str] | None, ids: int = 0
        ) -> parts.ObservationEncoder:
            spec = observation_spec[team, "observation"].unbatched(batch_dims + 1)
            return parts.ObservationEncoder(
                spec, normalize=normalize_observations, encoder=extractor, agent_ids=ids, keys=keys
            )

        for team, (extractor, state_encoder) in zip(groups, copies, strict=True):
            size = observation_spec[team].shape[batch_dims]
            observed = encoder_of(team, extractor, actor_keys, size * agent_id)
            features: Features = observed
            if memory:
                width = observed.out_features
                features = parts.Memory(observed, width, state_size, masked=True, cell=memory)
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

            if critic_keys != actor_keys:
                privileged = encoder_of(team, copy.deepcopy(unused), critic_keys, size * agent_id)
                features = features if privileged.in_keys == observed.in_keys else privileged
            shared: Features | None = state_encoder
            if sees_others and (others := sides[team].others):
                each = {x: encoder_of(x, copy.deepcopy(unused), critic_keys) for x in others}
                shared = parts.OthersEncoder(each, sides[team].teams, pooled=self._attends)
            features, value = self._critic_parts(features, shared, size)
            valuer = NormalizedCritic if normalize_values else parts.Critic
            self.critic_network[team] = valuer(features, parts.init_orthogonal(value, 1.0))

        self.in_keys, self.out_keys = self.actor_network.in_keys, self.actor_network.out_keys

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        return self.actor_network(td)

    def update_statistics(self, batch: TensorDictBase) -> None:
        """Add the real observations of `batch` to the normalisers, if there are any."""
        parts.update_statistics(batch, *self.children())

    def _each_agent(self, inputs: int, outputs: int, size: int, hidden: Sequence[int]) -> nn.Module:
        network = _AnyNumber if self._share_params else MultiAgentMLP
        options = {"centralized": False, "share_params": self._share_params, **self._layer_options}
        return network(inputs, outputs, size, num_cells=hidden, **options)

    def _critic_parts(
        self, own: Features, shared: Features | None, size: int
    ) -> tuple[Features, nn.Module]:
        """A critic's encoder and network.

        `own` encodes each agent's observation, and `shared` the global state or the other teams.
        """
        hidden, has_state = self._critic_hidden, isinstance(shared, parts.ObservationEncoder)
        if self._attends or not self._centralized or (has_state and isinstance(own, parts.Memory)):
            own = own if shared is None else WithState(own, shared)
            if self._attends:
                activation = self._layer_options["activation_class"]()
                own = Attention(own, hidden[0] if hidden else 64, activation)
            return own, self._each_agent(own.out_features, 1, size, hidden)
        if shared is None:
            encoder, width = own, own.out_features * size
        else:
            encoder = shared if has_state else WithOthers(own, size, shared)
            width = encoder.out_features
        if self._share_params:
            value: nn.Module = parts.MLP(width, size, num_cells=hidden, **self._layer_options)
        else:
            value = self._each_agent(width, 1, size, hidden)
        return encoder, Centralized(value, size, joins=shared is None)


class _AnyNumber(MultiAgentMLP):
    """A shared network that does not count the agents, and so serves a team of any size."""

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
