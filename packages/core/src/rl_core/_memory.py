"""Refusing what would not fit in memory, before it is built."""

import contextlib
import functools
import os
from pathlib import Path

import psutil
import torch

from rl_core._errors import UsageError


def check_memory(
    needed: float, what: str, advice: str, *, device: torch.device | str = "cpu"
) -> None:
    """Raise a `UsageError` if `needed` bytes are more than `device` has in all.

    What other programs use at the moment is not counted, so that a recipe which was accepted
    once is accepted again.

    Args:
        needed: An estimate, which should err on the low side.
        what: What needs them, as the subject of "needs 40 GB".
        advice: Which settings to change.
        device: Where they are needed.
    """
    device = torch.device(device)
    limit, holder = _host_memory() if device.type == "cpu" else _device_memory(device)
    if needed > limit:
        raise UsageError(
            f"{what} needs {needed / 1e9:,.1f} GB and {holder} {limit / 1e9:,.1f} GB; {advice}"
        )


@functools.cache
def _installed_memory() -> tuple[float, str]:
    limits = [(psutil.virtual_memory().total, "this machine has")]
    with contextlib.suppress(OSError, ValueError):  # the file says "max" where there is no limit
        limits.append((int(Path("/sys/fs/cgroup/memory.max").read_text()), "this container has"))
    return min(limits)


def _host_memory() -> tuple[float, str]:
    limits = [_installed_memory()]
    if os.name == "posix":
        import resource

        for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA):
            if (size := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                limits.append((size, "this process may use"))
    return min(limits)


def _device_memory(device: torch.device) -> tuple[float, str]:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory, f"{device} has"
    if device.type == "mps":  # it shares the machine's memory
        return _host_memory()
    return float("inf"), f"{device} has"
