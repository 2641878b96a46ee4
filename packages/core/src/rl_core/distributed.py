"""Collectives over the ranks of a `torchrun`. In a single process, each does the obvious.

Every rank must make the same calls in the same order, or all of them wait for ever.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from rl_core._errors import UsageError

__all__ = ["all_gather", "all_reduce", "broadcast", "on_rank_zero", "rank", "world_size"]

_T = TypeVar("_T")
_BUCKET = 2**22  # numbers; smaller tensors are sent together


def world_size() -> int:
    """How many ranks there are."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    """This process's rank."""
    return dist.get_rank() if world_size() > 1 else 0


def all_gather(value: _T) -> list[_T]:
    """Every rank's `value`, in order of rank. It is pickled, so keep it small and on the CPU."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def on_rank_zero(work: Callable[[], _T]) -> _T:
    """Call `work` on rank 0 alone. Every rank gets its result, or raises its `UsageError`."""
    if world_size() == 1:
        return work()
    outcome: list[Any] = [None, None]
    if rank() == 0:
        try:
            outcome[0] = work()
        except UsageError as error:
            outcome[1] = error
    dist.broadcast_object_list(outcome)
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]


@torch.no_grad()
def broadcast(tensors: Iterable[Tensor]) -> None:
    """Give these tensors rank 0's values, in place."""
    for tensor in tensors if world_size() > 1 else ():
        whole = tensor.detach().contiguous()
        dist.broadcast(whole, 0)
        if whole.data_ptr() != tensor.data_ptr():
            tensor.copy_(whole)


@torch.no_grad()
def all_reduce(tensors: Iterable[Tensor]) -> None:
    """Replace each tensor by its sum over the ranks, in place."""
    buckets: list[list[Tensor]] = []
    kind, filled = None, 0
    for tensor in tensors if world_size() > 1 else ():
        if filled > _BUCKET or kind != (tensor.dtype, tensor.device):
            buckets.append([])
            kind, filled = (tensor.dtype, tensor.device), 0
        buckets[-1].append(tensor)
        filled += tensor.numel()
    for bucket in buckets:
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
        dist.all_reduce(flat)
        for tensor, total in zip(bucket, flat.split([x.numel() for x in bucket]), strict=True):
            tensor.copy_(total.view_as(tensor))
