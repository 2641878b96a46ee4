"""An actor-critic with memory."""

from typing import Annotated, Any

import torch
from annotated_types import Interval
from tensordict import TensorDictBase
from torch import Tensor, nn

from rl_core._plugins.options import checked
from rl_core._specs import Composite, Spec
from rl_core.nn._actor_critic import Actor, ActorCritic

STATE = "recurrent_state"


class RecurrentActorCritic(ActorCritic):
    """An actor-critic whose trunk ends in a GRU, whose state starts from zero with each episode.

    Acting takes one step, from `recurrent_state` to `next.recurrent_state`. On a batch of
    `[envs, time]`, `get_dist` starts from each row's first state and runs through time, so that
    gradients do too; the learner keeps the rows whole.

    Args:
        state_size: The size of the GRU's state.
    """

    minibatch_unit = "sequence"
    traceable = False  # its graph has a copy of the GRU for each step, and takes minutes to compile

    @checked
    def __init__(
        self,
        observation_spec: Composite,
        action_spec: Spec,
        *,
        state_size: Annotated[int, Interval(ge=1, le=8192)] = 64,
        **options: Any,
    ) -> None:
        self.state_size = state_size
        super().__init__(observation_spec, action_spec, **options)

    def _add_memory(self, encoder: nn.Module, width: int) -> tuple[nn.Module, int, type[Actor]]:
        return _Memory(encoder, width, self.state_size), self.state_size, _RecurrentActor


class _Memory(nn.Module):
    """Calling it takes each step from its own stored state, which is all that a critic needs."""

    def __init__(self, encoder: Any, width: int, size: int) -> None:
        super().__init__()
        self.encoder, self.cell = encoder, nn.GRUCell(width, size)
        self.in_keys = [*encoder.in_keys, STATE, "is_init"]
        for name, parameter in self.cell.named_parameters():
            (nn.init.zeros_ if name.startswith("bias") else nn.init.orthogonal_)(parameter)

    def state(self, td: TensorDictBase) -> Tensor:
        if STATE not in td:
            return self.cell.weight_hh.new_zeros(*td.batch_size, self.cell.hidden_size)
        return td[STATE].masked_fill(td["is_init"], 0) if "is_init" in td else td[STATE]

    def forward(self, td: TensorDictBase) -> Tensor:
        x, state = self.encoder(td), self.state(td)
        rows = self.cell(x.reshape(-1, x.shape[-1]), state.reshape(-1, state.shape[-1]))
        return rows.reshape(state.shape)

    def unroll(self, td: TensorDictBase) -> Tensor:
        """The states after each step of the last batch axis, from the first stored one alone."""
        inputs, starts = (x.flatten(0, -3).unbind(1) for x in (self.encoder(td), td["is_init"]))
        state, states = self.state(td).flatten(0, -3)[:, 0], []
        for x, start in zip(inputs, starts, strict=True):
            state = self.cell(x, state.masked_fill(start, 0))
            states.append(state)
        return torch.stack(states, 1).reshape(*td.batch_size, -1)


class _RecurrentActor(Actor):
    minibatch_unit = "sequence"

    def __init__(self, *parts: Any, **options: Any) -> None:
        super().__init__(*parts, **options)
        self.out_keys += [STATE, ("next", STATE)]

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        following = self.encoder(td.set(STATE, self.encoder.state(td)))
        return self._act(following, td).set(("next", STATE), following)

    def _features(self, td: TensorDictBase) -> Tensor:
        in_time = td.ndim > 1 and "is_init" in td
        return self.encoder.unroll(td) if in_time else self.encoder(td)
