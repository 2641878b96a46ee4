"""Networks by team."""

from collections.abc import Callable
from typing import Any

from tensordict import NestedKey, TensorDictBase
from torch import nn


class TeamNetworks(nn.ModuleDict):
    """A network for each team, by name. Calling it runs each on its own team's entries.

    A module that provides its networks in this form gets a loss for each team. The agents are a
    batch axis to a network, which also sees `is_init`, and may carry a state under `next`.
    """

    @property
    def in_keys(self) -> list[NestedKey]:
        return [_under(team, key) for team, each in self._networks() for key in each.in_keys]

    @property
    def out_keys(self) -> list[NestedKey]:
        return [_under(team, key) for team, each in self._networks() for key in each.out_keys]

    def forward(
        self, td: TensorDictBase, run: Callable[[Any, TensorDictBase], object] | None = None
    ) -> TensorDictBase:
        """`run(network, entries)` takes the place of calling a network, as to add exploration."""
        for team, network in self._networks():
            own, remembers = td[team], "is_init" in network.in_keys
            if remembers and "is_init" in td:
                own.set("is_init", td["is_init"].unsqueeze(-2).expand(*own.shape, 1))
            network(own) if run is None else run(network, own)
            if remembers:
                own.pop("is_init", None)
                for key, state in own.pop("next").items():
                    td.set(("next", team, key), state)
        return td

    def _networks(self) -> Any:
        return self.items()


def _under(team: str, key: NestedKey) -> NestedKey:
    path = (key,) if isinstance(key, str) else key
    if path == ("is_init",):
        return key
    return ("next", team, *path[1:]) if path[0] == "next" else (team, *path)
