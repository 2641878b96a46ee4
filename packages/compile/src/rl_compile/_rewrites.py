"""Other ways to write a few operations, which Inductor turns into faster code for a CPU."""

import functools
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


def tanh_in_cpp(x: str) -> str:
    """For a vector of float32. It is several times as fast as the library's."""

    def polynomial(terms: tuple[float, ...]) -> str:
        first, *others = (f"V({term!r}f)" for term in terms)
        return functools.reduce(lambda total, term: f"fmadd({total}, s, {term})", others, first)

    quotient = f"x * {polynomial(_ABOVE)} / {polynomial(_BELOW)}"
    return (
        "[](auto x) { using namespace at::vec; using V = decltype(x); "
        f"x = clamp(x, V(-9), V(9)); V s = x * x; return clamp({quotient}, V(-1), V(1)); }}({x})"
    )


def _product(a: Tensor, b: Tensor) -> Any:
    """BLAS is slow where one side is narrow, as in a network's first and last layers."""
    rows, inner, columns = *a.shape[-2:], b.shape[-1]
    if not _is_plain(a):
        return NotImplemented
    if inner == 1:
        return a * b
    narrow_rows, narrow_columns = rows <= _NARROW, columns <= _NARROW
    if (narrow_columns and a.stride(-1) == 1) or (narrow_rows and b.stride(-2) == 1):
        return (_laid_out(a).unsqueeze(-2) * _laid_out(b.mT).unsqueeze(-3)).sum(-1)
    if columns < min(rows, inner) and a.stride(-2) == 1 and b.stride(-1) == 1:
        # A weight's gradient. This way round, the smaller factor is the one to be transposed.
        return (b.mT @ a.mT).mT.contiguous()
    return NotImplemented


def _laid_out(x: Tensor) -> Tensor:
    """With its rows contiguous. Inductor would skip a plain copy."""
    return x if x.stride(-1) == 1 or x.shape[-1] == 1 else torch.stack(x.unbind(-2), -2)


def _product_with_bias(bias: Tensor, a: Tensor, b: Tensor, **scales: float) -> Any:
    """The bias is added in the loop that follows, not copied into the result first."""
    return NotImplemented if scales or not _is_plain(a) else a @ b + bias


TABLE: dict[Any, Callable[..., Any]] = {
    _aten.mm.default: _product,
    _aten.bmm.default: _product,
    _aten.addmm.default: _product_with_bias,
    _aten.baddbmm.default: _product_with_bias,
}
