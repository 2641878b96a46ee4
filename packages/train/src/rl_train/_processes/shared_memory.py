"""Tensors in memory that processes share."""

import math
import mmap
import os
import tempfile
from collections.abc import Mapping
from typing import Any

import torch

from rl_core import UsageError

Layout = Mapping[Any, tuple[tuple[int, ...], torch.dtype]]
_CACHE_LINE = 64


class Shared:
    """Zeroed `tensors` by key. The memory has no name, so it always goes with its last user.

    Args:
        layout: Each tensor's shape and dtype.
        descriptor: The file of an existing one with this layout, which is taken over.
    """

    def __init__(self, layout: Layout, descriptor: int | None = None) -> None:
        self.layout = layout
        sizes = {key: math.prod(shape) * dtype.itemsize for key, (shape, dtype) in layout.items()}
        padded = [-(-size // _CACHE_LINE) * _CACHE_LINE for size in sizes.values()]
        total = sum(padded) + _CACHE_LINE
        try:
            memory = torch.frombuffer(self._map(descriptor, total), dtype=torch.uint8)
        except OSError as error:
            raise UsageError(
                f"cannot make the workers' shared memory, a file of {total:,} bytes: "
                f"{error.strerror}; see the limits in ulimit -a"
            ) from error
        self.tensors: dict[Any, torch.Tensor] = {}
        for (key, (shape, dtype)), block in zip(
            layout.items(), memory.split([*padded, _CACHE_LINE]), strict=False
        ):
            self.tensors[key] = block[: sizes[key]].view(dtype).view(shape)

    def _map(self, descriptor: int | None, size: int) -> mmap.mmap:
        if descriptor is None and hasattr(os, "memfd_create"):  # no /dev/shm, which may be tiny
            descriptor = os.memfd_create("rl-train")
        self.file = tempfile.TemporaryFile() if descriptor is None else os.fdopen(descriptor, "r+b")  # noqa: SIM115
        if not os.fstat(self.file.fileno()).st_size:
            self.file.truncate(size)
        return mmap.mmap(self.file.fileno(), size)

    def __del__(self) -> None:
        if hasattr(self, "file"):
            self.file.close()
