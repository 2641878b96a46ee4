"""Building the networks of one agent, or of one team, from its specs."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

import rl_core
from rl_core import Categorical, Side, Spec, UsageError
from rl_core.nn import ActionHead, Actor, Encoder, Memory, ObservationEncoder, OthersEncoder
from rl_offpolicy._modules.centralized import (
    CHOICE_KEYS,
    CentralizedChoiceQEnsemble,
    CentralizedQEnsemble,
    Mixing,
    TeamEncoder,
)
from rl_offpolicy._modules.critics import (
    CategoricalQEnsemble,
    ChoiceQEnsemble,
    OwnCritics,
    QEnsemble,
    QuantileQEnsemble,
)
from rl_offpolicy._modules.networks import ChoiceActor, DeterministicActor, GaussianActor, Head
from rl_offpolicy._modules.norms import Norm
from rl_offpolicy._modules.q_networks import Dueling, QNetwork, RecurrentQNetwork
from rl_offpolicy._modules.stack import Stack
from rl_offpolicy._seats import seat_table

Critic = str | Callable[..., nn.Module]


@dataclass
class Blueprint:
    """Builds the networks of one agent or team, each with an encoder of its own.

    The specs are one agent's, without batch axes.
    """

    observation: Spec
    action: Spec
    state: Spec | None
    agents: int
    """The size of the team; 0 in an env without teams."""
    waits: bool
    side: Side | None
    others: Mapping[str, "Blueprint"]
    """The blueprints of the other teams on its side."""
    critics_see_others: bool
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
        """How many choices there are, if the action is one choice; or else 0."""
        action = self.action
        return int(action.n) if isinstance(action, Categorical) and not action.shape else 0

    def q_network(
        self, memory: Any, state_size: int, dueling: bool, support: Tensor | None, state_value: bool
    ) -> Head:
        if not self.choices:
            of_teams = '"masac" or "maddpg", or give VMAS continuous_actions = false'
            losses = of_teams if self.agents else '"sac" or "td3"'
            raise UsageError(
                f"DQN needs an action that is one choice, not {self.action}; "
                'for several choices, take the loss "ppo-clip"; '
                f"for continuous actions, take the loss {losses}"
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

    def deterministic_actor(self) -> nn.Module:
        if self.choices:
            return ChoiceActor(*self.network(self.choices))
        return DeterministicActor(*self.network(self.action.shape.numel()), self.action)

    def choice_critics(self, size: int, centralized: bool) -> ChoiceQEnsemble:
        members = size if size > 1 else None
        if centralized:
            team = self._critics_encoder()
            inputs = team.out_features + self.agents * (1 + self.choices)
            layers = self._layers(inputs, self.choices, members)
            return CentralizedChoiceQEnsemble(team, layers, size, self.agents, self.choices)
        encoder = self._encoder()
        layers = self._layers(encoder.out_features, self.choices, members)
        return ChoiceQEnsemble(encoder, layers, size)

    def critics(
        self,
        size: int,
        centralized: bool,
        own: Critic | None,
        quantiles: int | None = None,
        atoms: int | None = None,
    ) -> QEnsemble:
        """Q-functions of a continuous action, made by the user's `own` class if one is given."""
        width = self.action.shape.numel()
        if centralized:
            if self.side and self.side.is_split:
                raise UsageError(
                    f"the agents of the team {self.side.team!r} are on several sides, but with "
                    "centralised critics of continuous actions they would all raise each other's "
                    "values; give each side teams of its own, with env.group_map"
                )
            team = self._critics_encoder()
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
        if self.side is None:
            raise UsageError("a mixer needs an env with teams")
        make = rl_core.load("mixer", mixer) if isinstance(mixer, str) else mixer
        others, seats = self.others if self.side.seats else {}, seat_table(self.side)
        team, wanted = self._team_encoder(others), inspect.signature(make).parameters
        offered = {
            "n_agents": len(seats[0]),
            "n_actions": max(each.choices for each in (self, *others.values())),
            "state_shape": (team.out_features + len(seats) * (len(seats) > 1),),
            "mixing_embed_dim": embed_dim,
            "device": None,
        }
        made = _made("mixer", make, offered)
        _, *further = inspect.signature(made.forward).parameters.values()
        keywords = [each.name for each in further if each.name in CHOICE_KEYS]
        takes_state = "state_shape" in wanted or any(
            each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD
            for each in further
            if each.name not in keywords
        )
        return Mixing(team if takes_state else None, made, len(seats), keywords)

    def _encoder(self, *, for_policy: bool = False) -> ObservationEncoder:
        return ObservationEncoder(
            self.observation,
            normalize=self.normalize,
            encoder=self.extractor if for_policy else copy.deepcopy(self.extractor),
            agent_ids=self.agents * self.agent_id,
            keys=self.actor_keys if for_policy else self.critic_keys,
        )

    def _critics_encoder(self) -> TeamEncoder:
        if not self.agents:
            raise UsageError("a centralised critic needs an env with teams")
        others = self.others if self.critics_see_others else {}
        actions = {team: ObservationEncoder(x.action, "action") for team, x in others.items()}
        return self._team_encoder(others, actions)

    def _team_encoder(
        self, others: Mapping[str, "Blueprint"], actions: Mapping[str, nn.Module] | None = None
    ) -> TeamEncoder:
        """Encodes the global state, or else the observations of the team and of `others`.

        `actions` has an encoder for each other team whose actions are to be seen as well.
        """
        seen = {team: x._encoder() for team, x in others.items() if self.state is None}
        sizes = {team: x.agents for team, x in others.items()}
        more = [OthersEncoder(each, sizes) for each in (seen, actions) if each]
        if self.state is None:
            return TeamEncoder(self._encoder(), self.agents, more)
        state = ObservationEncoder(self.state, "state", normalize=self.normalize)
        return TeamEncoder(state, 0, more)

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
