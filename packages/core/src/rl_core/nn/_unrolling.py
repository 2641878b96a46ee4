"""A recurrent cell run through time. Entries are `[time, rows, ...]`.

`starts` marks the steps before which the state is zero. The GRU and the LSTM are each one
operation, which keeps a graph small. Their backward passes do all that they can for every step at
once, which for a few rows is also faster eagerly.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

Cell = Callable[[Tensor, Tensor], Tensor]
_ONE_LAYER = True, 1, 0.0, False, False, False  # with biases, and with time as the first axis


def unroll(cell: Cell, x: Tensor, state: Tensor, starts: Tensor) -> Tensor:
    """The state after each step."""
    states = []
    for features, start in zip(x, starts, strict=True):
        states.append(state := cell(features, state.masked_fill(start, 0)))
    return torch.stack(states)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def unroll_gru(weights: list[Tensor], x: Tensor, state: Tensor, starts: Tensor) -> Tensor:
    """The output of each step, for a `GRUCell`'s weights."""
    return _gru(*weights, x, state, starts)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def unroll_lstm(weights: list[Tensor], x: Tensor, state: Tensor, starts: Tensor) -> Tensor:
    """The same for an `LSTMCell`'s weights. Its state has the output and then the cell state."""
    return _lstm(*weights, x, state, starts)


