"""An actor-critic with memory."""

from typing import Annotated, Any, Literal

import torch
from annotated_types import Interval
from tensordict import TensorDictBase
from torch import Tensor, nn

from rl_core._plugins.options import checked
from rl_core._specs import Composite, Spec
from rl_core._stock import is_unmodified
from rl_core.nn._actor_critic import Actor, ActorCritic
from rl_core.nn._unrolling import unroll, unroll_gru, unroll_lstm

STATE = "recurrent_state"
Cell = Literal["gru", "lstm"]
_WIDE = 4096  # outputs in a step; from there on, autograd is faster, as it stays in the cache


class RecurrentActorCritic(ActorCritic):
    """An actor-critic whose trunk ends in a recurrent cell, which starts each episode from zero.

    Acting takes one step, from `recurrent_state` to `next.recurrent_state`. On a batch of
    `[envs, time]`, `get_dist` starts from each row's first state and runs through time, so that
    gradients do too; the learner keeps the rows whole.

    Args:
        memory: The cell. An LSTM's `recurrent_state` has its output and then its cell state.
        state_size: The size of the cell's output.
    """

    minibatch_unit = "sequence"

    @checked
    def __init__(
        self,
        observation_spec: Composite,
        action_spec: Spec,
        *,
        memory: Cell = "gru",
        state_size: Annotated[int, Interval(ge=1, le=8192)] = 64,
        **options: Any,
    ) -> None:
        self.memory, self.state_size = memory, state_size
        super().__init__(observation_spec, action_spec, **options)

    def _add_memory(self, encoder: nn.Module, width: int) -> tuple[nn.Module, int, type[Actor]]:
        memory = Memory(encoder, width, self.state_size, cell=self.memory)
        return memory, self.state_size, RecurrentActor


class Memory(nn.Module):
    """An encoder followed by a GRU or an LSTM, whose state starts from zero with each episode.

    Calling it takes each step from its own stored `recurrent_state`, which is all that acting and
    a critic need. Entries may have an axis of agents after the batch's.

    Args:
        encoder: Maps a TensorDict to features, and has `in_keys`.
        width: How many features it gives.
        size: The size of the cell's output. An LSTM's state is twice as large.
        masked: Forget the state of an agent whose `mask` is false.
        cell: "gru" or "lstm".
    """

    def __init__(
        self, encoder: Any, width: int, size: int, *, masked: bool = False, cell: Cell = "gru"
    ) -> None:
        super().__init__()
        self.encoder, self.masked = encoder, masked
        self.cell = {"gru": nn.GRUCell, "lstm": nn.LSTMCell}[cell](width, size)
        self.in_keys = [*encoder.in_keys, STATE, "is_init", *["mask"] * masked]
        self.out_features = size
        for name, parameter in self.cell.named_parameters():
            (nn.init.zeros_ if name.startswith("bias") else nn.init.orthogonal_)(parameter)

    def forward(self, td: TensorDictBase) -> Tensor:
        x = self.encoder(td)
        return self._output(self._next(x, self._state(td, x), self._absent(td)))

    def step(self, td: TensorDictBase) -> Tensor:
        """The same, for acting: it also writes the states before and after into `td`."""
        x = self.encoder(td)
        state = self._state(td, x)
        following = self._next(x, state, self._absent(td))
        td.set(STATE, state).set(("next", STATE), following)
        return self._output(following)

    def unroll(self, td: TensorDictBase) -> Tensor:
        """The outputs of each step of the last batch axis, from the first stored state alone."""
        x, axis = self.encoder(td), td.ndim - 1
        state, starts = self._state(td, x).select(axis, 0), self._starts(td, x)
        shape = (*x.shape[:-1], 1)
        starts = x.new_zeros(shape, dtype=torch.bool) if starts is None else starts.expand(shape)

        def by_time(entry: Tensor) -> Tensor:
            return entry.movedim(axis, 0).flatten(1, -2)

        absent, cell = self._absent(td), self.cell
        starts = by_time(starts)
        if absent is not None:  # an agent who comes back starts from zero
            absent = by_time(absent.expand(shape))
            starts = torch.cat([starts[:1], starts[1:] | (absent[:-1] & ~absent[1:])])
        steps = by_time(x), state.flatten(0, -2), starts
        stock = is_unmodified(cell, nn.GRUCell, nn.LSTMCell)
        eager = x.is_cpu and torch.is_grad_enabled() and not torch.compiler.is_compiling()
        wide = eager and len(steps[1]) * self.out_features >= _WIDE
        if stock and not wide and not torch.is_autocast_enabled(x.device.type):
            at_once = unroll_lstm if self._is_lstm else unroll_gru
            outputs = at_once([cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh], *steps)
        else:
            outputs = self._output(unroll(self._advance, *steps))
        outputs = outputs if absent is None else outputs.masked_fill(absent, 0)
        return outputs.unflatten(1, state.shape[:-1]).movedim(0, axis)

    @property
    def _is_lstm(self) -> bool:
        return isinstance(self.cell, nn.LSTMCell)

    def _advance(self, x: Tensor, state: Tensor) -> Tensor:
        if self._is_lstm:
            return torch.cat(self.cell(x, state.chunk(2, -1)), -1)
        return self.cell(x, state)

    def _output(self, state: Tensor) -> Tensor:
        return state[..., : self.cell.hidden_size] if self._is_lstm else state

    def _state(self, td: TensorDictBase, x: Tensor) -> Tensor:
        if STATE not in td:
            return x.new_zeros(*x.shape[:-1], self.cell.hidden_size * (1 + self._is_lstm))
        starts = self._starts(td, x)
        return td[STATE] if starts is None else td[STATE].masked_fill(starts, 0)

    def _starts(self, td: TensorDictBase, x: Tensor) -> Tensor | None:
        if "is_init" not in td:
            return None
        return td["is_init"].reshape(*td.batch_size, *[1] * (x.ndim - td.ndim))

    def _absent(self, td: TensorDictBase) -> Tensor | None:
        return ~td["mask"] if self.masked and "mask" in td else None

    def _next(self, x: Tensor, state: Tensor, absent: Tensor | None) -> Tensor:
        rows = self._advance(x.reshape(-1, x.shape[-1]), state.reshape(-1, state.shape[-1]))
        rows = rows.reshape(state.shape)
        return rows if absent is None else rows.masked_fill(absent, 0)


class RecurrentActor(Actor):
    """An `Actor` whose encoder is a `Memory`. On `[envs, time]`, `get_dist` runs through time."""

    minibatch_unit = "sequence"

    def __init__(self, *parts: Any, **options: Any) -> None:
        super().__init__(*parts, **options)
        self.out_keys += [STATE, ("next", STATE)]

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        return self._act(self.encoder.step(td), td)

    def _features(self, td: TensorDictBase) -> Tensor:
        in_time = td.ndim > 1 and "is_init" in td
        return self.encoder.unroll(td) if in_time else self.encoder(td)
