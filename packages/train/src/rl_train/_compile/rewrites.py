"""Other ways to write a few operations, which Inductor turns into faster code for a CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_aten = torch.ops.aten
# tanh(x) / x as a quotient of polynomials in x², highest power first, fitted for the least
# relative error up to |x| = 9. In float32 that error is under 3e-7.
_ABOVE = (-1.23050563e-11, 3.07292183e-08, 2.80698932e-05, 0.0038714956, 0.136824623, 1.0)
_BELOW = (1.29164948e-06, 0.000394416362, 0.0272574965, 0.470157951, 1.0)
_NARROW = 4


def _is_plain(x: Tensor) -> bool:
    return x.device.type == "cpu" and x.dtype is torch.float32


def tanh(x: Tensor) -> Any:
    """It is several times as fast as the library's."""
    if not _is_plain(x):
        return NotImplemented
    x = x.clamp(-9, 9)
    square = x * x
    return (x * _polynomial(_ABOVE, square) / _polynomial(_BELOW, square)).clamp(-1, 1)


def _polynomial(terms: tuple[float, ...], x: Tensor) -> Tensor:
    total = x * terms[0] + terms[1]
    for term in terms[2:]:
        total = total * x + term
    return total


def _product(a: Tensor, b: Tensor) -> Any:
    """BLAS is slow where one side is narrow, as in a network's first and last layers."""
    rows, inner, columns = *a.shape[-2:], b.shape[-1]
    if not _is_plain(a) or not inner:
        return NotImplemented
    if inner <= _NARROW:  # a few multiplications, which are fused with what follows
        b = b.contiguous()
        terms = [a[..., i : i + 1] * b[..., i : i + 1, :] for i in range(inner)]
        return sum(terms[1:], terms[0])
    if columns <= _NARROW < rows and a.stride(-2) == 1:
        return (b.mT @ a.mT).mT.contiguous()
    return NotImplemented


def _product_with_bias(bias: Tensor, a: Tensor, b: Tensor, **scales: float) -> Any:
    """The bias is added in the loop that follows, not copied into the result first."""
    return NotImplemented if scales or not _is_plain(a) else a @ b + bias


TABLE: dict[Any, Callable[..., Any]] = {
    _aten.tanh.default: tanh,
    _aten.mm.default: _product,
    _aten.bmm.default: _product,
    _aten.addmm.default: _product_with_bias,
    _aten.baddbmm.default: _product_with_bias,
}
