"""Feeding each batch to the normalisers, wherever in a network they are."""

import contextvars

from tensordict import TensorDictBase
from torch import nn

from rl_core.batch import team_view
from rl_core.nn._teams import TeamNetworks

HEARD = contextvars.ContextVar[set[nn.Module]]("the parts that have heard the present batch")
_METHOD = "update_statistics"


def update_statistics(batch: TensorDictBase, *networks: nn.Module) -> None:
    """Give `batch` to the method of this name in each of `networks`, or else in their parts.

    A part that has the method speaks for those inside it, but an `ObservationEncoder` that it has
    left out is fed all the same. Only a subclass that overrides the method can withhold a batch.
    The parts of a `TeamNetworks` get their team's view.
    """
    token = HEARD.set(HEARD.get(set()))
    try:
        for network in networks:
            _visit(network, batch, spoken_for=False)
    finally:
        HEARD.reset(token)


def _visit(part: nn.Module, batch: TensorDictBase, *, spoken_for: bool) -> None:
    heard = HEARD.get()
    if part in heard:
        return
    if _METHOD in vars(part) or hasattr(type(part), _METHOD):
        if not spoken_for or getattr(part, "is_normalizer", False):
            getattr(part, _METHOD)(batch)
        if sum(_METHOD in vars(x) for x in (part, *type(part).__mro__)) > 1:
            heard.update(part.modules())
        spoken_for = True
    heard.add(part)
    if isinstance(part, TeamNetworks):
        for team, network in part.items():
            _visit(network, team_view(batch, team, list(part)), spoken_for=spoken_for)
    else:
        for child in (x for x in part._modules.values() if x is not None):
            _visit(child, batch, spoken_for=spoken_for)
