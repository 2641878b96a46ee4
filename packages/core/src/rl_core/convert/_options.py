"""Giving each copy of an env options of its own."""

import copy
import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)


def copy_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """A deep copy of an env's options, so that what one env changes in them reaches no other.

    These are shared instead: whatever is callable, such as a function or a model; read-only and
    memory-mapped arrays; random generators, whose copies would all draw the same numbers; and
    objects that cannot be copied, such as a connection.
    """
    return _copy(dict(options), {})


def _copy(value: Any, memo: dict[int, Any]) -> Any:
    if type(value) is dict:
        return {key: _copy(item, memo) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_copy(item, memo) for item in value)
    read_only = isinstance(value, np.ndarray) and not value.flags.writeable
    if callable(value) or read_only or isinstance(value, (np.memmap, *_GENERATORS)):
        return value
    try:
        return copy.deepcopy(value, memo)
    except Exception:  # whatever the object holds may refuse in its own way
        memo.clear()  # it may hold half-made copies
        return value
