"""Ensembles of Q-functions. A loss encodes a state once, and then scores actions in it."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn

from rl_core import Side, Spec, UsageError
from rl_offpolicy._modules.networks import Range
from rl_offpolicy._modules.stack import Members
from rl_offpolicy._transitions import read

log = logging.getLogger("rl_offpolicy")


class Critics(nn.Module):
    """Several Q-functions. Calling it writes the least of their values as `state_action_value`.

    Args:
        in_keys: The entries that they read.
        size: How many there are.
    """

    encoder: nn.Module

    def __init__(self, in_keys: Iterable[NestedKey], size: int) -> None:
        super().__init__()
        self.in_keys, self.size = list(dict.fromkeys(in_keys)), size
        self.out_keys: list[NestedKey] = ["state_action_value"]

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        values = self.score(self.encode(td), td["action"])
        return td.set("state_action_value", values.amin(0).unsqueeze(-1))

    def encode(self, td: TensorDictBase) -> Any:
        """The state of each step, in the form that `score` takes."""
        return self.encoder(td)

    def score(
        self, state: Any, action: Tensor, *, members: Members = None, frozen: bool = False
    ) -> Tensor:
        """`[members, *batch]` values of the actions in an encoded state.

        When `frozen`, the gradient reaches the action alone.
        """
        raise NotImplementedError


class ChoiceCritics(Critics):
    """Q-functions for an action that is one choice. Each values all the choices at once."""

    def score_all(
        self, state: Any, *, members: Members = None, drawn: Tensor | None = None
    ) -> Tensor:
        """`[members, *batch, choices]` values in an encoded state.

        `drawn` has the policy's probabilities, for a critic that sees other agents' choices.
        """
        raise NotImplementedError

    def score(self, state: Any, action: Tensor, **options: Any) -> Tensor:
        return chosen(self.score_all(state, **options), action)


class QEnsemble(Critics):
    """Q-functions of a continuous action on one encoder. Each layer is one batched product."""

    def __init__(self, encoder: Any, network: nn.Module, spec: Spec, size: int) -> None:
        super().__init__([*encoder.in_keys, "action"], size)
        self.encoder, self.range, self.network = encoder, Range(spec), network

    def score(
        self, state: Tensor, action: Tensor, *, members: Members = None, frozen: bool = False
    ) -> Tensor:
        return self.mean(self.outputs(state, action, members=members, frozen=frozen))

    def mean(self, outputs: Tensor) -> Tensor:
        """The values that the network's outputs stand for."""
        return outputs.squeeze(-1)

    def outputs(
        self, state: Tensor, action: Tensor, *, members: Members = None, frozen: bool = False
    ) -> Tensor:
        """The networks' `[members, *batch, outputs]` outputs, from which `score` is made."""
        bounds, state = self.range, state.detach() if frozen else state
        batch = state.shape[:-1]
        if action.shape != (expected := batch + bounds.shape):
            raise UsageError(f"'action' has shape {list(action.shape)}, expected {list(expected)}")
        x = bounds.to_unit(action)
        x = torch.cat([state, x if x.ndim == state.ndim else x.reshape(*batch, -1)], -1)
        out = self.network(x, members if self.size > 1 else None, frozen)
        return out.view(-1, *batch, out.shape[-1])


class QuantileQEnsemble(QEnsemble):
    """Each network's outputs are evenly spaced quantiles of the return."""

    def __init__(self, *parts: Any, quantiles: int) -> None:
        super().__init__(*parts)
        self.quantiles = quantiles

    def mean(self, outputs: Tensor) -> Tensor:
        return outputs.mean(-1)


class CategoricalQEnsemble(QEnsemble):
    """Each network's outputs are the logits of a distribution over the returns in `support`."""

    def __init__(self, *parts: Any, atoms: int) -> None:
        super().__init__(*parts)
        # A parameter, so that in a target network it follows as slowly as the weights do.
        self.support = nn.Parameter(torch.linspace(-1, 1, atoms), requires_grad=False)

    def mean(self, outputs: Tensor) -> Tensor:
        return (outputs.softmax(-1) * self.support.detach()).sum(-1)


class OwnCritics(nn.ModuleList):
    """A user's networks of `(features, action)`, called as a `Stack` of them would be."""

    def __init__(self, members: Sequence[nn.Module], features: int, outputs: int) -> None:
        super().__init__(members)
        self.features, self.outputs = features, outputs

    def forward(self, x: Tensor, members: Members, frozen: bool) -> Tensor:
        rows, values = x.reshape(-1, x.shape[-1]), []
        inputs = rows[:, : self.features], rows[:, self.features :]
        for member in self:
            values.append(_call(member, inputs, frozen))
            if (shape := values[-1].shape) != (expected := (len(rows), self.outputs)):
                raise UsageError(f"the critic gives shape {list(shape)}, expected {list(expected)}")
        out = torch.stack(values)[slice(None) if members is None else members]
        return out.view(-1, *x.shape[:-1], self.outputs)


