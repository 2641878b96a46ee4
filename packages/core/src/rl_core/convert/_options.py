"""Giving each copy of an env options and random numbers of its own."""

import copy
import functools
import gc
import random
import sys
from collections.abc import Iterator, Mapping
from types import MethodType, ModuleType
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


def reseed_generators(holder: object, seed: int) -> None:
    """Send the generators in `holder` on a way of their own for each `seed`, as its copies need.

    If it is a function that makes an env, those are the generators among its arguments, and among
    the globals of the program's own modules, which a worker process has inherited.
    """
    roots = [holder]
    if callable(holder):
        installed = (sys.prefix, sys.base_prefix)
        spaces = [vars(x) for x in list(sys.modules.values()) if type(x) is ModuleType]
        own = [x for x in spaces if not (x.get("__file__") or "").startswith(installed)]
        roots = [x for space in own for x in space.values() if type(x) in _GENERATORS]
        roots += _arguments(holder)
    for generator in _shared_data(roots):
        if isinstance(generator, np.random.Generator):
            kind = type(generator.bit_generator)
            generator.bit_generator.state = kind([int(generator.integers(2**62)), seed]).state
        elif isinstance(generator, np.random.RandomState):
            generator.seed([generator.randint(2**31), seed % 2**32])
        elif type(generator) is random.Random:
            generator.seed(generator.getrandbits(62) + seed)
        elif isinstance(generator, torch.Generator) and generator.device.type == "cpu":
            generator.manual_seed(int(torch.randint(2**62, (), generator=generator)) + seed)


def _arguments(function: Any) -> Iterator[object]:
    """What a partial function, a method or a closure holds."""
    held = [getattr(function, "__self__", None)]
    if isinstance(function, functools.partial):
        held = [function.func, *function.args, *function.keywords.values()]
    for value in (*held, *(getattr(function, "__closure__", None) or ())):
        yield from _arguments(value) if callable(value) else [value]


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
        elif isinstance(item, MethodType) or not (callable(item) or isinstance(item, ModuleType)):
            inner = {id(x): x for x in gc.get_referents(item) if id(x) not in seen}
            seen.update(inner)
            waiting += inner.values()
