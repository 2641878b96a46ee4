"""Turning a graph into machine code with torch's Inductor, through a cache that checks itself.

Inductor trusts its cache, and a truncated library would crash the process that loads it. So each
graph has a folder of its own there, with its files' digests, and one that fails them is rebuilt.
"""

import functools
import hashlib
import json
import logging
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import torch
from filelock import FileLock
from torch import Tensor
from torch.fx import GraphModule

from rl_core import distributed
from rl_train import _torch
from rl_train._compile.form import Runner, layout
from rl_train._compile.rewrites import tanh_in_cpp

log = logging.getLogger("rl_train")
notices = logging.getLogger("rl_train.progress")
_DIGESTS = "digests.json"
_OPTIONS: dict[str, object] = {
    "fallback_random": True,  # the numbers that eager torch would draw
    "size_asserts": False,  # a form has checked its inputs already
    "alignment_asserts": False,
    "pattern_matcher": False,  # it would undo the rewrites
}
_CPU_OPTIONS = {
    "cpp_wrapper": True,  # no Python between the kernels
    # Trying out the processor, and precompiling headers, would each take longer than compiling.
    "cpp.vec_isa_ok": True,
    "cpp_cache_precompile_headers": False,
    # Inductor writes a value out anew for each use, which in a chain takes exponential time.
    "realize_opcount_threshold": 12,
    "cpp.enable_floating_point_contract_flag": "fast",
}


@functools.cache
def has_compiler(device_type: str) -> bool:
    """If not, it says so, once."""
    if device_type != "cpu" or shutil.which(name := _torch.cpp_compiler()):
        return True
    if not distributed.rank():
        log.warning(
            "there is no C++ compiler, so the run goes on eagerly; install %s, or set CXX",
            name,
        )
    return False


def key(graph: GraphModule, inputs: Sequence[Tensor]) -> str:
    """The same for two graphs only if the same code serves both."""
    numbers = {node: str(number) for number, node in enumerate(graph.graph.nodes)}
    steps = [
        (str(node.target), torch.fx.map_arg((node.args, node.kwargs), numbers.__getitem__))
        for node in graph.graph.nodes
        if node.op != "placeholder"
    ]
    machine = torch.__version__, torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
    memories = [x.untyped_storage().data_ptr() for x in inputs]
    given = [(layout(x), memories.index(own)) for x, own in zip(inputs, memories, strict=True)]
    text = repr((steps, given, machine, _OPTIONS, _CPU_OPTIONS, tanh_in_cpp("x")))
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def build(graph: GraphModule, inputs: Sequence[Tensor], key: str, what: str) -> Runner:
    folder = Path(_torch.inductor_cache()) / "rl-core" / key
    folder.parent.mkdir(parents=True, exist_ok=True)
    on_cpu = all(x.is_cpu for x in inputs)
    with FileLock(folder.with_suffix(".lock")):  # ranks and sweeps compile a graph once
        cached = _is_whole(folder)
        if cached:
            notices.info("Compiling %s, from the cache.", what)
        else:
            notices.info("Compiling %s. This takes a while, once; compile = false skips it.", what)
            shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(exist_ok=True)
        options = _OPTIONS | _CPU_OPTIONS if on_cpu else _OPTIONS
        run = _torch.compile_graph(graph, inputs, options, os.fspath(folder), tanh_in_cpp)
        (folder / _DIGESTS).write_text(json.dumps(_digests(folder)), encoding="utf-8")
    return run


def _digests(folder: Path) -> dict[str, str]:
    return {
        file.relative_to(folder).as_posix(): hashlib.sha256(file.read_bytes()).hexdigest()
        for file in folder.rglob("*")
        if file.is_file() and file.name != _DIGESTS
    }


def _is_whole(folder: Path) -> bool:
    try:
        return json.loads((folder / _DIGESTS).read_bytes()) == _digests(folder)
    except (OSError, ValueError):
        return False
