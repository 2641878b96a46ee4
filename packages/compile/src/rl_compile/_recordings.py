"""A graph's run on fixed buffers, which can be replayed: by plain calls, or as a CUDA graph."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rl_compile._noise import Noise

Feedback = tuple[tuple[int, int], ...]
"""Pairs of an output and the input that it becomes for the next replay."""


class Recording:
    """Making one runs the graph once. The last of its `inputs` are filled from `noise`."""

    outputs: Sequence[Tensor]
    """Each replay writes them anew."""

    def __init__(
        self, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], noise: Noise
    ) -> None:
        self._function, self._inputs, self._noise = function, inputs, noise
        self._noise_inputs = inputs[len(inputs) - len(noise.tables) :]
        self._take_noise(0)
        self.outputs = self._record()

    def replay(self, times: int, feedback: Feedback, stop: Tensor | None) -> int:
        """How often it has run, which is less than `times` if a replay has set `stop`."""
        for time in range(times):
            self._take_noise(time)
            self._run()
            for output, index in feedback:
                self._inputs[index].copy_(self.outputs[output])
            if stop is not None and stop:
                return time + 1
        return times

    def _record(self) -> Sequence[Tensor]:
        return self._function(*self._inputs)

    def _run(self) -> None:
        self.outputs = self._function(*self._inputs)

    def _take_noise(self, time: int) -> None:
        for given, table in zip(self._noise_inputs, self._noise.tables, strict=True):
            given.view(-1).copy_(table[time])


class CudaGraph(Recording):
    """Its first run loads the kernels, its second is a trial, and its third is captured."""

    _is_tried = False
    _graph: torch.cuda.CUDAGraph | None = None

    def _run(self) -> None:
        if not self._is_tried:
            self._try_without_waiting()
            return
        if self._graph is None:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
                super()._run()
        self._graph.replay()

    def _try_without_waiting(self) -> None:
        """Raise if it waits for the GPU. Capturing it would fail, and break torch's generator."""
        mode, self._is_tried = torch.cuda.get_sync_debug_mode(), True
        try:
            with warnings.catch_warnings(action="ignore"):
                torch.cuda.set_sync_debug_mode("error")
            super()._run()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
