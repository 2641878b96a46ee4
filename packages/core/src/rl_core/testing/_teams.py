"""Stand-ins with teams, to build a module or a loss on."""

from types import MappingProxyType
from typing import Any

from tensordict import TensorDictBase
from torch import nn

from rl_core._specs import Categorical, Composite, Unbounded
from rl_core.nn import ActorCritic, TeamNetworks


class ExampleTeams:
    """The specs of an env with two unlike teams, which are on one side. It cannot be played."""

    groups = ("scout", "runner")
    group_map = MappingProxyType({"scout": ["scout_0"], "runner": ["runner_0", "runner_1"]})
    sides = MappingProxyType({"all": ["scout_0", "runner_0", "runner_1"]})

    def __init__(self) -> None:
        self.observation_spec = Composite(
            scout=Composite(observation=Unbounded(3)).batched(1),
            runner=Composite(observation=Unbounded(5)).batched(2),
        )
        self.action_spec = Composite(
            scout=Composite(action=Categorical(4)).batched(1),
            runner=Composite(action=Categorical(3)).batched(2),
        )

    def module(self) -> Any:
        """A policy for them, whose `actor_network` and `critic_network` are dicts by team."""
        return _ActorCritics(self)


class _ActorCritics(nn.Module):
    def __init__(self, env: Any) -> None:
        super().__init__()
        each = {x: ActorCritic(env.observation_spec[x], env.action_spec[x]) for x in env.groups}
        self.actor_network = TeamNetworks({team: x.actor_network for team, x in each.items()})
        self.critic_network = TeamNetworks({team: x.critic_network for team, x in each.items()})
        self.in_keys, self.out_keys = self.actor_network.in_keys, self.actor_network.out_keys

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        return self.actor_network(td)
