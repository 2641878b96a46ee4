"""Python numbers that stay changeable in a traced graph.

A trace would record `loss * self.coeff` with the coefficient's present value. So while tracing,
the attribute holds a `Symbol`. Python arithmetic on it gives other symbols, and a symbol that meets
a tensor becomes an input of the graph, which is worked out on the host before each call. Where the
value itself is needed, as in an `if`, the graph is guarded: it holds while that stays the same.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rl_train._compile.state import NUMBERS

MOST_INPUTS = 256
Read = Callable[[], Any]

# The torch functions in which a tensor of no dimensions can stand for a number.
_ARITHMETIC = ("add", "sub", "mul", "div", "truediv", "pow", "mod")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_TAKE_TENSORS = {
    *(prefix + name for name in _ARITHMETIC for prefix in ("", "r", "i")),
    *_COMPARISONS,
    *("addcmul", "addcdiv", "lerp", "where", "masked_fill", "fill", "remainder"),
    *("clamp", "clip", "clamp_min", "clamp_max", "broadcast_tensors"),
}
_FILLS = {"full": 1, "full_like": 1, "new_full": 2, "new_tensor": 1, "tensor": 0, "as_tensor": 0}


class Guard(NamedTuple):
    """The graph holds while `read()` gives `value`."""

    name: str
    read: Read
    value: object


class Tape(TorchFunctionMode):
    """While it is entered, symbols that reach torch are read from the tensor `vector`."""

    def __init__(self, vector: Tensor) -> None:
        self._vector = vector
        self.inputs: dict[Hashable, Read] = {}
        """What goes into each place of the vector, in order."""
        self.guards: dict[Hashable, Guard] = {}

    def tensor(self, symbol: Symbol, like: Tensor | None) -> Tensor:
        """The symbol in the dtype that torch would give its number in an operation with `like`."""
        dtype = torch.result_type(
            torch.empty(1, dtype=torch.bool) if like is None else like,
            np.asarray(symbol.value).item(),
        )
        if like is not None and like.ndim and dtype in (torch.float16, torch.bfloat16):
            dtype = torch.float32
        if symbol.key not in self.inputs and len(self.inputs) == MOST_INPUTS:
            return self._vector.new_full((), symbol.pin(), dtype=dtype)
        self.inputs.setdefault(symbol.key, symbol.read)
        place = list(self.inputs).index(symbol.key)
        return self._vector[place].to(self._vector.device if like is None else like.device, dtype)

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        given = [*args, *kwargs.values()]
        name = getattr(func, "__name__", "").strip("_")
        if any(type(x) is Symbol for x in given):
            if name in _TAKE_TENSORS:
                return self._on_tensors(func, name, list(args), dict(kwargs))
            if name in _FILLS and any(type(x) is Symbol for x in args[_FILLS[name] :]):
                *before, symbol = args
                blank = func(*_pinned(before), symbol.value, **kwargs)
                return self.tensor(symbol, blank).to(blank.dtype).expand_as(blank).clone()
        return func(*_pinned(args), **{key: _pinned(x) for key, x in kwargs.items()})

    def _on_tensors(self, func: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        operands = [*args[name == "where" :], *kwargs.values()]
        like = next((x for x in operands if isinstance(x, Tensor)), None)
        if name in ("add", "sub", "addcmul", "addcdiv"):  # their factor must be a plain number
            args[1] = args[1] * kwargs.pop("alpha", kwargs.pop("value", 1))

        def convert(x: object) -> object:
            if type(x) is Symbol:
                return self.tensor(x, like)
            if name in ("clamp", "clip") and isinstance(x, int | float):  # both bounds, or neither
                return args[0].new_full((), x)
            return x

        return func(*map(convert, args), **{key: convert(x) for key, x in kwargs.items()})


def _pinned(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_pinned, value))
    return value.pin() if type(value) is Symbol else value


class Symbol:
    """A number that `read` gives anew. `key` is the same for the same expression."""

    def __init__(self, tape: Tape, name: str, key: Hashable, read: Read, value: Any) -> None:
        self.tape, self.name, self.key, self.read, self.value = tape, name, key, read, value

    def pin(self) -> Any:
        """The present value, to which the graph is bound from now on."""
        self.tape.guards.setdefault(self.key, Guard(self.name, self.read, self.value))
        return self.value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)  # so that `isinstance(x, float)` takes the branch that it would

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> Any:
        return NotImplemented  # it lets a symbol past torch's argument checks, to the tape

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **options: Any) -> Any:
        if method == "__call__" and not options:
            return apply(ufunc, *args)
        return getattr(ufunc, method)(*_pinned(args), **options)

    def __bool__(self) -> bool:
        return apply(bool, self).pin()

    def __hash__(self) -> int:
        return hash(self.pin())

    def __getattr__(self, name: str) -> Any:
        return getattr(self.pin(), name)


def apply(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, for a function of numbers; a symbol if any of them is one."""
    first = next((x for x in args if type(x) is Symbol), None)
    if first is None:
        return function(*args)
    if tensors := [x for x in args if isinstance(x, Tensor)]:
        return function(*(first.tape.tensor(x, tensors[0]) if x is first else x for x in args))
    if not all(isinstance(x, NUMBERS) for x in args):
        return function(*_pinned(args))
    value = function(*(x.value if type(x) is Symbol else x for x in args))
    if not isinstance(value, NUMBERS):
        return function(*_pinned(args))
    key = (function, *(x.key if type(x) is Symbol else repr(x) for x in args))
    reads = [x.read if type(x) is Symbol else functools.partial(_same, x) for x in args]
    return Symbol(first.tape, first.name, key, _composed(function, *reads), value)


def _same(value: object) -> object:
    return value


def _composed(function: Callable[..., Any], first: Read, *others: Read) -> Read:
    if len(others) == 1:
        (second,) = others
        return lambda: function(first(), second())
    return lambda: function(first(), *[read() for read in others])


def _define_operators() -> None:
    def define(name: str, function: Callable[..., Any]) -> None:
        setattr(Symbol, f"__{name}__", lambda self, *other: apply(function, self, *other))
        if name in binary:
            setattr(Symbol, f"__r{name}__", lambda self, other: apply(function, other, self))

    def define_pinning(name: str, function: Callable[..., Any]) -> None:
        setattr(Symbol, f"__{name}__", lambda self, *other: function(self.pin(), *other))

    binary = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or")
    for name in (*binary, *_COMPARISONS, "neg", "pos", "abs"):
        define(name, getattr(operator, f"__{name}__"))
    define("round", round)
    for conversion in (float, int, operator.index, repr, format):
        define_pinning(conversion.__name__, conversion)


_define_operators()
