"""Finding the Python state that a function reads, by running it once and undoing that run.

Before any code runs, a profiler hook takes the names that it mentions. Every attribute, global and
closure variable of such a name that can be reached from the function is a `Slot`, and so is every
item of a list or dict found in one.
"""

import collections
import contextlib
import copy
import functools
import logging
import math
import pickle
import random
import sys
import types
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_train._torch import has_gradient_hooks

MISSING: Any = object()
_MOST_SLOTS = 50_000
_IGNORED = {"__init__", "__dict__", "__doc__", "__name__"}
_LIBRARIES = {"torch", "tensordict", "numpy", "sympy", *sys.stdlib_module_names}
ATOMS = (str, bytes, int, float, np.generic, type(None), torch.dtype, torch.device)
BAGS = (set, collections.deque, np.ndarray)
"""Containers that are watched as a whole."""
_Generator = random.Random | np.random.Generator | np.random.RandomState | torch.Generator


class Untraceable(Exception):
    """Why a graph could not do what a function does."""


@dataclass(eq=False)
class Slot:
    """A place that holds one value, and what it held at first."""

    name: str
    place: Hashable
    read: Callable[[], Any]
    write: Callable[[Any], object] | None  # None for a container's length
    value: Any


def is_library(module_name: object) -> bool:
    """Whether this code's globals and classes can be taken not to change."""
    return str(module_name).partition(".")[0] in _LIBRARIES


class State:
    """What `root` has read and written inside `watching()`."""

    def __init__(self, root: object) -> None:
        self._slots: dict[Hashable, Slot] = {}
        self._names: set[str] = set()
        self._codes: set[types.CodeType] = set()
        self._seen: dict[int, object] = {}
        self._owners: list[Any] = []  # objects, classes and modules, which are searched by name
        self._copies: list[tuple[Any, Any, str]] = []  # of what can be changed in place
        self._importing: types.FrameType | None = None
        self._visit(root, "")

    @property
    def slots(self) -> list[Slot]:
        """With the keys that have since been added to a dict or an object."""
        for holder, before, name in self._copies:
            for key in holder.keys() - before.keys() if isinstance(holder, dict) else ():
                self._add_item(holder, key, f"{name}.{key}", MISSING)
        return list(self._slots.values())

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        before: Any = sys.getprofile()
        sys.setprofile(self._notice)
        try:
            yield
        finally:
            sys.setprofile(before if callable(before) else None)
            if hasattr(before, "enable"):  # cProfile's
                before.enable()

    def undo(self) -> None:
        """Put everything back. It raises if there was a change that a graph cannot repeat."""
        changed = []
        for slot in reversed(self.slots):
            if slot.write and not isinstance(slot.place, _Index) and slot.read() is not slot.value:
                slot.write(slot.value)
        for holder, before, name in self._copies:
            if isinstance(holder, Tensor):
                if not torch.equal(holder.cpu(), before):
                    holder.detach().copy_(before)
            elif isinstance(holder, list):
                changed += [f"it changes the contents of {name}"] * (len(holder) != len(before))
                holder[:] = before
            elif isinstance(holder, BAGS) and contents(holder) != contents(before):
                changed.append(f"it changes the contents of {name}")
                _refill(holder, before)
            elif (
                isinstance(holder, _Generator) and pickle.dumps(_generator_state(holder)) != before
            ):
                changed.append(f"it draws from {name}, a generator of its own")
                _generator_state(holder, pickle.loads(before))
        if changed:
            raise Untraceable(changed[0])

    def _notice(self, frame: types.FrameType, event: str, callee: Any) -> None:
        code = frame.f_code
        if self._importing is not None:
            self._importing = (
                None if (frame, event) == (self._importing, "return") else self._importing
            )
        elif event == "call" and code.co_name == "<module>":
            self._importing = frame
        elif event == "call":
            self._enter(frame, own=not is_library(frame.f_globals.get("__name__")))
        elif event == "c_call" and not is_library(frame.f_globals.get("__name__")):
            _refuse_if_it_leaves_no_trace(callee, code.co_qualname)

    def _enter(self, frame: types.FrameType, *, own: bool) -> None:
        code = frame.f_code
        if code not in self._codes:
            self._codes.add(code)
            self._learn({*code.co_names, *(x for x in code.co_consts if isinstance(x, str))})
            for name in frame.f_globals.keys() & code.co_names if own else ():
                self._add_item(frame.f_globals, name, name, frame.f_globals[name])
        if own and "getattr" in code.co_names:  # with a name that may be put together as it runs
            owner = frame.f_locals.get("self")
            if id(owner) in self._seen:
                self._search(owner, set(getattr(owner, "__dict__", ())))

    def _learn(self, names: set[str]) -> None:
        if names := names - self._names - _IGNORED:
            self._names |= names
            for owner in list(self._owners):
                self._search(owner, names)

    def _search(self, owner: Any, names: set[str]) -> None:
        label = (
            owner.__name__ if isinstance(owner, type | types.ModuleType) else type(owner).__name__
        )
        own = getattr(owner, "__dict__", {})
        for key in [key for key in own if key in names]:  # in an order that repeats
            if isinstance(owner, type):
                write = functools.partial(setattr, owner, key)
                read = functools.partial(own.get, key, MISSING)
                self._add(Slot(f"{label}.{key}", (id(owner), key), read, write, own[key]))
            else:
                self._add_item(own, key, f"{label}.{key}", own[key])
        for key in [key for key in getattr(type(owner), "__slots__", ()) if key in names]:
            self._add_attribute(owner, key, f"{label}.{key}")

    def _add(self, slot: Slot) -> None:
        if slot.place not in self._slots:
            if len(self._slots) == _MOST_SLOTS:
                raise Untraceable(f"it can reach over {_MOST_SLOTS:,} values, such as {slot.name}")
            self._slots[slot.place] = slot
            self._visit(slot.value, slot.name)

    def _add_item(self, holder: dict[Any, Any], key: Any, name: str, value: object) -> None:
        def write(new: object) -> None:
            if new is MISSING:
                del holder[key]
            else:
                holder[key] = new

        read = functools.partial(holder.get, key, MISSING)
        self._add(Slot(name, (id(holder), key), read, write, value))

    def _add_attribute(self, owner: object, key: str, name: str) -> None:
        read = functools.partial(getattr, owner, key, MISSING)
        write = functools.partial(object.__setattr__, owner, key)
        with contextlib.suppress(ValueError):  # a closure's variable that has no value yet
            self._add(Slot(name, (id(owner), key), read, write, read()))

    def _add_length(self, holder: dict[Any, Any] | list[Any], name: str) -> None:
        """It comes before the items, so that a check stops before it reads one that is gone."""
        self._copies.append((holder, dict(holder) if isinstance(holder, dict) else [*holder], name))
        self._add(Slot(name, id(holder), holder.__len__, None, len(holder)))

    def _visit(self, value: Any, name: str) -> None:
        if isinstance(value, str):
            self._learn({value})
        if isinstance(value, ATOMS) or value is MISSING or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, Tensor):
            if has_gradient_hooks(value):
                raise Untraceable(f"{name} has a gradient hook")
            self._copies.append((value, value.detach().to("cpu", copy=True), name))
        elif isinstance(value, BAGS):
            self._copies.append((value, copy.copy(value), name))
        elif isinstance(value, _Generator):
            self._copies.append((value, pickle.dumps(_generator_state(value)), name))
        elif isinstance(value, Iterator):
            raise Untraceable(f"it draws from {name}, an iterator")
        elif isinstance(value, logging.Logger):
            return
        elif isinstance(value, dict):
            self._add_length(value, name)
            for key, item in list(value.items()):
                self._add_item(value, key, f"{name}[{key!r}]", item)
        elif isinstance(value, list):
            self._add_length(value, name)
            for index, item in enumerate(value):
                read, write = (
                    functools.partial(x, index) for x in (value.__getitem__, value.__setitem__)
                )
                self._add(Slot(f"{name}[{index}]", _Index((id(value), index)), read, write, item))
        else:
            for part in _fixed_parts(value):
                self._visit(part, name)
            self._visit_variables(value)

    def _visit_variables(self, value: Any) -> None:
        if isinstance(value, types.FunctionType):
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                self._add_attribute(cell, "cell_contents", name)
            return
        if isinstance(value, types.ModuleType):
            searched = value is math or not is_library(value.__name__)
        elif isinstance(value, type):
            searched = not is_library(value.__module__)
        else:
            searched = hasattr(value, "__dict__") or hasattr(value, "__slots__")
            searched = searched and not isinstance(value, types.MethodType | tuple)
            if searched and hasattr(value, "__dict__"):  # a new attribute may hide a method
                self._add_length(vars(value), type(value).__name__)
        if searched:
            self._owners.append(value)
            self._search(value, self._names)