def _call(network: nn.Module, inputs: tuple[Any, ...], frozen: bool) -> Any:
    """Call a network. If `frozen`, it gets no gradient and its batch norm uses running moments."""
    if not frozen:
        return network(*inputs)
    weights = {key: x.detach() for key, x in network.named_parameters()}
    tracking = [x for x in network.modules() if x.training and hasattr(x, "running_mean")]
    for layer in tracking:
        layer.training = False
    try:
        return torch.func.functional_call(network, weights, inputs)
    finally:
        for layer in tracking:
            layer.training = True


class ChoiceQEnsemble(ChoiceCritics):
    """Q-functions of a choice on one encoder. Each layer is one batched product."""

    def __init__(self, encoder: Any, network: nn.Module, size: int) -> None:
        super().__init__([*encoder.in_keys, "action"], size)
        self.encoder, self.network = encoder, network

    def score_all(self, state: Tensor, *, members: Members = None, drawn: object = None) -> Tensor:
        values = self.network(state, members if self.size > 1 else None)
        return values if self.size > 1 else values.unsqueeze(0)


def chosen(values: Tensor, action: Tensor) -> Tensor:
    """The value of each step's action, given a last axis with the values of all choices."""
    return values.gather(-1, action.long().expand(values.shape[:-1]).unsqueeze(-1)).squeeze(-1)


class QList(Critics):
    """Any modules that write `state_action_value`.

    For a team of so many `agents`, each is called on `[rows, agents]` steps, which it may mix.
    """

    def __init__(self, members: Sequence[Any], agents: int = 0) -> None:
        super().__init__((key for member in members for key in member.in_keys), len(members))
        self.members, self.agents = nn.ModuleList(members), agents

    def encode(self, td: TensorDictBase) -> TensorDictBase:
        return td.select(*self.in_keys, strict=False).exclude("action")

    def score(
        self, state: Any, action: Tensor, *, members: Members = None, frozen: bool = False
    ) -> Tensor:
        values = []
        for member in self.members:
            td = _call(member, (self._by_agent(state.copy().set("action", action)),), frozen)
            values.append(read(td, "state_action_value", (*td.shape, 1)).reshape(state.shape))
        return torch.stack(values)[slice(None) if members is None else members]

    def _by_agent(self, td: TensorDictBase) -> TensorDictBase:
        return td.reshape(-1, self.agents) if self.agents else td


class ChoiceQList(ChoiceCritics, QList):
    """Any modules that write `action_value`."""

    def score_all(self, state: Any, *, members: Members = None, drawn: object = None) -> Tensor:
        each = (member(self._by_agent(state.copy()))["action_value"] for member in self.members)
        values = [x.reshape(*state.shape, -1) for x in each]
        return torch.stack(values)[slice(None) if members is None else members]


_DISTRIBUTIONS = {
    QuantileQEnsemble: ("num_quantiles", "tqc"),
    CategoricalQEnsemble: ("num_atoms", "flash-sac"),
}


def as_ensemble(
    network: Any, side: Side | None = None, *, several: bool = True, kind: type | None = None
) -> Any:
    """What a loss was given as its Q-functions, as `Critics`.

    Args:
        network: A module's ensemble, a list of modules, or one module.
        side: For a team, its side.
        several: Whether the algorithm is meant for several critics, and not for one.
        kind: The class that they must have, if the algorithm learns a distribution of returns.
    """
    for each, (option, loss) in _DISTRIBUTIONS.items():
        if isinstance(network, each) and kind is not each:
            raise UsageError(f'critics with {option} are for the loss "{loss}"')
        if kind is each and not isinstance(network, each):
            raise UsageError(f"this loss needs the critics of a module that has {option}")
    agents = side.teams[side.team] if side else 0
    if isinstance(network, Sequence | nn.ModuleList):
        members: list[Any] = list(network)
        written = {key for member in members for key in member.out_keys}
        of_choices = "action_value" in written and "state_action_value" not in written
        network = (ChoiceQList if of_choices else QList)(members, agents)
    elif not isinstance(network, Critics):
        if several:
            raise UsageError("qvalue_network must be a list of modules, one for each critic")
        network = QList([network], agents)
    if several != (network.size > 1):
        log.warning(
            "this algorithm is meant for %s, but num_qvalue_nets is %d",
            "two critics or more" if several else "one critic",
            network.size,
        )
    return network
