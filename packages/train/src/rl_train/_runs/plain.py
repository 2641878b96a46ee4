"""A state as plain data, which `torch.load` reads with `weights_only=True`.

What has no plain form is replaced by a mark, a dict with one of the keys below. TensorDicts, arrays
and deques are spelt out in theirs. Any other object is pickled apart, and so are bytes, which may
be a pickle themselves.
"""

import collections
import copy
import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import cloudpickle
import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from rl_core import UsageError, distributed

PIECE = "__piece__"
_TENSORDICT, _ARRAY, _DEQUE, _OBJECT = "__tensordict__", "__array__", "__deque__", "__object__"
_ATOMS = (type(None), bool, int, float, complex, str)
_OF_TORCH = (torch.Tensor, torch.nn.Parameter, torch.Size, torch.dtype, torch.device)
_DICTS = (dict, collections.OrderedDict, collections.Counter)
_NUMBERS = {np.dtype(code) for code in "?bBhHiIlLqQefdFD"}


class Unpicklable(UsageError):
    """An object in a state cannot be written."""


def replaced(change: Callable[[str, Any], Any], value: Any, mark: str = "", path: str = "") -> Any:
    """Copy a state with `change(path, leaf)` for each leaf. A dict that has `mark` is a leaf."""
    if type(value) in _DICTS and not (mark and mark in value):
        result = copy.copy(value)  # a network's state has its layers' versions as an attribute
        for key, item in value.items():
            result[key] = replaced(change, item, mark, f"{path}/{key}")
        return result
    if type(value) in (list, tuple):
        items = enumerate(value)
        return type(value)(replaced(change, item, mark, f"{path}/{i}") for i, item in items)
    return change(path, value)


def encode(value: Any, objects: dict[str, object], path: str = "") -> Any:
    """The plain form of `value`. What must be pickled is added to `objects`, under its path."""
    if type(value) in _ATOMS or type(value) in _OF_TORCH or distributed.is_sharded(value):
        return value
    if type(value) in _DICTS and all(map(_is_plain_key, value)):
        path = str(value.get(PIECE, path))  # a later checkpoint may have the piece elsewhere
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = encode(item, objects, f"{path}/{key!r}")
        return result
    if type(value) in (list, tuple):
        return type(value)(encode(item, objects, f"{path}/{i}") for i, item in enumerate(value))
    if type(value) is set and all(map(_is_plain_key, value)):
        return value
    if isinstance(value, TensorDictBase) and all(
        isinstance(item, torch.Tensor) for item in value.values(True, True, is_leaf=_is_leaf)
    ):
        entries = encode(dict(value.items()), objects, path)
        return {_TENSORDICT: list(value.batch_size), "entries": entries}
    if (type(value) is np.ndarray or isinstance(value, np.generic)) and value.dtype in _NUMBERS:
        tensor = torch.from_numpy(np.array(value, order="C"))
        return {_ARRAY: tensor, "scalar": isinstance(value, np.generic)}
    if type(value) is collections.deque:
        return {_DEQUE: encode(list(value), objects, path), "maxlen": value.maxlen}
    objects[path] = value
    return {_OBJECT: path}


def decode(value: Any, objects: Mapping[str, object]) -> Any:
    """Restore what `encode` was given, from its plain form and the objects that were pickled."""
    if type(value) in (list, tuple):
        return type(value)(decode(item, objects) for item in value)
    if type(value) not in _DICTS:
        return value
    if _OBJECT in value:
        return objects[value[_OBJECT]]
    if _TENSORDICT in value:
        return TensorDict(decode(value["entries"], objects), value[_TENSORDICT])
    if _ARRAY in value:
        array = value[_ARRAY].numpy().copy()
        return array[()] if value["scalar"] else array
    if _DEQUE in value:
        return collections.deque(decode(value[_DEQUE], objects), value["maxlen"])
    result = copy.copy(value)
    for key, item in value.items():
        result[key] = decode(item, objects)
    return result


def holds_bytes(value: Any) -> bool:
    """Whether some code might take a part of `value` for a pickle."""
    found: list[bool] = []
    replaced(lambda _, leaf: found.append(isinstance(leaf, bytes | bytearray)), value)
    return any(found)


def pickled(objects: Mapping[str, object]) -> bytes:
    for pickler in (pickle, cloudpickle):  # a lambda or a local class has no name to go by
        try:
            torch.save(dict(objects), data := io.BytesIO(), pickler, pickle.HIGHEST_PROTOCOL)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            failure = error
        else:
            return data.getvalue()
    for path in objects if len(objects) > 1 else ():
        pickled({path: objects[path]})  # which raises for the first at fault
    raise Unpicklable(f"{next(iter(objects))} cannot be saved: {failure}") from failure


def unpickled(data: bytes | None) -> dict[str, object]:
    """Load what `pickled` wrote. This may run code, so the data must be trusted."""
    return {} if data is None else torch.load(io.BytesIO(data), "cpu", weights_only=False)


def _is_plain_key(key: object) -> bool:
    return all(map(_is_plain_key, key)) if type(key) is tuple else type(key) in _ATOMS


def _is_leaf(kind: type) -> bool:
    return not issubclass(kind, TensorDict)
