"""Finding the Python state that a function reads, by running it once and undoing that run.

Before any code runs, a profiler hook takes the names that it mentions. Every attribute, global and
closure variable of such a name that can be reached from the function is a `Slot`. So is every item
of a list or dict found in one, and every number that a reached object holds.
"""

import collections
import contextlib
import functools
import gc
import io
import logging
import math
import sys
import types
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from rl_train._compile.backups import ATOMS, Restore, back_up
from rl_train._torch import has_gradient_hooks

MISSING: Any = object()
_MOST_SLOTS = 50_000
_IGNORED = {"__init__", "__dict__", "__doc__", "__name__"}
_LIBRARIES = {"torch", "tensordict", "numpy", "sympy", *sys.stdlib_module_names}
NUMBERS = (int, float, np.number, np.bool_)
_NOT_STATE = (*ATOMS, logging.Logger, io.IOBase)
_SEEDING = {"manual_seed", "seed", "set_rng_state"}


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
    holder: Any = None  # the container whose length it is, or the dict whose item
    key: Hashable = None


def is_library(module_name: object) -> bool:
    """Whether this code's globals and classes can be taken not to change."""
    return str(module_name).partition(".")[0] in _LIBRARIES


def item_reader(read: Callable[[], Any], index: int) -> Callable[[], Any]:
    return lambda: read()[index]


def leaves(value: Any, read: Callable[[], Any], kinds: Any) -> list[tuple[Any, Callable[[], Any]]]:
    """The things of these kinds that `value` is or has in tuples, and how to read each anew."""
    if isinstance(value, tuple):
        return [
            x for i, item in enumerate(value) for x in leaves(item, item_reader(read, i), kinds)
        ]
    return [(value, read)] if isinstance(value, kinds) else []


