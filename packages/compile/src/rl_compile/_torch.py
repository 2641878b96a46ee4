"""torch's internals, which no other file here uses. Where one fails, the run is eager."""

import contextlib
import functools
import gc
import itertools
import logging
import random
import re
import subprocess
import types
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves

from rl_compile._errors import READS_A_VALUE, Uncompilable, place

_DYNAMO = {
    "allow_unspec_int_on_nn_module": True,  # a counter becomes an input when it changes
    "skip_nnmodule_hook_guards": False,  # a new hook is noticed
    "use_numpy_random_stream": True,  # NumPy's draws are not replaced by torch's
    "recompile_limit": 64,
}
INDUCTOR = {
    "fallback_random": True,  # the numbers that eager torch would draw
    "size_asserts": False,  # Dynamo has checked the inputs
    "alignment_asserts": False,
    "pattern_matcher": False,  # it would undo the rewrites
}
INDUCTOR_ON_CPU = INDUCTOR | {
    "fx_graph_cache": False,
    "use_joint_graph_passes": False,  # they take half a second to load, and gain no speed here
    "cpp.vec_isa_ok": True,  # trying out the processor would take longer than compiling
    # Inductor writes a value out anew for each use, which in a chain takes exponential time.
    "realize_opcount_threshold": 12,
    "cpp.enable_floating_point_contract_flag": "fast",
}
_OF_A_LIBRARY = re.compile(
    r"(dict\()?G\['(__builtins_dict|__import_"
    r"(torch|tensordict|rl_(core|train|envs|objectives|offpolicy|marl))(_dot_|'))"
)
_SWITCHES = re.compile("hooks|interaction|_mode\\b|aggregate")
_CALLED = (
    r"context: (?:.*?qualname: ([\w.]+)|builtin (\w+)|call_method \S+ (\w+)|.*? method ([\w.]+)"
    r"|Called `(?:\w+\.)*(\w+))"
)
_serial_numbers = itertools.count()


def captured(
    function: Callable[..., Any], backend: Callable[..., Any], on_miss: Callable[[str], object]
) -> Callable[..., Any]:
    """`function` as whole graphs, which `backend` runs. `on_miss` hears of each failed guard."""
    # Dynamo keeps its graphs, and what it has seen change, by code object and name.
    name = f"{function.__name__}_{next(_serial_numbers)}"
    code = function.__code__.replace(co_name=name)
    own = types.FunctionType(code, function.__globals__, name, None, function.__closure__)
    dynamo: Any = torch._dynamo
    hooks = {"guard_fail_fn": lambda x: on_miss(x.reason), "guard_filter_fn": _guards_to_keep}
    optimized = dynamo.optimize(backend, nopython=True, **hooks)(own)
    configure = dynamo.config._make_closure_patcher(**_DYNAMO)  # `patch` is ten times as slow

    def call(*args: Any) -> Any:
        if torch._C._len_torch_dispatch_stack():  # Dynamo would run it uncompiled, and then raise
            raise Uncompilable("a TorchDispatchMode is active")
        restore, collecting = configure(), gc.isenabled()
        gc.disable()  # capturing makes so many objects that a tenth of its time would go to this
        try:
            return optimized(*args)
        finally:
            restore()
            if collecting:
                gc.enable()

    return call


def _guards_to_keep(guards: Sequence[Any]) -> list[bool]:
    """The libraries' functions and constants are half the guards, and are taken not to change."""
    kept = [not _OF_A_LIBRARY.match(x.name) or bool(_SWITCHES.search(x.name)) for x in guards]
    _refuse_blind_spots(list(itertools.compress(guards, kept)))
    return kept


def _refuse_blind_spots(guards: Sequence[Any]) -> None:
    """Dynamo ignores a function's cache, and never checks the attributes of a subclass of dict.

    Some of its versions also give a generator of Python's the same state in every call.
    """
    names = {guard.name for guard in guards}
    for guard in guards:
        if cached := re.search(r"(\w+)\W*\.__wrapped__", guard.name):
            raise Uncompilable(f"it calls {cached[1]}(), whose results are cached")
        if isinstance(guard.value, random.Random) and guard.value is not random._inst:
            raise Uncompilable("it draws from a random.Random, which a graph cannot repeat")
        own = getattr(guard.value, "__dict__", {}) if isinstance(guard.value, dict) else {}
        for name in (x for x in own if own is not guard.value and f"{guard.name}.{x}" in names):
            raise Uncompilable(f"it reads the attribute {name} of a dict, which cannot be watched")


def explain(error: Exception) -> str:
    """An error of capturing or compiling, in one line."""
    causes = error, getattr(error, "inner_exception", None), error.__cause__, error.__context__
    for ours in (x for x in causes if isinstance(x, Uncompilable)):
        return str(ours)
    cause = causes[1] or error
    text = str(cause).strip()
    summary = text.partition("\n")[0]
    if re.search("data.dependent", summary, re.IGNORECASE):
        summary = READS_A_VALUE
    elif called := re.search(_CALLED, text):
        summary = f"it calls {called[called.lastindex or 0]}(), which a graph cannot repeat"
    elif not isinstance(cause, torch._dynamo.exc.TorchDynamoException):
        summary = f"{type(cause).__name__}: {summary}"
    return summary + place(text)


