"""A checkpoint's sharded tensors, which go through `torch.distributed.checkpoint`.

Each rank writes its own parts, as safetensors, so that reading them unpickles nothing. Any number
of ranks can read them.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rl_core import distributed
from rl_train._runs.plain import replaced

_MARK = "__sharded__"


def write(tensors: Mapping[str, Tensor], folder: Path) -> None:
    """Every rank calls this, and all raise an `OSError` if any fails."""
    import torch.distributed.checkpoint as dcp

    with _plain_errors(OSError):
        writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
        dcp.save(dict(tensors), storage_writer=writer, process_group=distributed.host_group())


def read(folder: Path, target: Callable[[str], Tensor]) -> dict[str, Tensor]:
    """Fill `target(name)` for each name in the folder: whole, or this rank's part of it."""
    import torch.distributed.checkpoint as dcp

    reader = dcp.HuggingFaceStorageReader(str(folder))
    tensors = {name: target(name) for name in reader.read_metadata().state_dict_metadata}
    with _plain_errors(RuntimeError), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        dcp.load(tensors, storage_reader=reader, no_dist=True)
    return tensors


def taken_out(state: Any) -> tuple[Any, dict[str, Tensor]]:
    """The state with a note in the place of each sharded tensor, and those by name."""
    tensors: dict[str, Tensor] = {}

    def note(name: str, value: Any) -> Any:
        if not distributed.is_sharded(value):
            return value
        tensors[name], dim = value, getattr(value.placements[0], "dim", None)
        return {_MARK: name, "shape": list(value.shape), "dtype": value.dtype, "dim": dim}

    return replaced(note, state, _MARK), tensors


def put_back(state: Any, folder: Path, like: Tensor | None) -> Any:
    """Read a state's sharded tensors back, split as `like` is, or whole if that is None."""
    tensors: dict[str, Tensor] = {}

    def make(_: str, value: Any) -> Any:
        if type(value) is dict and _MARK in value:
            return tensors.setdefault(value[_MARK], _empty(value, like))
        return value

    state = replaced(make, state, _MARK)
    if tensors:
        read(folder, tensors.__getitem__)
    return state


def _empty(note: Mapping[str, Any], like: Any) -> Tensor:
    if like is None:
        return torch.empty(note["shape"], dtype=note["dtype"])
    from torch.distributed import tensor

    place = tensor.Replicate() if note["dim"] is None else tensor.Shard(note["dim"])
    return tensor.empty(
        note["shape"], dtype=note["dtype"], device_mesh=like.device_mesh, placements=[place]
    )


@contextlib.contextmanager
def _plain_errors(kind: type[Exception]) -> Iterator[None]:
    """torch's own error holds every rank's traceback, and is not an `Exception`."""
    from torch.distributed.checkpoint import CheckpointException

    try:
        yield
    except CheckpointException as error:
        raise kind(str(next(iter(error.failures.values()))[0])) from None
