"""Agreeing with the other processes of a `torchrun`. Alone, each of these does the obvious."""

import atexit
import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from rl_core import UsageError

_T = TypeVar("_T")


def size() -> int:
    joined = distributed.is_available() and distributed.is_initialized()
    return distributed.get_world_size() if joined else 1


def rank() -> int:
    return distributed.get_rank() if size() > 1 else 0


@contextlib.contextmanager
def joined() -> Iterator[None]:
    """Join the ranks that the environment names, for good: torchrun cannot join them twice."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ and size() == 1:
        gpus = torch.cuda.is_available() and distributed.is_nccl_available()
        try:
            distributed.init_process_group("cpu:gloo,cuda:nccl" if gpus else "gloo")
        except (ValueError, RuntimeError) as error:
            raise UsageError(f"cannot join the other ranks: {error}") from error
        atexit.register(lambda: size() > 1 and distributed.destroy_process_group())
    with _contact():
        yield


def own_device(device: torch.device) -> torch.device:
    """A bare "cuda" gives each rank of a machine its own GPU."""
    if size() > 1 and device.type == "cuda" and device.index is None:
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
    return device


@contextlib.contextmanager
def _contact() -> Iterator[None]:
    """torch reports a lost peer as a bare RuntimeError, from deep in its transport."""
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, distributed.DistError) and "gloo" not in str(error).lower():
            raise
        raise UsageError(
            "another rank has stopped; see its output. To go on from the last checkpoint, run "
            "the same torchrun command with: -m rl_core resume DIR"
        ) from error


def gather(value: _T) -> list[_T]:
    """Every rank's value, on every rank."""
    if size() == 1:
        return [value]
    values: list[Any] = [None] * size()
    distributed.all_gather_object(values, value)
    return values


def lead(work: Callable[[], _T]) -> _T:
    """Rank 0 does the work. Every rank gets its result, or its `UsageError`."""
    if size() == 1:
        return work()
    outcome: list[Any] = [None, None]
    if rank() == 0:
        try:
            outcome[0] = work()
        except UsageError as error:
            outcome[1] = error
    distributed.broadcast_object_list(outcome)
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]


@torch.no_grad()
def follow(tensors: Sequence[Tensor]) -> None:
    """Give these tensors rank 0's values."""
    for tensor in tensors if size() > 1 else ():
        whole = tensor.detach().contiguous()
        distributed.broadcast(whole, 0)
        if whole.data_ptr() != tensor.data_ptr():
            tensor.copy_(whole)


def add_up(tensors: Sequence[Tensor]) -> None:
    """Replace each tensor by its sum over the ranks, sending small ones together."""
    buckets: list[list[Tensor]] = []
    filled = 0
    for tensor in tensors:
        last = buckets[-1][0] if buckets else None
        if (
            last is None
            or filled > 2**22
            or (last.dtype, last.device) != (tensor.dtype, tensor.device)
        ):
            buckets.append([])
            filled = 0
        buckets[-1].append(tensor)
        filled += tensor.numel()
    for bucket in buckets:
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
        distributed.all_reduce(flat)
        for tensor, total in zip(bucket, flat.split([x.numel() for x in bucket]), strict=True):
            tensor.copy_(total.view_as(tensor))
