"""Acting and stepping a pure env, several steps to a compiled call."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rl_core import distributed
from rl_train._compile.flat import Structure, flatten
from rl_train._compile.form import Outputs
from rl_train._compile.function import Compiled

log = logging.getLogger("rl_train")
_MOST_STEPS = 4  # more would save little, and each takes as long to compile as the first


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
        self._compiled = Compiled(self._steps, "acting and stepping")

    def fill(
        self, batch: TensorDictBase, start: int, td: TensorDictBase
    ) -> tuple[int, TensorDictBase]:
        """Write the steps from `start` on. Returns how far it got, and the input that follows."""
        if self._compiled.refusal is not None:
            return start, td
        structure, inputs = flatten(td)
        (keys, _, _), columns = flatten(batch)
        calls: list[list[Tensor]] = []
        for _ in range(start, batch.shape[1], self.length):
            outputs = self._compiled((structure, keys), inputs, again=bool(calls))
            if outputs is None:
                if self._compiled.refusal and not distributed.rank():
                    log.warning("acting runs eagerly, not compiled: %s", self._compiled.refusal)
                break
            tensors = list(outputs.values())
            inputs = tensors[len(keys) :]
            calls.append(tensors)
        end = start + len(calls) * self.length
        for column, parts in zip(columns, zip(*calls, strict=True), strict=False):
            column[:, start:end] = torch.cat(parts, 1)
        return end, structure.build(inputs)

    def _steps(
        self, static: tuple[Structure, tuple[Any, ...]], inputs: Sequence[Tensor]
    ) -> Outputs:
        structure, keys = static
        td, steps = structure.build(inputs), []
        for _ in range(self.length):
            step, td = self._step(td)
            steps.append([step[key] for key in keys])
        columns = [torch.stack(column, 1) for column in zip(*steps, strict=True)]
        return dict(enumerate([*columns, *(td[key] for key in structure.keys)]))
