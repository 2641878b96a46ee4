"""From a captured graph to ATen's operations, and a key for the code that is made of those."""

import functools
import hashlib
import inspect
import os
import re
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule

from rl_compile import _noise, _rewrites, _torch
from rl_compile._errors import Uncompilable

_MOST_OPERATIONS = 10_000  # which take several minutes to compile
_OF_TORCH = {"torch", "aten", "operator", "_operator", "math", "builtins", "None"}
_OF_INDUCTOR = re.compile("TORCHINDUCTOR_(?!CACHE_DIR)")


class View(NamedTuple):
    """An output that is an input, or with a `layout`, a part of that input's memory."""

    input: int
    layout: tuple[tuple[int, ...], tuple[int, ...], int] | None


class Interface(NamedTuple):
    """What a lowered graph does besides mapping its inputs to new tensors."""

    outputs: list[View | None]
    """Those of the captured graph, with None for each that the lowered one gives."""
    written: list[int]
    """The inputs that it changes in place."""
    draws: list[_noise.Draw]
    """Its further inputs."""


def lower(
    function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]
) -> tuple[GraphModule, Interface]:
    outputs: list[View | None] = []
    written: set[int] = set()

    def traced(*given: Tensor) -> list[Tensor]:
        versions, results = [*map(_torch.version, given)], function(*given)
        written.update(i for i, x in enumerate(given) if _torch.version(x) != versions[i])
        outputs.extend(_as_view(x, given) for x in results)
        fresh = (x for x, view in zip(results, outputs, strict=True) if view is None)
        return [x.detach().clone(memory_format=torch.contiguous_format) for x in fresh]

    with torch.set_grad_enabled(torch.is_grad_enabled()):  # a graph may leave it switched
        graph = _torch.trace(traced, inputs, _rewrites.TABLE)
    if len(graph.graph.nodes) > _MOST_OPERATIONS:
        raise Uncompilable(f"its graph has over {_MOST_OPERATIONS:,} operations")
    # No version counts a write through `.data`, by a foreach operation or by batch norm.
    given = [x.meta["val"] for x in graph.graph.find_nodes(op="placeholder")]
    targets = (x.meta["val"] for node in graph.graph.nodes for x in _torch.written_by(node))
    written.update(view.input for x in targets if (view := _as_view(x, given)))
    return graph, Interface(outputs, sorted(written), _noise.take_out(graph))


def _as_view(output: Tensor, inputs: Sequence[Tensor]) -> View | None:
    for index, given in enumerate(inputs):
        if output.untyped_storage() is given.untyped_storage():
            layout = tuple(output.shape), output.stride(), int(output.storage_offset())
            return View(index, None if output is given else layout)
    return None


def describe(graph: GraphModule) -> str:
    """The same for two captured graphs only if they do the same."""
    parts: list[object] = []
    for module in graph.modules():
        nodes = module.graph.nodes if isinstance(module, GraphModule) else ()
        numbers = {node: f"%{number}" for number, node in enumerate(nodes)}
        for node in (x for x in nodes if x.op != "placeholder"):
            arguments = torch.fx.map_arg((node.args, node.kwargs), numbers.__getitem__)
            parts.append((_identity(module, node.op, node.target), arguments))
    return repr(parts)


def _identity(module: Any, op: str, target: Any) -> str:
    """A graph that hides a constant or a user's function is never taken from the cache."""
    if isinstance(target, str):
        shown = op in ("call_method", "output") or isinstance(getattr(module, target), GraphModule)
        return target if shown else uuid.uuid4().hex
    # Several of torch's functions share a qualified name, such as all those for max pooling.
    names = [str(getattr(target, x, None)) for x in ("__module__", "__qualname__", "__name__")]
    package = names[0].removeprefix("torch._ops.").partition(".")[0]
    if package in _OF_TORCH:
        return " ".join(names)
    if package in ("rl_core", "rl_train") and inspect.isfunction(target):
        return f"{target.__qualname__} {_digest_of(Path(inspect.getfile(target)))}"
    return uuid.uuid4().hex


def key(description: str, inputs: Sequence[Tensor], fixed: Sequence[object]) -> str:
    """Machine code holds for one processor, one torch and one version of this package."""
    forms = [(x.shape, x.dtype, x.device, x.requires_grad) for x in inputs]
    device = inputs[0].device.type
    autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    modes = torch.is_grad_enabled(), autocast and torch.get_autocast_dtype(device)
    inductor = sorted(x for x in os.environ.items() if _OF_INDUCTOR.match(x[0]))
    deterministic = torch.are_deterministic_algorithms_enabled()
    backends: Any = torch.backends  # a CUDA graph keeps to TF32, or not, as it was recorded
    tf32 = backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision
    settings = torch.get_default_dtype(), tf32, torch.get_num_threads(), deterministic, inductor
    processor = sorted(x for x in torch.cpu.get_capabilities().items() if type(x[1]) in (bool, str))
    machine = torch.__version__, torch.backends.cpu.get_cpu_capability(), processor
    ours = [_digest_of(file) for file in sorted(Path(__file__).parent.glob("*.[pc]*"))]
    text = repr((description, forms, fixed, modes, settings, machine, ours))
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@functools.cache
def _digest_of(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()
