"""Giving each copy of an env options of its own."""

import copy
import gc
import random
from collections.abc import Iterator, Mapping
from types import ModuleType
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
    if callable(value):
        return value
    memo.update({id(x): x for x in _shared_data(value)})  # which `deepcopy` then takes as they are
    try:
        return copy.deepcopy(value, memo)
    except Exception:  # whatever the object holds may refuse in its own way
        memo.clear()  # it may hold half-made copies
        return value


def _shared_data(value: object) -> Iterator[object]:
    """The generators and read-only arrays in `value`, which may be a config object of any kind."""
    waiting, seen = [value], {id(value)}
    while waiting:
        item = waiting.pop()
        read_only = isinstance(item, np.ndarray) and not item.flags.writeable
        if read_only or isinstance(item, (np.memmap, *_GENERATORS)):
            yield item
        elif not (callable(item) or isinstance(item, ModuleType)):
            inner = {id(x): x for x in gc.get_referents(item) if id(x) not in seen}
            seen.update(inner)
            waiting += inner.values()
