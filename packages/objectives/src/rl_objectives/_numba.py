"""How the CPU kernels are compiled."""

from collections.abc import Callable
from typing import Any

import numba


def compiled(function: Callable[..., Any]) -> Any:
    options = {
        "fastmath": {"contract"},  # fused multiply-add; NaN keeps its rules
        "error_model": "numpy",
        "nogil": True,
    }
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # there is nowhere to write the cache
        return numba.njit(**options)(function)
