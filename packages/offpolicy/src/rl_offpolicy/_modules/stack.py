"""A perceptron, or several side by side, in as few operations as torch allows."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from rl_core import UsageError
from rl_offpolicy._modules.norms import NORMS, BatchNorm, Norm, Pick
from rl_offpolicy._torch import own_parameters

Members = slice | Tensor | None
"""Which of several networks to run, or None for all."""
_CACHED = 2**17  # a CPU's cache holds a few layers' outputs of this many numbers


class Stack(nn.Module):
    """Maps `[*batch, widths[0]]` to `[*batch, widths[-1]]`. Layers start as `nn.Linear` would.

    Weights are `[inputs, outputs]`, which is faster, and each layer of all networks is one product.

    Args:
        widths: The sizes of the input and of each layer.
        activation: Makes what follows each hidden layer.
        size: That many networks share the input, and the output has a first axis for them.
        agents: Each of so many has weights of its own. They are the last batch axis of the input,
            or vary fastest in a flat batch.
        norm: What comes between each hidden layer and its activation. Batch norm also standardises
            the input. It takes the batch's own moments only in a pass that trains these weights.
        residual: The first hidden layer is linear, and each pair after it adds to its output. That
            sum is scaled to a root mean square of 1.
    """

    def __init__(
        self,
        widths: Sequence[int],
        activation: Callable[[], nn.Module],
        size: int | None = None,
        agents: int | None = None,
        *,
        norm: Norm | None = None,
        residual: bool = False,
    ) -> None:
        super().__init__()
        hidden = widths[1:-1]
        if residual and (len(hidden) % 2 == 0 or len({*hidden[::2]}) > 1):
            raise UsageError(
                "a residual network has one layer and then pairs that each end in its size, as in "
                f"[128, 256, 128]; not {list(hidden)}"
            )
        self.activation = torch.relu_ if activation is nn.ReLU else activation()
        self.size, self.agents, self.residual = size, agents, residual
        self._rows_in_cache = max(256, _CACHED // (max(widths) * (size or 1)))
        networks = (size or 1, agents) if agents else (size,) if size else ()
        row = (*networks, 1) if networks else ()
        for depth, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
            bound = 1 / math.sqrt(inputs)
            shapes = {"weight": (*networks, inputs, outputs), "bias": (*row, outputs)}
            for kind, shape in shapes.items():
                values = torch.empty(shape).uniform_(-bound, bound)
                self.register_parameter(f"{kind}{depth}", nn.Parameter(values))
        self.input_norm = BatchNorm(*row, widths[0]) if norm == "batch" else None
        self.norms = norm and nn.ModuleList(NORMS[norm](*row, x) for x in hidden[residual:])

    def forward(self, x: Tensor, members: Members = None, frozen: bool = False) -> Tensor:
        """Run only `members`, if given. When `frozen`, the weights get no gradient."""

        def pick(weight: Tensor) -> Tensor:
            weight = weight.detach() if frozen else weight
            weight = weight if members is None else weight[members]
            return weight.flatten(0, 1) if self.agents else weight

        tensors = [pick(weight) for weight in own_parameters(self)]
        learning = self.training and torch.is_grad_enabled() and not frozen

        def run(rows: Tensor) -> Tensor:
            return self._run(rows, tensors, pick, learning)

        if self.agents:
            return self._run_by_agent(x, run, self.agents, len(tensors[0]) // self.agents)
        if x.ndim == 2:
            return run(x)
        rows = x.reshape(-1, x.shape[-1])
        in_parts = x.is_cpu and self.input_norm is None and not torch.compiler.is_compiling()
        if in_parts and rows.shape[0] > self._rows_in_cache:
            out = torch.cat([run(part) for part in rows.split(self._rows_in_cache)], -2)
        else:
            out = run(rows)
        return out.view(*out.shape[:-2], *x.shape[:-1], out.shape[-1])

    @torch.no_grad()
    def normalize_weights(self) -> None:
        """Scale the weights of each hidden unit to length 1."""
        for weight in own_parameters(self)[:-2:2]:
            weight.mul_(weight.square().sum(-2, keepdim=True).add(1e-16).rsqrt())

    def _run_by_agent(
        self, x: Tensor, run: Callable[[Tensor], Tensor], agents: int, members: int
    ) -> Tensor:
        if x.ndim > 2 and x.shape[-2] != agents:
            raise ValueError(f"there are weights for {agents} agents, not for {x.shape[-2]}")
        rows = x.reshape(-1, agents, x.shape[-1]).transpose(0, 1).repeat(members, 1, 1)
        out = run(rows).unflatten(0, (members, agents)).transpose(1, 2)
        out = out.reshape(members, *x.shape[:-1], out.shape[-1])
        return out if self.size else out[0]

    def _run(self, x: Tensor, tensors: list[Tensor], pick: Pick, learning: bool) -> Tensor:
        if several := tensors[0].ndim > 2:
            x = x.expand(tensors[0].shape[0], -1, -1)
        if self.input_norm is not None:
            x = self.input_norm(x, pick, learning)
        product = torch.baddbmm if several else torch.addmm
        *hidden, (weight, bias) = zip(tensors[::2], tensors[1::2], strict=True)
        if self.residual:
            (first_weight, first_bias), *hidden = hidden
            x = stream = product(first_bias, x, first_weight)
        for depth, (inner_weight, inner_bias) in enumerate(hidden):
            x = product(inner_bias, x, inner_weight)
            x = self.activation(self.norms[depth](x, pick, learning) if self.norms else x)
            if self.residual and depth % 2:
                x = stream = stream + x
        if self.residual:
            x = functional.rms_norm(x, x.shape[-1:], eps=1e-6)
        if several and weight.shape[-1] == 1:  # faster with the single row first
            return product(bias, weight.mT, x.mT).mT
        return product(bias, x, weight)
