"""Putting back what a trial run has changed in place."""

import collections
import copy
import pickle
import random
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

ATOMS = (str, bytes, int, float, np.generic, type(None), torch.dtype, torch.device)
BAGS = (set, collections.deque, np.ndarray)
"""Containers that are watched as a whole."""
_Generator = random.Random | np.random.Generator | np.random.RandomState | torch.Generator
Restore = Callable[[], str | None]
"""If a graph could not repeat the change that it undoes, it says what that was."""


def back_up(value: Any, name: str) -> Restore | None:
    """None for a value that is not changed in place, or only through its slots."""
    if isinstance(value, Tensor):
        return _tensor(value, name)
    if isinstance(value, (list, *BAGS)):
        return _container(value, name)
    return _generator(value, name) if isinstance(value, _Generator) else None


def contents(bag: Any) -> Hashable:
    if isinstance(bag, np.ndarray):
        return bag.shape, bag.dtype, bag.tobytes()
    return tuple(x if isinstance(x, ATOMS) else id(x) for x in bag)


def _tensor(tensor: Tensor, name: str) -> Restore:
    memory, trains = tensor.detach(), tensor.requires_grad
    values = memory.to("cpu", copy=True)

    def restore() -> str | None:
        change = None
        if tensor.data_ptr() != memory.data_ptr():
            tensor.data, change = memory, f"it assigns to the data of {name}; use copy_"
        if tensor.requires_grad != trains:
            tensor.requires_grad, change = trains, f"it switches the gradient of {name} on or off"
        if not torch.equal(memory.cpu(), values):
            memory.copy_(values)
        return change

    return restore


def _container(holder: Any, name: str) -> Restore:
    before = copy.copy(holder)

    def restore() -> str | None:
        if isinstance(holder, list):  # whose items are slots
            same, holder[:] = len(holder) == len(before), before
        elif not (same := contents(holder) == contents(before)):
            if isinstance(holder, np.ndarray):
                holder[...] = before
            else:
                holder.clear()
                (holder.update if isinstance(holder, set) else holder.extend)(before)
        return None if same else f"it changes the contents of {name}"

    return restore


def _generator(generator: Any, name: str) -> Restore:
    if isinstance(generator, np.random.Generator):
        generator = generator.bit_generator
    if isinstance(generator, torch.Generator):
        before = generator.get_state()
        get, put = lambda: generator.get_state().tolist(), lambda: generator.set_state(before)
    else:
        state = copy.deepcopy(generator.__getstate__())
        get, put = generator.__getstate__, lambda: generator.__setstate__(state)
    first = pickle.dumps(get())

    def restore() -> str | None:
        if pickle.dumps(get()) == first:
            return None
        put()
        return f"it draws from {name}, a generator of its own"

    return restore
