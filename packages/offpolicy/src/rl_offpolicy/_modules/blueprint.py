"""Building the networks of one agent, or of one team, from its specs."""

import copy
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

import rl_core
from rl_core import Categorical, Spec, UsageError
from rl_core.nn import Encoder, Memory, ObservationEncoder
from rl_offpolicy._modules.centralized import CentralizedQEnsemble, Mixing, TeamEncoder
from rl_offpolicy._modules.critics import QEnsemble
from rl_offpolicy._modules.networks import Head
from rl_offpolicy._modules.q_networks import QNetwork, RecurrentQNetwork
from rl_offpolicy._modules.stack import AgentStack, Stack


@dataclass
class Blueprint:
    """The specs are one agent's, without batch axes. Each network gets an encoder of its own."""

    observation: Spec
    action: Spec
    state: Spec | None
    agents: int
    """The size of the team; 0 in an env without teams."""
    waits: bool
    extractor: Encoder | None
    hidden: Sequence[int]
    activation: Callable[[], nn.Module]
    normalize: bool
    share_params: bool
    agent_id: bool

    def network(self, outputs: int, *, for_policy: bool = True) -> tuple[Any, nn.Module]:
        """An encoder, and the layers that follow it."""
        encoder = self._encoder(for_policy=for_policy)
        return encoder, self._layers(encoder.out_features, outputs)

    def q_network(self, state_size: int | None) -> Head:
        """With a memory of that size, if one is given."""
        if not isinstance(self.action, Categorical) or len(self.action.shape):
            raise UsageError(
                f"DQN needs an action that is one choice, not {self.action}; "
                'for continuous actions, take the loss "sac" or "td3"'
                + ", or give VMAS continuous_actions = false"
                * bool(self.agents)
            )
        outputs = int(self.action.n) + self.waits
        if state_size is None:
            return QNetwork(*self.network(outputs), waits=self.waits)
        encoder = self._encoder(for_policy=True)
        memory = Memory(encoder, encoder.out_features, state_size, masked=bool(self.agents))
        return RecurrentQNetwork(memory, self._layers(state_size, outputs), waits=self.waits)

    def critics(self, size: int, centralized: bool) -> QEnsemble:
        members, width = size if size > 1 else None, self.action.shape.numel()
        if not centralized:
            encoder = self._encoder()
            layers = self._layers(encoder.out_features + width, 1, members)
            return QEnsemble(encoder, layers, self.action, size)
        team = self._team_encoder("a centralised critic")
        outputs = self.agents if self.share_params else 1
        layers = self._layers(team.out_features + self.agents * width, outputs, members)
        return CentralizedQEnsemble(team, layers, self.action, size, self.agents)

    def mixing(self, mixer: str | Callable[..., nn.Module], embed_dim: int) -> Mixing:
        make = rl_core.load("mixer", mixer) if isinstance(mixer, str) else mixer
        team, wanted = self._team_encoder("a mixer"), inspect.signature(make).parameters
        offered = {
            "n_agents": self.agents,
            "state_shape": (team.out_features,),
            "mixing_embed_dim": embed_dim,
            "device": None,
        }
        made = make(**{key: value for key, value in offered.items() if key in wanted})
        return Mixing(team if "state_shape" in wanted else None, made)

    def _encoder(self, *, for_policy: bool = False) -> ObservationEncoder:
        return ObservationEncoder(
            self.observation,
            normalize=self.normalize,
            encoder=self.extractor if for_policy else copy.deepcopy(self.extractor),
            agent_ids=self.agents * self.agent_id,
        )

    def _team_encoder(self, user: str) -> TeamEncoder:
        if not self.agents:
            raise UsageError(f"{user} needs an env with teams")
        if self.state is None:
            return TeamEncoder(self._encoder(), self.agents)
        return TeamEncoder(ObservationEncoder(self.state, "state", normalize=self.normalize), 0)

    def _layers(self, inputs: int, outputs: int, members: int | None = None) -> nn.Module:
        widths = [inputs, *self.hidden, outputs]
        if self.share_params:
            return Stack(widths, self.activation, members)
        return AgentStack(widths, self.activation, members, agents=self.agents)
