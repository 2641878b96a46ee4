"""Networks that see a whole side, and are used only in training."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn
from torch.nn import functional

from rl_core import Spec
from rl_core.nn import ObservationEncoder, OthersEncoder
from rl_offpolicy._modules.critics import ChoiceQEnsemble, Critics, QEnsemble, chosen
from rl_offpolicy._modules.networks import gumbel_like
from rl_offpolicy._modules.stack import Members, Stack
from rl_offpolicy._transitions import by_row

CHOICE_KEYS = ("action_value", "action", "action_mask")
"""What a mixer may read of its agents' choices, besides the values of those that were taken."""


class TeamEncoder(nn.Module):
    """One vector for a team: of the global state, or of its agents' observations joined.

    Args:
        encoder: Of the state, or of one agent's observation.
        joined: How many agents' features to join; 0 for the state.
        others: What it also sees of other teams.
    """

    def __init__(
        self, encoder: ObservationEncoder, joined: int, others: Sequence[OthersEncoder] = ()
    ) -> None:
        super().__init__()
        self.encoder, self.joined, self.others = encoder, joined, nn.ModuleList(others)
        keys = [*encoder.in_keys, "mask", *(key for each in others for key in each.in_keys)]
        self.in_keys: list[NestedKey] = list(dict.fromkeys(keys))
        self.out_features = encoder.out_features * (joined or 1)
        self.out_features += sum(each.out_features for each in others)

    def forward(self, td: TensorDictBase) -> Tensor:
        x = self.encoder(td)
        if self.joined:
            x = (x.where(td["mask"], 0) if "mask" in td else x).flatten(-2)
        return torch.cat([x, *(each(td) for each in self.others)], -1) if self.others else x


class Mixing(nn.Module):
    """Replaces the agents' `chosen_action_value` by their side's, which `mixer` makes of them.

    Args:
        encoder: Makes the mixer's state, if it takes one.
        mixer: Is called with the values and that state, for one side in each row.
        sides: How many sides share it. Several have an axis before that of the agents, and each
            adds its one-hot index to the state.
        keywords: Those of `CHOICE_KEYS` that the mixer also takes, by name.
    """

    def __init__(
        self, encoder: TeamEncoder | None, mixer: nn.Module, sides: int, keywords: Sequence[str]
    ) -> None:
        super().__init__()
        self.encoder, self.mixer, self.sides, self.keywords = encoder, mixer, sides, keywords
        self.in_keys: list[NestedKey] = ["chosen_action_value", *keywords]
        self.in_keys += encoder.in_keys if encoder else ()
        self.out_keys: list[NestedKey] = ["chosen_action_value"]

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        inputs = [td["chosen_action_value"], *([self.encoder(td)] if self.encoder else [])]
        named = {key: td[key] for key in self.keywords}
        if self.sides == 1:
            return td.set("chosen_action_value", self.mixer(*inputs, **named))
        inputs[1:] = [_with_ids(state, self.sides) for state in inputs[1:]]
        mixed = self.mixer(
            *(x.flatten(0, 1) for x in inputs), **{key: x.flatten(0, 1) for key, x in named.items()}
        )
        return td.set("chosen_action_value", mixed.unflatten(0, (-1, self.sides)))


def _with_ids(x: Tensor, count: int) -> Tensor:
    """`[*batch, width]` as `[*batch, count, width + count]`, each copy with its one-hot index."""
    ids = torch.eye(count, dtype=x.dtype, device=x.device).expand(*x.shape[:-1], -1, -1)
    return torch.cat([x.unsqueeze(-2).expand(*x.shape[:-1], count, -1), ids], -1)


class _Seen(NamedTuple):
    """A team's encoded state, and which of its agents act in it."""

    features: Tensor
    acting: Tensor | None


class _SeesTeam(Critics):
    """Critics whose state is the whole team's. A loss gives them each agent's step as a row."""

    agents: int

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        values = self.score(self._see(td), td["action"])
        return td.set("state_action_value", values.amin(0).unsqueeze(-1))

    def encode(self, td: TensorDictBase) -> Any:
        return self._see(by_row(td, self.agents))

    def _see(self, td: TensorDictBase) -> _Seen:
        flags = [td[key] for key in ("mask", "acted") if key in td]
        return _Seen(self.encoder(td), flags[0] & flags[-1] if flags else None)


class CentralizedQEnsemble(_SeesTeam, QEnsemble):
    """Values each agent from the team's state and all its actions. An idle agent's counts as 0.

    A network that the agents share runs once, with an output for each.
    """

    def __init__(
        self, encoder: TeamEncoder, network: nn.Module, spec: Spec, size: int, agents: int
    ) -> None:
        super().__init__(encoder, network, spec, size)
        self.agents = agents
        self.in_keys.append("acted")

    def score(
        self, state: Any, action: Tensor, *, members: Members = None, frozen: bool = False
    ) -> Tensor:
        batch = action.shape[: action.ndim - len(self.range.shape)]
        actions = self.range.to_unit(action).reshape(*state.features.shape[:-1], self.agents, -1)
        if state.acting is not None:
            actions = actions.where(state.acting, 0)
        features = state.features.detach() if frozen else state.features
        x = torch.cat([features, actions.flatten(-2)], -1)
        if isinstance(self.network, Stack) and self.network.agents:
            x = x.unsqueeze(-2).expand(*x.shape[:-1], self.agents, -1)
        return self.network(x, members if self.size > 1 else None, frozen).reshape(-1, *batch)


class CentralizedChoiceQEnsemble(_SeesTeam, ChoiceQEnsemble):
    """Values each of an agent's choices, given the team's state and the other agents' choices.

    This is COMA's critic (Foerster et al. 2018, arXiv:1705.08926). A policy's gradient is then an
    exact sum over its choices, and needs no Gumbel-softmax.
    """

    def __init__(
        self, encoder: TeamEncoder, network: nn.Module, size: int, agents: int, choices: int
    ) -> None:
        super().__init__(encoder, network, size)
        self.agents, self.choices = agents, choices
        self.in_keys.append("acted")

    def score_all(self, state: Any, *, members: Members = None, drawn: Any = None) -> Tensor:
        return self._given(state, (drawn.log() + gumbel_like(drawn)).argmax(-1), members)

    def score(self, state: Any, action: Tensor, **options: Any) -> Tensor:
        return chosen(self._given(state, action, options.get("members")), action)

    def _given(self, state: _Seen, action: Tensor, members: Members) -> Tensor:
        """The values of all of each agent's choices, if the others take theirs of `action`."""
        features = _with_ids(state.features, self.agents)
        taken = functional.one_hot(action.long().reshape(features.shape[:-1]), self.choices)
        taken = taken.to(features) if state.acting is None else (taken * state.acting).to(features)
        of_others = taken.unsqueeze(-3) * (1 - features[..., -self.agents :, None])
        inputs = torch.cat([features, of_others.flatten(-2)], -1)
        return super().score_all(inputs, members=members).reshape(-1, *action.shape, self.choices)