def _refuse_if_it_leaves_no_trace(builtin: Any, caller: str) -> None:
    if builtin is print or getattr(builtin, "__module__", None) == "time":
        raise Untraceable(f"{caller} calls {builtin.__name__}()")


class _Index(tuple[int, int]):
    """The place of a list's item, which is put back with the whole list."""


def _fixed_parts(value: Any) -> list[Any]:
    """What `value` refers to, and cannot be made to refer to something else."""
    if isinstance(value, tuple):
        return list(value)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, types.BuiltinMethodType):
        return [value.__self__]
    if isinstance(value, types.FunctionType):
        return [value.__defaults__, *(value.__kwdefaults__ or {}).values()]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    return list(value.__bases__) if isinstance(value, type) else [type(value)]


def contents(bag: Any) -> Hashable:
    if isinstance(bag, np.ndarray):
        return bag.shape, bag.dtype, bag.tobytes()
    return tuple(x if isinstance(x, ATOMS) else id(x) for x in bag)


def _refill(bag: Any, before: Any) -> None:
    if isinstance(bag, np.ndarray):
        bag[...] = before
    else:
        bag.clear()
        (bag.update if isinstance(bag, set) else bag.extend)(before)


def _generator_state(generator: Any, new: Any = None) -> Any:
    """Get it, or with `new` set it."""
    if isinstance(generator, torch.Generator):
        return (
            generator.get_state().numpy() if new is None else generator.set_state(torch.tensor(new))
        )
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = new or generator.bit_generator.state
        return generator.bit_generator.state
    return generator.__getstate__() if new is None else generator.__setstate__(new)
