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

    def add(self, entries: object) -> None:
        for key, value in entries.items() if isinstance(entries, Mapping) else ():
            if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
                value = torch.tensor(value)
            if isinstance(value, Tensor) and value.numel():
                value = value.detach().float().mean()
            elif not isinstance(value, numbers.Real):
                continue
            self._totals[key] = self._totals[key] + value
            self._counts[key] += 1

    def pop(self) -> dict[str, float]:
        """The means over the steps since the last call."""
        means = {str(k).strip("/"): float(x) / self._counts[k] for k, x in self._totals.items()}
        self._totals.clear()
        self._counts.clear()
        return {key: x for key, x in means.items() if math.isfinite(x)}