def _stretches(x: Tensor, starts: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The inputs from one start in any row to the next, each with the rows that start there.

    torch's own loop is faster over those, but finding them would make a GPU wait.
    """
    cuts = (starts[1:].flatten(1).any(1).nonzero()[:, 0] + 1).tolist()
    return zip(x.tensor_split(cuts), (starts[time] for time in (0, *cuts)), strict=True)


@torch.library.custom_op("rl_core::gru", mutates_args=())
def _gru(
    w_ih: Tensor, w_hh: Tensor, b_ih: Tensor, b_hh: Tensor, x: Tensor, state: Tensor, starts: Tensor
) -> Tensor:
    weights = w_ih, w_hh, b_ih, b_hh
    if not x.is_cpu:
        return unroll(lambda y, h: torch.gru_cell(y, h, *weights), x, state, starts)
    outputs, state = [], state[None]
    for inputs, start in _stretches(x, starts):
        output, state = torch.gru(inputs, state.masked_fill(start, 0), weights, *_ONE_LAYER)
        outputs.append(output)
    return torch.cat(outputs)


@torch.library.custom_op("rl_core::lstm", mutates_args=())
def _lstm(
    w_ih: Tensor, w_hh: Tensor, b_ih: Tensor, b_hh: Tensor, x: Tensor, state: Tensor, starts: Tensor
) -> Tensor:
    weights = w_ih, w_hh, b_ih, b_hh

    def cell(features: Tensor, before: Tensor) -> Tensor:
        return torch.cat(torch.lstm_cell(features, before.chunk(2, -1), *weights), -1)

    if not x.is_cpu:
        return unroll(cell, x, state, starts).chunk(2, -1)[0].contiguous()
    outputs, halves = [], list(state[None].chunk(2, -1))
    for inputs, start in _stretches(x, starts):
        halves = [half.masked_fill(start, 0) for half in halves]
        output, *halves = torch.lstm(inputs, halves, weights, *_ONE_LAYER)
        outputs.append(output)
    return torch.cat(outputs)


def _before(first: Tensor, each: Tensor, starts: Tensor) -> Tensor:
    """What each step begins with, given what each leaves."""
    return torch.cat([first[None], each[:-1]]).masked_fill(starts, 0)


def _gru_backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """With r = sigmoid(i_r + h_r), z = sigmoid(i_z + h_z) and n = tanh(i_n + r h_n), the next state
    is n + z (h - n). The i and h are the linear maps of the input and of the state."""
    w_ih, w_hh, b_ih, b_hh, x, first, starts, states = context.saved_tensors
    before = _before(first, states, starts)
    i_r, i_z, i_n = linear(x, w_ih, b_ih).chunk(3, -1)
    h_r, h_z, h_n = linear(before, w_hh, b_hh).chunk(3, -1)
    r, z = (i_r + h_r).sigmoid(), (i_z + h_z).sigmoid()
    n = (i_n + r * h_n).tanh()
    by_n, by_z = (1 - z) * (1 - n * n), (before - n) * z * (1 - z)
    by_r = by_n * h_n * r * (1 - r)
    slopes = torch.stack([by_r, by_z, by_n * r, z, by_n], 2)  # in h_r, h_z, h_n, h itself, and i_n
    to_state = torch.cat([w_hh, torch.eye(z.shape[-1], dtype=z.dtype, device=z.device)])
    passed = slopes[:, :, :4].masked_fill(starts.unsqueeze(2), 0)
    totals = _gru_totals(grad, passed, to_state).unsqueeze(2)
    each = (totals * slopes).flatten(0, 1)
    of_i, of_h = torch.cat([each[:, :2], each[:, 4:]], 1).flatten(1), each[:, :3].flatten(1)
    of_weights = of_i.T @ x.flatten(0, 1), of_h.T @ before.flatten(0, 1), of_i.sum(0), of_h.sum(0)
    of_first = (totals[0] * passed[0]).flatten(1) @ to_state
    return *of_weights, (of_i @ w_ih).view(x.shape), of_first, None


@torch.library.custom_op("rl_core::gru_totals", mutates_args=())
def _gru_totals(grad: Tensor, slopes: Tensor, weight: Tensor) -> Tensor:
    """Each state's whole gradient: its own, and what the step after it passes back."""
    totals = grad.clone(memory_format=torch.contiguous_format)
    each, spread = totals.unbind(), totals.unsqueeze(2).unbind()
    for time, slope in reversed(list(enumerate(slopes[1:]))):
        each[time].addmm_((spread[time + 1] * slope).flatten(1), weight)
    return totals


def _lstm_backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """With the gates i, f and o and the candidate g, the next cell state is f c + i g, and the
    output is o times its tanh."""
    w_ih, w_hh, b_ih, b_hh, x, first, starts, outputs = context.saved_tensors
    first_h, first_c = first.chunk(2, -1)
    h = _before(first_h, outputs, starts)
    i, f, g, o = (linear(x, w_ih, b_ih) + linear(h, w_hh, b_hh)).chunk(4, -1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    kept = f.masked_fill(starts, 0)
    cells = _lstm_cells(i * g, kept, first_c)
    c, squashed = _before(first_c, cells, starts), cells.tanh()
    by_gate = [g * i * (1 - i), c * f * (1 - f), i * (1 - g * g), squashed * o * (1 - o)]
    slopes, by_cell = torch.cat(by_gate, -1), o * (1 - squashed * squashed)
    totals = _lstm_totals(grad, slopes.masked_fill(starts, 0), by_cell, kept, w_hh)
    of_gates = totals * slopes
    of_first_h = of_gates[0].masked_fill(starts[0], 0) @ w_hh
    of_first = torch.cat([of_first_h, totals[0].chunk(4, -1)[0] * kept[0]], -1)
    of_gates = of_gates.flatten(0, 1)
    of_weights = of_gates.T @ x.flatten(0, 1), of_gates.T @ h.flatten(0, 1)
    of_x = (of_gates @ w_ih).view(x.shape)
    return *of_weights, of_gates.sum(0), of_gates.sum(0), of_x, of_first, None


@torch.library.custom_op("rl_core::lstm_cells", mutates_args=())
def _lstm_cells(added: Tensor, kept: Tensor, cell: Tensor) -> Tensor:
    """The cell state after each step, which torch's own loop does not give."""
    cells = added.clone(memory_format=torch.contiguous_format)
    for following, share in zip(cells.unbind(), kept.unbind(), strict=True):
        cell = following.addcmul_(share, cell)
    return cells


@torch.library.custom_op("rl_core::lstm_totals", mutates_args=())
def _lstm_totals(
    grad: Tensor, slopes: Tensor, by_cell: Tensor, kept: Tensor, weight: Tensor
) -> Tensor:
    """For each gate, the whole gradient of what it acts on: the cell state, or for o the output."""
    totals = slopes.new_zeros(*grad.shape[:2], 4, grad.shape[2])
    totals[:, :, 3] = grad
    whole, of_c, of_h = totals.flatten(2).unbind(), totals[:, :, :3].unbind(), totals[:, :, 3]
    each = zip(of_h.unbind(), of_h.unsqueeze(2).unbind(), by_cell.unsqueeze(2), strict=True)
    slope, share = slopes.unbind(), kept.unsqueeze(2).unbind()
    for time, (output, spread, through) in reversed(list(enumerate(each))):
        if time + 1 < len(whole):
            output.addmm_(whole[time + 1] * slope[time + 1], weight)
            torch.mul(of_c[time + 1], share[time + 1], out=of_c[time])
        of_c[time].addcmul_(spread, through)
    return totals.flatten(2)


def _keep_for_backward(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs, output)


def _empty_outputs(*given: Tensor) -> Tensor:
    _, w_hh, _, _, x, *_ = given
    return x.new_empty(*x.shape[:2], w_hh.shape[1])


for _operation, _backward in ((_gru, _gru_backward), (_lstm, _lstm_backward)):
    _operation.register_autograd(_backward, setup_context=_keep_for_backward)
    _operation.register_fake(_empty_outputs)
for _operation in (_gru_totals, _lstm_cells):
    _operation.register_fake(lambda first, *_: first.new_empty(first.shape))
_lstm_totals.register_fake(lambda _, slopes, *__: slopes.new_empty(slopes.shape))
