"""Tensors of which each rank holds a part. torch's package for them is slow to import."""

from typing import cast

from torch import Tensor, nn

from rl_core import distributed


def has_shards(module: nn.Module) -> bool:
    return distributed.world_size() > 1 and any(map(distributed.is_sharded, module.parameters()))


def placed_like(saved: Tensor, weight: Tensor) -> Tensor:
    """A weight's saved state, split as the weight is if one process saved it whole."""
    if distributed.is_sharded(saved) or not distributed.is_sharded(weight):
        return saved
    from torch.distributed.tensor import DTensor, distribute_tensor

    like = cast(DTensor, weight)
    return distribute_tensor(saved, like.device_mesh, like.placements, src_data_rank=None)
