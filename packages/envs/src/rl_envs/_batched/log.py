"""The numbers that a simulator logs for itself."""

import math
import numbers
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


class Log:
    """Sums each entry's mean on its own device, and waits for that only when it is read."""

    def __init__(self) -> None:
        self._totals: dict[str, Any] = defaultdict(float)
        self._counts: dict[str, int] = defaultdict(int)
        self._marks: list[object] = []
        self._held: object = None  # so that nothing new can take an id that is among the marks

    def note(self, entries: object) -> bool:
        """Remember this log, and say whether anything may have been written since the last.

        Isaac Lab writes its log when rows restart, and returns it again in each step after.
        Comparing values would wait for the device, so this compares objects and their versions.
        """
        values = [*entries.values()] if isinstance(entries, Mapping) else []
        before, self._marks = self._marks, [id(entries), *map(_mark, values)]
        self._held = entries, values
        # An integer that is written again may well be the same object.
        return self._marks != before or all(isinstance(x, int) for x in values)

    def add(self, entries: object, *, ended: bool) -> None:
        """Count a step's log, unless it is an earlier step's and no episode has `ended`."""
        if not (self.note(entries) or ended) or not isinstance(entries, Mapping):
            return
        for key, value in entries.items():
            if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
                value = torch.tensor(value)
            if isinstance(value, Tensor) and value.numel():
                value = value.detach().float().mean()
            elif not isinstance(value, numbers.Real):
                continue
            self._totals[key] = self._totals[key] + value
            self._counts[key] += 1

    def pop(self) -> dict[str, float]:
        """The means of what was logged since the last call."""
        means = {str(k).strip("/"): float(x) / self._counts[k] for k, x in self._totals.items()}
        self._totals.clear()
        self._counts.clear()
        return {key: x for key, x in means.items() if math.isfinite(x)}


def _mark(value: object) -> object:
    """What is equal for two readings only if the value was not written between them."""
    if isinstance(value, np.ndarray) or (isinstance(value, Tensor) and value.is_inference()):
        return object()  # these keep no count of their writes
    return id(value), value._version if isinstance(value, Tensor) else 0
