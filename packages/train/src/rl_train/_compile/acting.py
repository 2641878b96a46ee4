"""Compiled acting: together with the steps of a pure env, or alone in any other."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rl_core import Module
from rl_train._compile.flat import Structure, flatten
from rl_train._compile.form import Outputs, layout
from rl_train._compile.function import Compiled
from rl_train._compile.state import Untraceable

_MOST_STEPS = 4  # more would save little, and each takes as long to compile as the first


def _flatten_for(compiled: Compiled, td: TensorDictBase) -> tuple[Structure, list[Tensor]] | None:
    """None if `compiled` has given up, as it does when `td` is more than tensors."""
    try:
        return None if compiled.given_up else flatten(td)
    except Untraceable as error:
        compiled.give_up(error)
        return None


class CompiledPolicy:
    """Does what calling `module` does. Within a batch, only acting may change the module."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._compiled = Compiled(self._act, "acting", warns=True)
        self._latest: Hashable = None

    def start_batch(self, module: Module) -> None:
        """Anything may have changed since the last, even which module acts."""
        self._module, self._latest = module, None

    def __call__(self, td: TensorDictBase) -> TensorDictBase:
        flat = _flatten_for(self._compiled, td)
        if flat is not None and (written := self.outputs(*flat)) is not None:
            for key, value in written.items():
                td.set(key, value)
            return td
        return self._module(td)

    def outputs(self, structure: Structure, inputs: Sequence[Tensor]) -> Outputs | None:
        """What the module writes, by key; or None if it has to be called eagerly."""
        before, self._latest = self._latest, (structure, *map(layout, inputs))
        return self._compiled(structure, inputs, again=self._latest == before)

    def _act(self, structure: Structure, inputs: Sequence[Tensor]) -> Outputs:
        given = dict(zip(structure.keys, inputs, strict=True))
        after, tensors = flatten(self._module(structure.build(inputs)))
        if not {*after.nodes} <= {
            *structure.nodes,
            *((x, structure.shape) for x, _ in after.nodes),
        }:
            raise Untraceable("it writes a nested entry that has batch axes of its own")
        return {k: x for k, x in zip(after.keys, tensors, strict=True) if x is not given.get(k)}


class CompiledSteps:
    """Fills a collector's batch.

    Args:
        step: Takes the policy's input, and gives the finished step and the following input.
        steps: The length of a batch.
    """

    def __init__(
        self, step: Callable[[TensorDictBase], tuple[TensorDictBase, TensorDictBase]], steps: int
    ) -> None:
        self._step = step
        self.length = max(size for size in range(1, _MOST_STEPS + 1) if not steps % size)
        """The steps in one call."""
        self._compiled = Compiled(self._steps, "acting and stepping", warns=True)
        self._columns: tuple[Tensor, ...] = ()

    def fill(
        self, batch: TensorDictBase, start: int, td: TensorDictBase
    ) -> tuple[int, TensorDictBase]:
        """Write the steps from `start` on. Returns how far it got, and the input that follows."""
        if (flat := _flatten_for(self._compiled, td)) is None:
            return start, td
        (keys, _, _), columns = flatten(batch)
        self._columns, (structure, inputs) = tuple(columns), flat
        times = torch.arange(start, start + self.length, device=columns[0].device)
        inputs, end = [*inputs, times], start
        while end < batch.shape[1]:
            outputs = self._compiled((structure, keys), inputs, again=end > start)
            if outputs is None:
                break
            inputs, end = list(outputs.values()), end + self.length
        return end, structure.build(inputs[:-1])

    def _steps(
        self, static: tuple[Structure, tuple[Any, ...]], inputs: Sequence[Tensor]
    ) -> Outputs:
        """From the policy's input and the steps' times, to those of the call after."""
        (structure, keys), (*tensors, times) = static, inputs
        td = structure.build(tensors)
        for time in times.split(1):
            step, td = self._step(td)
            for key, column in zip(keys, self._columns, strict=True):
                column.index_copy_(1, time, step[key].unsqueeze(1).to(column))
        return dict(enumerate([*(td[key] for key in structure.keys), times + self.length]))
