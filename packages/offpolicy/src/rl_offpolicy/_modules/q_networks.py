"""Networks that write `action_value`, for agents that may wait or remember."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rl_core import UsageError
from rl_core.nn import Memory, ObservationEncoder
from rl_offpolicy import _migrations
from rl_offpolicy._modules.networks import Head, best_choice
from rl_offpolicy._transitions import present_next

STATE, LOGITS = "recurrent_state", "atom_logits"


class Dueling(nn.Module):
    """A state's value plus each choice's advantage, less the mean advantage.

    Wang et al. 2016, arXiv:1511.06581. With several outputs for each choice, as a distribution
    has, `value` gives that many.
    """

    def __init__(self, value: nn.Module, advantage: nn.Module) -> None:
        super().__init__()
        self.value, self.advantage = value, advantage

    def forward(self, features: Tensor) -> Tensor:
        value = self.value(features).unsqueeze(-2)
        advantage = self.advantage(features).unflatten(-1, (-1, value.shape[-1]))
        return (value + advantage - advantage.mean(-2, keepdim=True)).flatten(-2)


class QNetwork(Head):
    """Writes `action_value`, which has a value for each choice.

    Args:
        encoder: Maps a TensorDict to features.
        network: Maps those to the values.
        waits: Whether the agent waits in some steps. The network's last output is the value of
            those. All choices then have that value, so a later reward reaches the last real move.
        support: If given, each value is the mean of a distribution over these returns, whose
            `atom_logits` the network gives.
        state_value: Also write the value of the best allowed choice, under that name.
    """

    support: Tensor | None

    def __init__(
        self,
        encoder: ObservationEncoder | Memory,
        network: nn.Module,
        *,
        waits: bool,
        support: Tensor | None = None,
        state_value: bool = False,
    ) -> None:
        super().__init__(encoder, network, "action_value")
        self.waits, self.state_value = waits, state_value
        # A copy, since a loss widens it in place and other teams were given the same.
        self.register_buffer("support", None if support is None else support.clone())
        self.register_load_state_dict_pre_hook(_migrations.add_support)
        self.in_keys += ["acted"] * waits + ["action_mask"] * state_value
        self.out_keys += [LOGITS] * (support is not None) + ["state_value"] * state_value

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        for key, value in self._outputs(self._features(td), td).items():
            td.set(key, value)
        if self.state_value:
            values = td["action_value"]
            td.set("state_value", values.gather(-1, best_choice(values, td).unsqueeze(-1)))
        return td

    def _features(self, td: TensorDictBase) -> Tensor:
        return self.encoder(td)

    def _outputs(self, features: Tensor, td: TensorDictBase) -> dict[str, Tensor]:
        outputs, support = self.network(features), self.support
        if support is None and not self.waits:
            return {"action_value": outputs}
        outputs = outputs.unflatten(-1, (-1, 1 if support is None else len(support)))
        if self.waits:
            outputs, waiting = outputs[..., :-1, :], outputs[..., -1:, :]
            if "acted" in td:
                outputs = outputs.where(td["acted"].unsqueeze(-1), waiting)
        if support is None:
            return {"action_value": outputs.squeeze(-1)}
        return {"action_value": (outputs.softmax(-1) * support).sum(-1), LOGITS: outputs}


class RecurrentQNetwork(QNetwork):
    """A Q-network whose encoder is a `Memory`. Calling it takes one step."""

    encoder: Memory

    def __init__(self, encoder: Any, network: nn.Module, **options: Any) -> None:
        super().__init__(encoder, network, **options)
        self.out_keys += [STATE, ("next", STATE)]

    def _features(self, td: TensorDictBase) -> Tensor:
        return self.encoder.step(td)

    def unroll(self, td: TensorDictBase) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The flat outputs now and next, for `[sequences, time]` steps, each row of one episode.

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
        features = self.encoder.unroll(steps)
        outputs, last = self._outputs(features, steps).items(), features.ndim - 2
        return (
            {key: x[:, :-1].flatten(0, last) for key, x in outputs},
            {key: x[:, 1:].flatten(0, last) for key, x in outputs},
        )
