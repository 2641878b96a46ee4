"""Joining the other ranks of a `torchrun`. The collectives are in `rl_core.distributed`."""

import atexit
import contextlib
import os
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist

from rl_core import UsageError
from rl_core.distributed import world_size


def join() -> None:
    """Join the ranks that the environment names, for good: torchrun cannot join them twice."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ and world_size() == 1:
        gpus = torch.cuda.is_available() and dist.is_nccl_available()
        try:
            dist.init_process_group("cpu:gloo,cuda:nccl" if gpus else "gloo")
        except (ValueError, RuntimeError) as error:
            raise UsageError(f"cannot join the other ranks: {error}") from error
        atexit.register(lambda: world_size() > 1 and dist.destroy_process_group())
    if world_size() > 1:
        atexit.unregister(_let_gloo_finish)
        atexit.register(_let_gloo_finish)


def _let_gloo_finish() -> None:
    """Give gloo's threads the GIL, which they need to free the last collectives' tensors.

    One that still waits for it when Python shuts down aborts the process. They cannot be joined:
    they outlive `destroy_process_group` while anything, such as a sharded weight, holds the group.
    """
    time.sleep(0.25)


def own_device(device: torch.device) -> torch.device:
    """A bare "cuda", or the like, gives each rank of a machine its own device."""
    if world_size() > 1 and device.type != "cpu" and device.index is None:
        return torch.device(device.type, int(os.environ.get("LOCAL_RANK", "0")))
    return device


@contextlib.contextmanager
def naming_lost_ranks() -> Iterator[None]:
    """torch reports a lost peer as a bare RuntimeError, from deep in its transport."""
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo" not in str(error).lower():
            raise
        raise UsageError(
            "another rank has stopped; see its output. To go on from the last checkpoint, run "
            "the same torchrun command with: -m rl_core resume DIR"
        ) from error
