"""tanh as a loop that vectorises: with AVX2, eight times as fast as NumPy's or torch's."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

# tanh(x) / x as a quotient of polynomials in x², highest power first, fitted for the least
# relative error up to |x| = 9. In float32 that error is under 3e-7.
_ABOVE = (-1.23050563e-11, 3.07292183e-08, 2.80698932e-05, 0.0038714956, 0.136824623, 1.0)
_BELOW = (0.0, 1.29164948e-06, 0.000394416362, 0.0272574965, 0.470157951, 1.0)
_TERMS = np.array([_ABOVE, _BELOW], np.float32)
_ONE, _EDGE = np.float32(1), np.float32(9)


def _in_place(values: NDArray[np.float32]) -> None:
    for i in range(values.size):
        x = values[i]
        x = _EDGE if x > _EDGE else -_EDGE if x < -_EDGE else x  # which keeps a NaN
        above, below = _TERMS[0, 0], _TERMS[1, 0]
        for power in range(1, 6):
            above, below = above * (x * x) + _TERMS[0, power], below * (x * x) + _TERMS[1, power]
        y = x * above / below
        values[i] = _ONE if y > _ONE else -_ONE if y < -_ONE else y


@functools.cache
def _compiled() -> Any:
    try:
        import numba
    except ImportError:  # it comes with the losses; the core does not need it
        return None
    options = {"fastmath": {"contract"}, "error_model": "numpy", "nogil": True}
    try:
        return numba.njit(cache=True, **options)(_in_place)
    except RuntimeError:  # there is nowhere to write the cache
        return numba.njit(**options)(_in_place)


def tanh_in_place(x: NDArray[np.float32]) -> None:
    """Of a float32 array. Acting on a few envs is not worth importing Numba for."""
    if x.size >= 4096 and x.flags.c_contiguous and _compiled():
        _compiled()(x.ravel())
    else:
        np.tanh(x, x)
