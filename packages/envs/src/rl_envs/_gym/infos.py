"""Reading numbers from the `info` of a vector env."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rl_core import Unbounded, UsageError, convert

UNMERGED = "unmerged infos"
"""The key under which `Copies` gives each copy's info as it was."""
_NUMBER = Unbounded(1, dtype=torch.float32)


def column(info: Mapping[str, Any], key: str, rows: int) -> NDArray[np.float32]:
    """Each row's number, or NaN. For a row that has restarted, it is that of the old episode."""
    if UNMERGED in info:
        return convert.info_column(info[UNMERGED], key)
    values = _merged(info, key, rows)
    if "final_info" not in info:
        return values
    return np.where(
        _given(info, "final_info", rows), _merged(info["final_info"], key, rows), values
    )


def _merged(info: Mapping[str, Any], key: str, rows: int) -> NDArray[np.float32]:
    """Gymnasium keeps an array for each key, and under `_key` the rows that gave one."""
    outer, _, inner = key.partition(".")
    if key not in info and inner and isinstance(info.get(outer), Mapping):
        return np.where(_given(info, outer, rows), _merged(info[outer], inner, rows), np.nan)
    values = info.get(key)
    if values is None:
        return np.full((rows, 1), np.nan, np.float32)
    if isinstance(values, np.ndarray) and values.dtype.hasobject:
        return convert.info_column([{key: value} for value in values], key)
    numbers = convert.to_array(values, _NUMBER, f"the env's info {key!r}", batch=(rows,))
    return np.where(_given(info, key, rows), numbers, np.nan)


def _given(info: Mapping[str, Any], key: str, rows: int) -> NDArray[np.bool_]:
    return np.reshape(info.get(f"_{key}", [True] * rows), (rows, 1))


def column_if_numbers(info: Mapping[str, Any], key: str, rows: int) -> NDArray[np.float32]:
    """The same, for an entry that the user did not ask for, and which may be anything."""
    try:
        return column(info, key, rows)
    except UsageError:
        return np.full((rows, 1), np.nan, np.float32)
