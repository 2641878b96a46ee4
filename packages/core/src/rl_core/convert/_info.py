"""The numbers in a simulator's `info`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rl_core.convert._values import exact

_FLOAT = np.dtype("float32")


def info_column(infos: Sequence[Mapping[str, Any] | None], key: str) -> NDArray[np.float32]:
    """The number under `key` in each info, as `[len(infos), 1]`; NaN where there is none.

    A key with dots, such as "episode.r", may also name an entry of a nested dict.
    """
    values = [_entry(info, key) for info in infos]
    return exact(values, _FLOAT, (len(values),), (1,), f"the env's info {key!r}")


def _entry(info: Any, key: str) -> object:
    if not isinstance(info, Mapping):
        return math.nan
    if (value := info.get(key)) is not None:
        return value
    outer, _, inner = key.partition(".")
    return _entry(info.get(outer), inner) if inner else math.nan
