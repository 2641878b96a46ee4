"""Building the networks of one agent, or of one team, from its specs."""

import copy
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

import rl_core
from rl_core import Categorical, Spec, UsageError
from rl_core.nn import ActionHead, Actor, Encoder, Memory, ObservationEncoder
from rl_offpolicy._modules.centralized import CentralizedQEnsemble, Mixing, TeamEncoder
from rl_offpolicy._modules.critics import (
    CategoricalQEnsemble,
    ChoiceQEnsemble,
    OwnCritics,
    QEnsemble,
    QuantileQEnsemble,
)
from rl_offpolicy._modules.networks import GaussianActor, Head
from rl_offpolicy._modules.norms import Norm
from rl_offpolicy._modules.q_networks import Dueling, QNetwork, RecurrentQNetwork
from rl_offpolicy._modules.stack import Stack

Critic = str | Callable[..., nn.Module]


@dataclass
class Blueprint:
    """The specs are one agent's, without batch axes. Each network gets an encoder of its own."""

    observation: Spec
    action: Spec
    state: Spec | None
    agents: int
    """The size of the team; 0 in an env without teams."""
    waits: bool
    actor_keys: Sequence[str] | None
    critic_keys: Sequence[str] | None
    extractor: Encoder | None
    hidden: Sequence[int]
    critic_hidden: Sequence[int]
    activation: Callable[[], nn.Module]
    norm: Norm | None
    residual: bool
    normalize: bool
    share_params: bool
    agent_id: bool

    def network(self, outputs: int, *, for_policy: bool = True) -> tuple[Any, nn.Module]:
        """An encoder, and the layers that follow it."""
        encoder = self._encoder(for_policy=for_policy)
        return encoder, self._layers(encoder.out_features, outputs, for_policy=for_policy)

    @property
    def choices(self) -> int:
        """How many there are, if the action is one choice; or else 0."""
        one = isinstance(self.action, Categorical) and not len(self.action.shape)
        return int(self.action.n) if one else 0  # type: ignore[attr-defined]

    def q_network(
        self, memory: Any, state_size: int, dueling: bool, support: Tensor | None, state_value: bool
    ) -> Head:
        if not self.choices:
            raise UsageError(
                f"DQN needs an action that is one choice, not {self.action}; "
                'for several choices, take the loss "ppo-clip"; '
                'for continuous actions, take the loss "sac" or "td3"'
                + ", or give VMAS continuous_actions = false"
                * bool(self.agents)
            )
        if memory and self.norm == "batch":
            raise UsageError('batch norm would count the padding of sequences; take norm = "layer"')
        encoder: Any = self._encoder(for_policy=True)
        kind, width = QNetwork, encoder.out_features
        if memory:
            encoder = Memory(encoder, width, state_size, masked=bool(self.agents), cell=memory)
            kind, width = RecurrentQNetwork, state_size
        atoms = 1 if support is None else len(support)
        layers = self._layers(width, (self.choices + self.waits) * atoms, for_policy=True)
        if dueling:
            layers = Dueling(self._layers(width, atoms), layers)
        return kind(encoder, layers, waits=self.waits, support=support, state_value=state_value)

    def stochastic_actor(self) -> nn.Module:
        if self.choices:
            return Actor(*self.network(self.choices), ActionHead(self.action))
        return GaussianActor(*self.network(2 * self.action.shape.numel()), self.action)

    def choice_critics(self, size: int, centralized: bool) -> ChoiceQEnsemble:
        if centralized:
            raise UsageError(
                'centralised critics need continuous actions; for choices, take the loss "sac" or '
                '"qmix"'
            )
        encoder = self._encoder()
        layers = self._layers(encoder.out_features, self.choices, size if size > 1 else None)
        return ChoiceQEnsemble(encoder, layers, size)

    def critics(
        self,
        size: int,
        centralized: bool,
        own: Critic | None,
        quantiles: int | None = None,
        atoms: int | None = None,
    ) -> QEnsemble:
        """Made by the user's `own` class, if one is given."""
        width = self.action.shape.numel()
        if centralized:
            team = self._team_encoder("a centralised critic")
            outputs = self.agents if self.share_params else 1
            layers = self._critic_layers(own, size, team.out_features, self.agents * width, outputs)
            return CentralizedQEnsemble(team, layers, self.action, size, self.agents)
        encoder, outputs = self._encoder(), quantiles or atoms or 1
        layers = self._critic_layers(own, size, encoder.out_features, width, outputs)
        if atoms:
            return CategoricalQEnsemble(encoder, layers, self.action, size, atoms=atoms)
        if quantiles:
            return QuantileQEnsemble(encoder, layers, self.action, size, quantiles=quantiles)
        return QEnsemble(encoder, layers, self.action, size)

    def _critic_layers(
        self, own: Critic | None, size: int, features: int, actions: int, outputs: int
    ) -> nn.Module:
        if own is None:
            return self._layers(features + actions, outputs, size if size > 1 else None)
        if not self.share_params:
            raise UsageError("a critic of your own is shared by its team, so it needs share_params")
        sizes = {"in_features": features, "action_features": actions, "out_features": outputs}
        return OwnCritics([_made("critic", own, sizes) for _ in range(size)], features, outputs)

    def mixing(self, mixer: str | Callable[..., nn.Module], embed_dim: int) -> Mixing:
        make = rl_core.load("mixer", mixer) if isinstance(mixer, str) else mixer
        team, wanted = self._team_encoder("a mixer"), inspect.signature(make).parameters
        offered = {
            "n_agents": self.agents,
            "state_shape": (team.out_features,),
            "mixing_embed_dim": embed_dim,
            "device": None,
        }
        made = _made("mixer", make, offered)
        given = inspect.signature(made.forward).parameters.values()
        needed = sum(x.default is x.empty and x.kind <= x.POSITIONAL_OR_KEYWORD for x in given)
        return Mixing(team if needed > 1 or "state_shape" in wanted else None, made)

    def _encoder(self, *, for_policy: bool = False) -> ObservationEncoder:
        return ObservationEncoder(
            self.observation,
            normalize=self.normalize,
            encoder=self.extractor if for_policy else copy.deepcopy(self.extractor),
            agent_ids=self.agents * self.agent_id,
            keys=self.actor_keys if for_policy else self.critic_keys,
        )

    def _team_encoder(self, user: str) -> TeamEncoder:
        if not self.agents:
            raise UsageError(f"{user} needs an env with teams")
        if self.state is None:
            return TeamEncoder(self._encoder(), self.agents)
        return TeamEncoder(ObservationEncoder(self.state, "state", normalize=self.normalize), 0)

    def _layers(
        self, inputs: int, outputs: int, members: int | None = None, *, for_policy: bool = False
    ) -> nn.Module:
        widths = [inputs, *(self.hidden if for_policy else self.critic_hidden), outputs]
        agents = None if self.share_params else self.agents
        return Stack(
            widths, self.activation, members, agents, norm=self.norm, residual=self.residual
        )


def _made(kind: str, make: Critic, offered: dict[str, Any]) -> nn.Module:
    """A user's network, whose class gets those of the `offered` values that it names."""
    make = rl_core.load(kind, make) if isinstance(make, str) else make
    wanted = inspect.signature(make).parameters
    try:
        return make(**{key: value for key, value in offered.items() if key in wanted})
    except TypeError as error:
        raise UsageError(
            f"cannot make the {kind}: {error}. It is offered {', '.join(offered)}; give it other "
            f'options as in {kind} = {{ name = "file.py:Class", size = 8 }}'
        ) from error
