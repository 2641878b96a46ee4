"""Finding which of many slots have changed, in loops that stay inside the interpreter's C code."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from rl_train._compile.backups import BAGS
from rl_train._compile.state import MISSING, Slot, leaves
from rl_train._torch import tensor_traits


class Watch:
    """Compares slots with what they held at first. It runs before every batch's updates."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self._lengths = [x for x in slots if x.write is None]
        self._items = [x for x in slots if x.write and x.holder is not None]
        self._others = [x for x in slots if x.write and x.holder is None]
        self._sized, self._sizes = _columns(self._lengths, "holder", "value")
        self._dicts, self._keys, self._values = _columns(self._items, "holder", "key", "value")
        self._bags = [x for x in slots if leaves(x.value, x.read, BAGS)]
        held = [(x, tensor) for x in slots for tensor, _ in leaves(x.value, x.read, Tensor)]
        self._holding, self._tensors = [x for x, _ in held], [tensor for _, tensor in held]
        self._traits = list(map(tensor_traits, self._tensors))
        self._strides = list(map(Tensor.stride, self._tensors))

    def suspects(self) -> Iterator[Slot]:
        """The slots that may have changed; first the lengths, which say what can still be read."""
        pick, differs, is_not = itertools.compress, operator.ne, operator.is_not
        yield from pick(self._lengths, map(differs, map(len, self._sized), self._sizes))
        items = map(dict.get, self._dicts, self._keys, itertools.repeat(MISSING))
        yield from pick(self._items, map(is_not, items, self._values))
        yield from (x for x in self._others if x.read() is not x.value)
        yield from pick(
            self._holding, map(differs, map(tensor_traits, self._tensors), self._traits)
        )
        yield from pick(
            self._holding, map(differs, map(Tensor.stride, self._tensors), self._strides)
        )
        yield from self._bags


def _columns(slots: list[Slot], *names: str) -> list[list[Any]]:
    return [[getattr(slot, name) for slot in slots] for name in names]
