"""Each rank's state, on its way into rank 0's checkpoint and back. Only rank 0 has the folder."""

import hashlib
import io
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rl_core import distributed
from rl_train._runs.plain import replaced

_SAME = "__same_as__"
_LARGE = 1024  # numbers


def gather(state: object) -> list[Any]:
    """Send each rank's plain state to rank 0, which gets a list of the others'.

    Most of a state, such as an optimiser's moments, is the same on every rank. Those tensors are
    not sent; rank 0's own stand in, and so they are saved once.
    """
    if distributed.world_size() == 1:
        return []
    tensors: dict[str | None, Any] = {}
    if not distributed.rank():
        replaced(lambda _, leaf: tensors.setdefault(_digest(leaf), leaf), state)
    known = distributed.on_rank_zero(lambda: tensors.keys() - {None})

    def to_send(_: str, leaf: Any) -> Any:
        if (digest := _digest(leaf)) in known:
            return {_SAME: digest}
        return leaf.cpu() if isinstance(leaf, Tensor) else leaf

    def received(_: str, leaf: Any) -> Any:
        return tensors[leaf[_SAME]].detach() if type(leaf) is dict else leaf

    if distributed.rank():
        _send(replaced(to_send, state), 0)
        return []
    others = range(1, distributed.world_size())
    return [replaced(received, _receive(rank), _SAME) for rank in others]


def scatter(states: Sequence[Any]) -> Any:
    """Rank 0 gives a state for each rank, and each gets its own."""
    if distributed.rank():
        return _receive(0)
    for rank, state in enumerate(states[1:], 1):
        _send(state, rank)
    return states[0]


def _send(state: object, rank: int) -> None:
    torch.save(state, data := io.BytesIO())  # plain pickle fails on some dtypes, such as uint32
    dist.send_object_list([data.getvalue()], rank, distributed.host_group())


def _receive(rank: int) -> Any:
    dist.recv_object_list(box := [b""], rank, distributed.host_group())
    return torch.load(io.BytesIO(box[0]), "cpu", weights_only=False)


def _digest(leaf: object) -> str | None:
    """Return a digest of a large tensor, and None for anything else."""
    if type(leaf) is not Tensor or leaf.numel() < _LARGE:
        return None
    data = leaf.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return f"{leaf.dtype} {list(leaf.shape)} {hashlib.sha256(data).hexdigest()}"  # type: ignore[arg-type]
