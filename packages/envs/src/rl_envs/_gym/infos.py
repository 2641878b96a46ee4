"""Reading numbers from the `info` of a vector env."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rl_core import UsageError, convert
from rl_envs._gym.trials import random_steps
from rl_envs._specs import FLAG, NUMBER

UNMERGED = "unmerged infos"
"""The key under which `Copies` gives each copy's info as it was."""


def matching_keys(keys: Sequence[str], env: Any) -> tuple[str, ...]:
    """`keys`, with their wildcards matched in an episode of an env or a vector env."""
    return convert.match_info_keys(keys, _at_random(env), getattr(env, "num_envs", 1))


def _at_random(env: Any) -> Iterator[Mapping[str, Any]]:
    """The infos of one episode, which is the same each time, so that workers agree on the keys."""
    env.reset(seed=0)
    for info, ended in random_steps(env):
        yield {**info, **info.get("final_info", {})}
        if ended:
            return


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
    """Read a merged info, which has an array for each key and under `_key` who gave one."""
    outer, _, inner = key.partition(".")
    if key not in info and inner and isinstance(info.get(outer), Mapping):
        return np.where(_given(info, outer, rows), _merged(info[outer], inner, rows), np.nan)
    values = info.get(key)
    if values is None:
        return np.full((rows, 1), np.nan, np.float32)
    if isinstance(values, np.ndarray) and values.dtype.hasobject:
        return convert.info_column([{key: value} for value in values], key)
    numbers = convert.to_array(values, NUMBER, f"the env's info {key!r}", batch=(rows,))
    return np.where(_given(info, key, rows), numbers, np.nan)


def _given(info: Mapping[str, Any], key: str, rows: int) -> NDArray[np.bool_]:
    given = info.get(f"_{key}", np.ones(rows, bool))
    return convert.to_array(given, FLAG, f"the env's info '_{key}'", batch=(rows,))


def column_if_numbers(info: Mapping[str, Any], key: str, rows: int) -> NDArray[np.float32]:
    """`column`, for an entry that the user did not ask for. What is no number gives NaN."""
    try:
        return column(info, key, rows)
    except UsageError:
        return np.full((rows, 1), np.nan, np.float32)
