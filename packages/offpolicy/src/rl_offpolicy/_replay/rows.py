"""Rows as a flat dict of tensors, which is much faster to handle than a nested TensorDict."""

from typing import Any

from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rl_core import UsageError

Key = tuple[str, ...]
Columns = dict[Key, Tensor]
REWARD: Key = ("next", "reward")
DONE: Key = ("next", "done")
TERMINATED: Key = ("next", "terminated")
TRUNCATED: Key = ("next", "truncated")
IS_INIT: Key = ("is_init",)
TRAJ_IDS: Key = ("collector", "traj_ids")


def name(key: str | Key) -> str:
    return repr(key if isinstance(key, str) else ".".join(key))


def to_columns(td: TensorDictBase, prefix: Key = ()) -> Columns:
    columns: Columns = {}
    for key, value in td.items():
        if isinstance(value, Tensor):
            columns[*prefix, key] = value.detach() if value.requires_grad else value
        elif isinstance(value, TensorDictBase):
            columns |= to_columns(value, (*prefix, key))
        else:
            raise UsageError(f"{name((*prefix, key))} is not a tensor; a buffer holds only those")
    return columns


def to_tensordict(columns: Columns, rows: int) -> TensorDict:
    tree: dict[str, Any] = {}
    for key, value in columns.items():
        node = tree
        for part in key[:-1]:
            node = node.setdefault(part, {})
        node[key[-1]] = value
    return TensorDict(tree, (rows,))
