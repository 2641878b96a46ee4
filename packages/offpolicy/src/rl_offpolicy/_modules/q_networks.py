"""Networks that write `action_value`, for agents that may wait or remember."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rl_core import UsageError
from rl_offpolicy._losses.transitions import present_next
from rl_offpolicy._modules.networks import Head

STATE = "recurrent_state"


class QNetwork(Head):
    """If the agent `waits` in some steps, the network's last output is the value of those.

    All choices then have that value, so a later reward reaches the last real move.
    """

    def __init__(self, encoder: Any, network: nn.Module, *, waits: bool) -> None:
        super().__init__(encoder, network, "action_value")
        self.waits = waits
        self.in_keys += ["acted"] * waits

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        return td.set("action_value", self._values(self.encoder(td), td))

    def _values(self, features: Tensor, td: TensorDictBase) -> Tensor:
        values = self.network(features)
        if not self.waits:
            return values
        choices, waiting = values[..., :-1], values[..., -1:]
        return choices.where(td["acted"], waiting) if "acted" in td else choices


class RecurrentQNetwork(QNetwork):
    """Its encoder is a `Memory`. Calling it takes one step."""

    encoder: Any

    def __init__(self, encoder: Any, network: nn.Module, *, waits: bool) -> None:
        super().__init__(encoder, network, waits=waits)
        self.out_keys += [STATE, ("next", STATE)]

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        return td.set("action_value", self._values(self.encoder.step(td), td))

    def unroll(self, td: TensorDictBase) -> tuple[Tensor, Tensor]:
        """The flat values now and next, for `[sequences, time]` steps that each are of one episode.

        One pass gives both, since a step's `next` is the step after it.
        """
        if td.ndim != 2:
            raise UsageError(
                f"a Q-network with memory learns from [sequences, time], not from {list(td.shape)}"
            )
        keys = [key for key in self.in_keys if key not in (STATE, "is_init")]
        now, following = (x.select(*keys, strict=False) for x in (td, td["next"]))
        if "mask" in now:
            following["mask"] = present_next(td)
        steps: Any = torch.cat([now[:, :1], following], 1)
        first = td[STATE][:, :1]
        steps[STATE] = first.expand(*steps.shape, *first.shape[2:])
        values = self._values(self.encoder.unroll(steps), steps)
        return values[:, :-1].flatten(0, -2), values[:, 1:].flatten(0, -2)
