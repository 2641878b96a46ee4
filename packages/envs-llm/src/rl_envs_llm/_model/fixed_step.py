"""A step of decoding in shapes that never change, which a GPU replays as a CUDA graph.

Launching a model's kernels from Python takes several times as long as a GPU needs to run them.
"""

from __future__ import annotations

import logging
import warnings
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rl_core.nn import is_unmodified
from rl_envs_llm._model import packing
from rl_envs_llm._model.backbone import Backbone, Output

if TYPE_CHECKING:
    from transformers import Cache

log = logging.getLogger("rl_envs_llm")
_Step = Callable[[], Output]


class FixedStep:
    """Appends a token to each row of `keys`, which are `[rows, heads, length, size]`.

    The model must be one that takes our masks. So many `rows` are filled, each to `width`.
    """

    def __init__(
        self, backbone: Backbone, like: Cache, keys: list[Tensor], rows: int, width: int
    ) -> None:
        self._backbone, self._like, self._keys = backbone, like, keys
        self._rows, _, self._length, _ = keys[0].shape
        for store in keys:
            store[rows:] = store[:, :, width:] = 0  # a mask would not hide a NaN
        self._tokens, self._lengths = keys[0].new_ones(2, self._rows, 1, dtype=torch.int64)
        self._place = self._tokens.new_zeros(1)
        self._replay: _Step | None = None

    def fits(self, rows: int, width: int) -> bool:
        return rows <= self._rows and width < self._length

    def __call__(self, tokens: Tensor, lengths: Tensor, width: int, recorder: Recorder) -> Output:
        """The first rows' output, until the next call. Their `lengths` count these `tokens`."""
        self._tokens[: len(tokens)], self._lengths[: len(tokens)] = tokens, lengths
        self._place.fill_(width)
        counted = self._backbone.tokens_computed
        self._replay = self._replay or recorder.record(self.compute, self._backbone.precision)
        output = self._replay()
        self._backbone.tokens_computed = counted + len(tokens)
        return output

    def compute(self) -> Output:
        from rl_envs_llm._model import kv_cache

        positions = self._lengths - 1
        ahead = torch.arange(self._length, device=positions.device) - self._place
        depth = (positions + ahead).unsqueeze(1)
        visible = (depth >= 0) & (ahead <= 0)
        mask = packing.by_layer_type(self._backbone, visible, depth, positions.unsqueeze(1))
        cache = kv_cache.writing_at(self._like, self._keys, self._place)
        return self._backbone.last_at(self._tokens, mask, positions, cache)


class Recorder:
    """Makes one model's graphs. Each takes over the memory of the one before."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._latest: torch.cuda.CUDAGraph | None = None
        self._is_trusted = True

    def record(self, step: _Step, precision: float) -> _Step:
        """What repeats `step` on the same tensors."""
        if not self._is_trusted:
            return step
        graph, outer = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._stream.device)
        # Any thread may empty autocast's cache of weights, so a graph must not point into that.
        casting = torch.is_autocast_enabled("cuda")
        uncached = torch.autocast("cuda", enabled=casting, cache_enabled=False)
        self._stream.wait_stream(outer)
        with torch.cuda.stream(self._stream), uncached:
            plain = step().hidden
            # `torch.cuda.graph` would first free all the memory that torch has cached.
            pool = self._latest.pool() if self._latest else None
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                output = step()
            finally:
                graph.capture_end()
        outer.wait_stream(self._stream)
        self._latest = graph

        def replay() -> Output:
            graph.replay()
            return output

        if not (replay().hidden - plain).abs().max() <= 8 * precision * plain.abs().max():
            log.warning("a CUDA graph gives other numbers than the model, so sampling is slower")
            self._is_trusted = False
        return replay if self._is_trusted else step


_RECORDERS = weakref.WeakKeyDictionary[Backbone, Recorder | None]()


def recorder_of(backbone: Backbone, like: Cache) -> Recorder | None:
    """None unless it can be replayed. A replay runs no Python: no hook, nor gathering of shards."""
    plain = (is_unmodified(x, type(x), methods=["forward"]) for x in backbone.model.modules())
    if backbone.device.type != "cuda" or backbone.shards or not all(plain):
        return None
    if backbone not in _RECORDERS:
        _RECORDERS[backbone] = None if _waits(backbone, like) else Recorder(backbone.device)
    return _RECORDERS[backbone]


def _waits(backbone: Backbone, like: Cache) -> bool:
    """Whether a step waits for the GPU. Capturing it would fail, and break torch's generator."""
    from rl_envs_llm._model import kv_cache

    keys = [x.repeat(2, 1, 2, 1) for x in kv_cache.read(like).keys]
    counted, mode = backbone.tokens_computed, torch.cuda.get_sync_debug_mode()
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.set_sync_debug_mode("error")
        FixedStep(backbone, like, keys, 0, 0).compute()
    except RuntimeError:
        log.debug("sampling cannot use a CUDA graph", exc_info=True)
        return True
    finally:
        backbone.tokens_computed = counted
        torch.cuda.set_sync_debug_mode(mode)
    return False
