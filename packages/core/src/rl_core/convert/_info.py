"""The numbers in a simulator's `info`."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rl_core._errors import UsageError
from rl_core.convert._values import as_numbers, exact

_FLOAT = np.dtype("float32")


def info_column(infos: Sequence[Mapping[str, Any] | None], key: str) -> NDArray[np.float32]:
    """The number under `key` in each info, as `[len(infos), 1]`; NaN where there is none.

    A key with dots, such as "episode.r", may also name an entry of a nested dict.
    """
    values = [_entry(info, key) for info in infos]
    return exact(values, _FLOAT, (len(values),), (1,), f"the env's info {key!r}")


def match_info_keys(
    keys: Sequence[str], infos: Iterable[Mapping[str, Any]], rows: int = 1
) -> tuple[str, ...]:
    """`keys`, with each one that has a `*` replaced by the entries of `infos` that it matches.

    An entry counts if it has one number for each of `rows`. `infos` is read only if there is a `*`.
    """
    patterns = [key for key in keys if "*" in key]
    names = [*{x: None for info in infos for x in _names(info, rows)}] if patterns else []
    matches = {key: [name for name in names if fnmatchcase(name, key)] for key in patterns}
    for key in (key for key in patterns if not matches[key]):
        raise UsageError(f"info_keys has {key!r}, which matches no number in the info: {names}")
    return tuple(dict.fromkeys(name for key in keys for name in matches.get(key, [key])))


def _names(info: Mapping[str, Any], rows: int) -> Iterator[str]:
    """Gymnasium's own entries about a batch's rows are left out."""
    for key, value in info.items():
        if not isinstance(key, str) or key.startswith(("_", "final_obs", "final_info")):
            continue
        if isinstance(value, Mapping):
            yield from (f"{key}.{name}" for name in _names(value, rows))
        elif (numbers := as_numbers(value)) is not None and numbers.size == rows:
            yield key


def _entry(info: Any, key: str) -> object:
    if not isinstance(info, Mapping):
        return math.nan
    if (value := info.get(key)) is not None:
        return value
    outer, _, inner = key.partition(".")
    return _entry(info.get(outer), inner) if inner else math.nan
