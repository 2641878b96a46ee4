"""A module's `state_dict` as a safetensors file, whatever it holds.

The metadata maps each further name of a tensor to the name under which it is stored. Entries that
the format cannot hold, such as a module's extra state, are in one tensor of `torch.save`'s bytes.
Sharded tensors are in a folder of the file's name instead.
"""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from rl_core import distributed
from rl_train._processes.sharded import has_shards, placed_like
from rl_train._runs import shards, trust

_OTHERS = "__others__"
Choose = Callable[[dict[str, Any]], dict[str, Any]]
"""Makes the state dict to load of the one that was saved."""


def sharded(module: nn.Module) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return a module's sharded tensors by name, and the further names of any that are tied."""
    tensors, aliases, first_names = dict[str, Tensor](), dict[str, str](), dict[int, str]()
    for name, value in module.state_dict(keep_vars=True).items() if has_shards(module) else ():
        if not distributed.is_sharded(value):
            continue
        if (first := first_names.setdefault(id(value), name)) == name:
            tensors[name] = value.detach()
        else:
            aliases[name] = first
    return tensors, aliases


def write(module: nn.Module, path: Path) -> None:
    tensors: dict[str, Tensor] = {}
    aliases, others = sharded(module)[1], dict[str, object]()
    first_names, storages = dict[object, str](), set[int]()
    for name, value in sorted(module.state_dict().items()):
        if is_lazy(value) or distributed.is_sharded(value):  # a lazy layer has not been called
            continue
        if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_complex():
            others[name] = value
            continue
        view = value.device, value.data_ptr(), value.shape, value.stride(), value.dtype
        if (first := first_names.setdefault(view, name)) != name:
            aliases[name] = first
            continue
        storage = value.untyped_storage().data_ptr()  # the format refuses views of one buffer
        tensors[name] = (value.clone() if storage in storages else value).contiguous()
        storages.add(storage)
    if others:
        torch.save(others, data := io.BytesIO())
        trust.note_own(data.getvalue())
        tensors[_OTHERS] = torch.frombuffer(data.getbuffer(), dtype=torch.uint8)
    safetensors.torch.save_file(tensors, path, aliases or None)


def load(
    module: nn.Module, path: Path, read_others: Callable[[bytes], dict[str, Any]], choose: Choose
) -> None:
    """`read_others` reads the bytes of `torch.save`, if the file has any."""
    with safetensors.safe_open(path, "pt") as file:
        state: dict[str, Any] = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        aliases = (file.metadata() or {}).items()
    own = module.state_dict()
    if (folder := path.with_suffix("")).is_dir():
        try:
            state |= shards.read(folder, own.__getitem__)
        except KeyError as error:
            raise RuntimeError(f"the module has no weight {error}") from None
    state |= {name: state[first] for name, first in aliases if first in state}
    if _OTHERS in state:
        state |= read_others(state.pop(_OTHERS).numpy().tobytes())
    state = choose(state)
    for name, buffer in module.named_buffers(remove_duplicate=False):
        if name in state and not is_lazy(buffer):
            state[name] = _for_other_rows(state[name], buffer)
    state |= {name: placed_like(x, own[name]) for name, x in state.items() if name in own}
    uncalled = {name: x for name, x in own.items() if is_lazy(x)}
    module.load_state_dict(uncalled | state)


def _for_other_rows(saved: Tensor, buffer: Tensor) -> Tensor:
    """A buffer that was taken from a spec has the same row for each env, however many there are."""
    differs = saved.shape != buffer.shape and saved.shape[1:] == buffer.shape[1:]
    if differs and saved.ndim == buffer.ndim and len(saved) and (saved == saved[:1]).all():
        return saved[:1].expand_as(buffer)
    return saved