def is_known_at_capture(value: object) -> bool:
    """False for a number, or a tensor's size, that depends on the values in a tensor."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    kinds = Tensor | torch.SymInt | torch.SymFloat | torch.SymBool
    return not (isinstance(value, kinds) and free_unbacked_symbols(value))


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def version(tensor: Tensor) -> int:
    """It rises with each change that torch makes in place."""
    return tensor._version


def written_by(node: Node) -> list[Node]:
    """Those of an operation's arguments that it may change in place.

    Batch norm's schema does not say that it changes the running statistics.
    """
    declared = node.target._schema.arguments if hasattr(node.target, "_schema") else []
    given = dict(zip((x.name for x in declared), node.args, strict=False)) | node.kwargs
    names = [x.name for x in declared if x.is_write or x.name.startswith("running_")]
    return [x for x in tree_leaves([*map(given.get, names)]) if isinstance(x, Node)]


def trace(
    function: Callable[..., list[Tensor]], inputs: Sequence[Tensor], rewrites: Mapping[Any, Any]
) -> GraphModule:
    """ATen's operations in `function`, backward passes included, run without values."""
    from torch.fx.experimental.proxy_tensor import make_fx

    graph = make_fx(lambda *x: function(*x), rewrites, tracing_mode="fake")(*inputs)
    graph.graph.set_codegen(torch.fx.graph.CodeGen())
    return graph


def inductor_cache() -> Path:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return Path(cache_dir())


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def compiled_for_accelerator(graph: GraphModule, inputs: Sequence[Tensor]) -> Callable[..., Any]:
    import torch._inductor

    options = INDUCTOR | {"deterministic": True}  # no choice by timing, so that seeds repeat
    with _quietly():
        return torch._inductor.compile(graph, [x.detach() for x in inputs], options)


class _Generated(BaseException):
    """Leaves Inductor once it has written its code, before it compiles a file for each kernel."""


def generate_for_cpu(
    graph: GraphModule, inputs: Sequence[Tensor], tanh: Callable[[str], str]
) -> tuple[str, dict[str, Tensor]]:
    """Inductor's Python module, with its C++ kernels as strings; and the constants that it names.

    `tanh` writes C++ for a vector of float32.
    """
    from unittest.mock import patch

    import torch._inductor
    from torch._inductor.codegen.cpp import CppVecOverrides
    from torch._inductor.dtype_propagation import DtypePropagationOpsHandler as Dtypes
    from torch._inductor.graph import GraphLowering
    from torch._inductor.virtualized import V

    def leave(source: str) -> None:
        if len(V.graph.graph_inputs) != len(inputs):
            raise Uncompilable("Inductor has merged some of its inputs")
        raise _Generated(source, dict(V.graph.constants))

    own_tanh = CppVecOverrides.tanh
    our_tanh = staticmethod(lambda x: tanh(x) if x.dtype is torch.float32 else own_tanh(x))
    try:
        with (
            _quietly(),
            torch._functorch.config.patch(enable_autograd_cache=False),
            patch.object(CppVecOverrides, "tanh", our_tanh),
            patch.object(GraphLowering, "save_output_code", leave),
            # This singleton would be set up anew for each operation.
            patch.object(Dtypes, "__init__", functools.cache(Dtypes.__init__)),
        ):
            torch._inductor.compile(graph, [x.detach() for x in inputs], INDUCTOR_ON_CPU)
    except _Generated as generated:
        return generated.args[0], generated.args[1]
    raise Uncompilable("it has nothing to compute")


def names_for_generated_code() -> dict[str, Any]:
    """What Inductor's module imports, without the second that importing Inductor takes."""
    guards: Any = torch._C._dynamo.guards
    return {
        "aten": torch.ops.aten,
        "assert_size_stride": guards.assert_size_stride,
        "assert_alignment": guards.assert_alignment,
        "empty_strided_cpu": guards._empty_strided_cpu,
        "reinterpret_tensor": guards._reinterpret_tensor,
    }


def is_view(operation: Any) -> bool:
    return operation.is_view and not operation._schema.is_mutable


def require_compiler() -> None:
    from torch._inductor import cpp_builder, exc

    try:
        cpp_builder.get_cpp_compiler()
    except (exc.InvalidCxxCompiler, RuntimeError, subprocess.SubprocessError) as error:
        raise Uncompilable("there is no C++ compiler; install one, or name it in CXX") from error


def build_library(source: Path) -> Path:
    """With Inductor's own compiler and flags, beside the source."""
    from torch._inductor import config, cpp_builder, cpu_vec_isa, exc

    with config.patch(INDUCTOR_ON_CPU):
        flags = cpp_builder.CppTorchDeviceOptions(
            cpu_vec_isa.pick_vec_isa(), device_type="cpu", extra_flags=["-w", "-g0"]
        )
        builder = cpp_builder.CppBuilder(source.stem, str(source), flags, str(source.parent))
        try:
            builder.build()
        except exc.CppCompileError as error:
            faults = (x.partition("error: ")[2] for x in error.output.splitlines())
            raise Uncompilable(
                f"the C++ compiler says: {next(filter(None, faults), '')}"
            ) from error
    return Path(builder.get_target_file_path())