class State:
    """What `root` has read and written inside `watching()`."""

    def __init__(self, root: object) -> None:
        self._slots: dict[Hashable, Slot] = {}
        self._names: set[str] = set()
        self._codes: set[types.CodeType] = set()
        self._seen: dict[int, object] = {}
        self._owners: list[Any] = []  # objects, classes and modules, which are searched by name
        self._dicts: list[tuple[dict[Any, Any], set[Any], str]] = []  # with their first keys
        self._restores: list[Restore] = []
        self.tensors: list[Tensor] = []
        self._importing: types.FrameType | None = None
        self._visit(root, "")

    @property
    def slots(self) -> list[Slot]:
        """With the keys that have since been added to a dict or an object."""
        for holder, keys, name in self._dicts:
            for key in [key for key in holder if key not in keys]:
                self._add_item(holder, key, f"{name}.{key}", MISSING)
        return list(self._slots.values())

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        before: Any = sys.getprofile()
        collects = gc.isenabled()
        gc.disable()  # its callbacks would be watched, and a refusal in one ends the watch unseen
        sys.setprofile(self._notice)
        try:
            yield
        finally:
            sys.setprofile(before if callable(before) else None)
            if hasattr(before, "enable"):  # cProfile's
                before.enable()
            if collects:
                gc.enable()

    def undo(self) -> None:
        """Put everything back. It raises if there was a change that a graph cannot repeat."""
        for slot in reversed(self.slots):
            if slot.write and not isinstance(slot.place, _Index) and slot.read() is not slot.value:
                slot.write(slot.value)
        if changes := [change for restore in self._restores if (change := restore())]:
            raise Untraceable(changes[0])

    def _notice(self, frame: types.FrameType, event: str, callee: Any) -> None:
        code = frame.f_code
        if self._importing is not None:
            self._importing = (
                None if (frame, event) == (self._importing, "return") else self._importing
            )
        elif event == "call" and code.co_name == "<module>":
            self._importing = frame
        elif event == "call":
            if code.co_name in _SEEDING and frame.f_globals.get("__name__") == "torch.random":
                raise Untraceable("it sets the state of torch's generator")
            self._enter(frame, own=not is_library(frame.f_globals.get("__name__")))
        elif event == "c_call" and not is_library(frame.f_globals.get("__name__")):
            _refuse_if_it_leaves_no_trace(callee, code.co_qualname)

    def _enter(self, frame: types.FrameType, *, own: bool) -> None:
        code = frame.f_code
        if code not in self._codes:
            self._codes.add(code)
            self._learn({*code.co_names, *(x for x in code.co_consts if isinstance(x, str))})
            for name in code.co_names if own else ():
                if name in frame.f_globals:
                    self._add_item(frame.f_globals, name, name, frame.f_globals[name])
                elif name in sys.modules:  # it may be imported inside the function
                    self._visit(sys.modules[name], name)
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
        named = isinstance(owner, type | types.ModuleType | types.FunctionType)
        label, own = (owner if named else type(owner)).__name__, getattr(owner, "__dict__", {})
        for key in [key for key in own if key in names]:  # in an order that repeats
            if isinstance(own, types.MappingProxyType):  # a class, or an alias of one
                write = functools.partial(setattr, owner, key)
                read = functools.partial(own.get, key, MISSING)
                self._add(Slot(f"{label}.{key}", (id(owner), key), read, write, own[key]))
            else:
                self._add_item(own, key, f"{label}.{key}", own[key])
        for key in [key for key in _declared_slots(type(owner)) if key in names]:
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
        self._add(Slot(name, (id(holder), key), read, write, value, holder, key))

    def _add_attribute(self, owner: object, key: str, name: str) -> None:
        read = functools.partial(getattr, owner, key, MISSING)
        write = functools.partial(object.__setattr__, owner, key)
        with contextlib.suppress(ValueError):  # a closure's variable that has no value yet
            self._add(Slot(name, (id(owner), key), read, write, read()))

    def _add_length(self, holder: Any, name: str) -> None:
        if isinstance(holder, dict):
            self._dicts.append((holder, set(holder), name))
        self._add(Slot(name, id(holder), holder.__len__, None, len(holder), holder))

    def _visit(self, value: Any, name: str) -> None:
        if isinstance(value, str):
            self._learn({value})
        if isinstance(value, _NOT_STATE) or value is MISSING or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, Iterator):
            raise Untraceable(f"it draws from {name}, an iterator")
        if restore := back_up(value, name):
            self._restores.append(restore)
        if isinstance(value, Tensor):
            if has_gradient_hooks(value):
                raise Untraceable(f"{name} has a gradient hook")
            self.tensors.append(value)
            return
        if isinstance(value, dict):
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
        for part in _fixed_parts(value):
            self._visit(part, name)
        if isinstance(value, types.FunctionType):
            for free, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                self._add_attribute(cell, "cell_contents", free)
        if _has_attributes(value):
            self._watch_attributes(value)

    def _watch_attributes(self, owner: Any) -> None:
        names, own = self._names, getattr(owner, "__dict__", None)
        if not isinstance(owner, types.ModuleType | types.FunctionType):
            if own is not None:  # a new attribute may hide a method
                self._add_length(own, (owner if isinstance(owner, type) else type(owner)).__name__)
            # Numbers are often read by no name in the code, as `**vars(config)` reads them.
            fields = [*(own or ()), *_declared_slots(type(owner))]
            values = (own[x] if own and x in own else getattr(owner, x, None) for x in fields)
            names = names | {
                x for x, y in zip(fields, values, strict=True) if isinstance(y, NUMBERS)
            }
        self._owners.append(owner)
        self._search(owner, names)


def _has_attributes(value: Any) -> bool:
    if isinstance(value, types.ModuleType):
        return value is math or not is_library(value.__name__)
    if isinstance(value, type | types.FunctionType):
        return not is_library(value.__module__)
    if isinstance(value, dict | list | tuple | types.MethodType):
        return not is_library(type(value).__module__)
    return hasattr(value, "__dict__") or bool(_declared_slots(type(value)))


def _declared_slots(kind: type) -> list[str]:
    """The attributes that `__slots__` gives it, by their mangled names."""
    members = (x for base in kind.__mro__ if "__slots__" in vars(base) for x in vars(base).items())
    return [name for name, x in members if isinstance(x, types.MemberDescriptorType)]


def _refuse_if_it_leaves_no_trace(builtin: Any, caller: str) -> None:
    if builtin is print or getattr(builtin, "__module__", None) == "time":
        raise Untraceable(f"{caller} calls {builtin.__name__}()")


class _Index(tuple[int, int]):
    """The place of a list's item, which is put back with the whole list."""


def _fixed_parts(value: Any) -> list[Any]:
    """What `value` refers to, and cannot be made to refer to something else."""
    if isinstance(value, tuple | set | collections.deque):
        return [*value, type(value)]
    if isinstance(value, weakref.ref):
        return [value()]
    if isinstance(value, types.MappingProxyType):
        return gc.get_referents(value)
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
