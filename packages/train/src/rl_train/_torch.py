"""torch's internals, which no other file here uses.

Each shortcut has a public fallback. Without those that compiling needs, a run goes on eagerly.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.fx import GraphModule


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if hasattr(torch, "_foreach_copy_"):
        torch._foreach_copy_(tuple(targets), tuple(sources))
        return
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def norms(tensors: list[Tensor]) -> Sequence[Tensor]:
    if hasattr(torch, "_foreach_norm"):
        return torch._foreach_norm(tensors)
    return [torch.linalg.vector_norm(tensor) for tensor in tensors]


def fused_adamw(
    parameters: list[Tensor],
    grads: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    steps: list[Tensor],
    divisor: Tensor,
    skip: Tensor | None,
    **options: Any,
) -> None:
    """An AdamW step on `grads / divisor` of one dtype, unless `skip` is 1. `steps` include it.

    It is the kernel of `torch.optim.AdamW(fused=True)`, whose wrapping costs more than it does.
    """
    options |= {"amsgrad": False, "maximize": False, "grad_scale": divisor, "found_inf": skip}
    torch._fused_adamw_(parameters, grads, means, squares, [], steps, **options)


def has_fused_adamw(device: torch.device) -> bool:
    return hasattr(torch, "_fused_adamw_") and _fused_adamw_works(device)


@functools.cache
def _fused_adamw_works(device: torch.device) -> bool:
    """Whether the device has the kernel, and that heeds both `divisor` and `skip`."""
    weight, grad, mean, square = (torch.ones(1, device=device) for _ in range(4))
    one = weight.new_ones(())
    options = {"lr": 0.0, "beta1": 0.5, "beta2": 0.5, "weight_decay": 0.0, "eps": 1.0}
    try:
        for skip in (one, one - 1):
            fused_adamw([weight], [grad * 4], [mean], [square], [one], one * 2, skip, **options)
    except (RuntimeError, TypeError):
        return False
    return float(mean) == 1.5


def tensor_traits(tensor: Tensor) -> tuple[object, ...]:
    """All that a graph assumes of a tensor, besides its strides."""
    return (
        tensor.shape,
        tensor.dtype,
        tensor.device,
        tensor.requires_grad,
        has_gradient_hooks(tensor),
    )


def own_layers(layer: nn.Module) -> dict[str, nn.Module]:
    """`named_children`, with one that stands twice under both its names."""
    return {name: child for name, child in layer._modules.items() if child is not None}


def own_tensors(layer: nn.Module) -> dict[str, tuple[Tensor | None, bool]]:
    """Its own parameters and buffers, those that are None too, each with whether it is saved."""
    tensors = {**layer._parameters, **layer._buffers}
    return {name: (x, name not in layer._non_persistent_buffers_set) for name, x in tensors.items()}


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


@contextlib.contextmanager
def as_if_compiling() -> Iterator[None]:
    """Code takes the paths that it has for `torch.compile`, and distributions check no values."""
    before = torch.compiler._is_compiling_flag, Distribution._validate_args
    torch.compiler._is_compiling_flag, Distribution._validate_args = True, False
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag, Distribution._validate_args = before


def trace(
    function: Callable[..., list[Tensor]], inputs: Sequence[Tensor], rewrites: Mapping[Any, Any]
) -> GraphModule:
    """The operations of `function`, run on tensors that have shapes but no values."""
    from torch.fx.experimental.proxy_tensor import make_fx

    # The same tensor twice would be traced as one input.
    distinct = [x.detach().requires_grad_(x.requires_grad) for x in inputs]
    graph = make_fx(lambda *x: function(*x), rewrites, tracing_mode="fake")(*distinct)
    graph.graph.set_codegen(torch.fx.graph.CodeGen())
    return graph


def reads_a_value(error: Exception) -> bool:
    """Whether tracing failed because something depends on what is in a tensor."""
    kinds = ("DataDependent", "DynamicOutputShape")
    return any(kind in type(error).__name__ for kind in kinds) or "subclasses" in str(error)


def cpp_compiler() -> str:
    from torch._inductor import config

    return config.cpp.cxx[-1]


def inductor_cache() -> str:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return cache_dir()


def compile_graph(
    graph: GraphModule,
    inputs: Sequence[Tensor],
    options: dict[str, Any],
    cache: str,
    tanh: Callable[[str], str],
) -> Callable[[list[Tensor]], Sequence[Tensor]]:
    """The graph as a function of a list, which it empties. `tanh` writes C++ for a float vector."""
    import torch._inductor
    from torch._inductor.codegen.cpp import CppVecOverrides
    from torch._inductor.output_code import CompiledFxGraph
    from torch._inductor.runtime.cache_dir_utils import temporary_cache_dir

    own_tanh, post_compile, made = CppVecOverrides.tanh, CompiledFxGraph.post_compile, []

    def either_tanh(x: Any) -> str:
        return tanh(x) if x.dtype is torch.float32 else own_tanh(x)

    def keep(code: Any, given: Any, *args: Any, **more: Any) -> None:
        post_compile(code, given, *args, **more)
        made.append((code, len(given)))

    with (
        temporary_cache_dir(cache),
        mock.patch.object(CppVecOverrides, "tanh", staticmethod(either_tanh)),
        mock.patch.object(CompiledFxGraph, "post_compile", keep),
        torch.no_grad(),
        warnings.catch_warnings(action="ignore"),
    ):
        compiled: Any = torch._inductor.compile(graph, [x.detach() for x in inputs], options)
    # The wrappers around the code cost as much as a small graph. They have work to do only where
    # they pass it other inputs, or get other outputs from it.
    code, taken = made[-1]
    given = len(graph.graph.output_node().args[0])  # type: ignore[arg-type]
    if options.get("cpp_wrapper") and (taken, len(code.output_strides)) == (len(inputs), given):
        return code.current_callable
    return torch.no_grad()(lambda tensors: compiled(*tensors))
