"""One graph's code, bound to the tensors that it is called with."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rl_compile import _machine_code, _torch
from rl_compile._errors import Uncompilable
from rl_compile._lowering import Interface, lower
from rl_compile._machine_code import Lower, notices
from rl_compile._noise import Noise
from rl_compile._recordings import CudaGraph, Feedback, Recording
from rl_compile._tape import Tape

Record = Callable[[Sequence[Tensor], Noise], Recording]


def build(
    key: str, lowered: Lower, devices: set[str], what: str
) -> tuple[Interface, Sequence[Record]]:
    """The graph's interface, and the ways of recording it from the fastest down."""
    if devices == {"cpu"}:
        code = _machine_code.build(key, lowered, what)
        return code.interface, [functools.partial(Tape, code)]
    notices.info("Compiling %s. This takes a while; compile = false skips it.", what)
    graph, interface, inputs = lowered()
    function = _torch.compiled_for_accelerator(graph, inputs)
    kinds = [CudaGraph, Recording] if devices == {"cuda"} else [Recording]
    return interface, [functools.partial(kind, function) for kind in kinds]


class Program:
    """Runs on the caller's own tensors, for as long as those stay where they are.

    An input that has moved once gets a buffer here, to which it is copied, and back if it is
    written. The recording holds every tensor whose address it has, so none can be freed under it.
    """

    def __init__(
        self, function: Callable[..., Sequence[Tensor]], inputs: list[Tensor], key: str, what: str
    ) -> None:
        def lowered() -> tuple[torch.fx.GraphModule, Interface, Sequence[Tensor]]:
            examples = [_buffer_like(x).requires_grad_(x.requires_grad) for x in inputs]
            graph, interface = lower(function, examples)
            return graph, interface, [*examples, *_noise_buffers(interface)]

        self.interface, ways = build(key, lowered, {x.device.type for x in inputs}, what)
        self._ways, self._noise = list(ways), Noise(self.interface.draws)
        self._buffers: list[Tensor] = []
        self._addresses: list[int] = []
        self._moving: list[int] = []
        self._loaded: dict[int, tuple[Tensor, int]] = {}  # what those buffers hold, and its version

    def load(self, inputs: list[Tensor], fed: Sequence[int], *, again: bool) -> None:
        """Prepare to run on `inputs`. If this raises, nothing has changed.

        Args:
            inputs: Of the forms that it was made for.
            fed: Those that replays will write over.
            again: Whether nothing but this program has changed a tensor since the last time.
        """
        addresses = [x.data_ptr() if x.is_contiguous() else 0 for x in inputs]
        for index in self._moving:
            addresses[index] = 0
        if addresses != self._addresses or any(addresses[index] for index in fed):
            self._record(inputs, addresses, fed)
        else:
            moved = {_memory(inputs[index]) for index in self._moving}
            if len(moved - self._fixed_memory) < len(self._moving):
                _refuse_overlaps(inputs, self.interface.written)
        self._inputs = inputs
        self.reload(again=again)

    def reload(self, *, again: bool = False) -> None:
        """Prepare to run on the same tensors, whose contents may have changed."""
        inputs = self._inputs
        if not again:
            self._loaded.clear()
        for index in self._moving:
            given, (known, version) = inputs[index], self._loaded.get(index, (None, 0))
            if known is not given or version != _torch.version(given):
                self._buffers[index].copy_(given)
                self._loaded[index] = given, _torch.version(given)

    def unload(self) -> None:
        """Let go of the tensors that it was last loaded with."""
        self._inputs, self._loaded = [], {}

    def run(self, times: int, feedback: Feedback = (), stop: Tensor | None = None) -> int:
        """How often it has run, which is less than `times` if it has set `stop`."""
        done = 0
        stop = next((self._buffers[i] for i in self._copied_back if self._inputs[i] is stop), stop)
        # What is drawn ahead for replays that never run would be missing from the generator.
        most = 1 if stop is not None and self.interface.draws else self._noise.capacity
        while done < times:
            count = min(times - done, most)
            self._noise.draw(count)
            done += self._recording.replay(count, feedback, stop)
            if stop is not None and stop:
                break
        for index in self._copied_back:
            self._inputs[index].copy_(self._buffers[index])
        for _, index in feedback:
            self._loaded.pop(index, None)
        torch.autograd.graph.increment_version([self._inputs[i] for i in self.interface.written])
        return done

    def outputs(self) -> list[Tensor]:
        """Those of the last run, in memory of their own."""
        fresh, results = iter(self._recording.outputs), []
        for view in self.interface.outputs:
            if view is None:
                results.append(next(fresh).clone())
            elif view.layout is None:
                results.append(self._inputs[view.input])
            else:
                (shape, strides, offset), base = view.layout, self._inputs[view.input].detach()
                base = base.contiguous()
                results.append(base.as_strided(shape, strides, base.storage_offset() + offset))
        return results

    def _record(self, inputs: list[Tensor], addresses: list[int], fed: Sequence[int]) -> None:
        written = self.interface.written
        _refuse_overlaps(inputs, written)
        before = self._addresses or addresses
        moving = {i for i, x in enumerate(inputs) if before[i] != addresses[i] or not _is_plain(x)}
        moving |= {*self._moving, *fed}
        buffers = [
            _buffer_like(x).copy_(x) if i in moving else x.detach() for i, x in enumerate(inputs)
        ]
        buffers += _noise_buffers(self.interface)
        while True:
            try:
                self._recording = self._checked(self._ways[0], buffers)
                break
            except Exception as error:
                if len(self._ways) == 1:
                    raise
                notices.warning(
                    "a CUDA graph cannot replay this, so it is called plainly: %s", error
                )
                del self._ways[0]
        self._buffers, self._moving, self._loaded = buffers, sorted(moving), {}
        self._addresses = [0 if i in moving else x for i, x in enumerate(addresses)]
        self._fixed_memory = {_memory(x) for i, x in enumerate(inputs) if i not in moving}
        self._copied_back = [index for index in written if index in moving]

    def _checked(self, record: Record, buffers: list[Tensor]) -> Recording:
        """A recording whose replay equals the plain run. All these runs are undone."""
        written = [buffers[index] for index in self.interface.written]
        saved, outcomes, recording = [x.clone() for x in written], [], None
        devices = list({x.device for x in buffers if not x.is_cpu})
        kind = devices[0].type if devices else "cpu"
        for _ in range(3):  # a CUDA graph is made in the third
            try:
                with torch.random.fork_rng(devices, device_type=kind):
                    self._noise.draw(1)
                    if recording is None:
                        recording = record(buffers, self._noise)
                    else:
                        recording.replay(1, (), None)
                outcomes.append([x.clone() for x in (*recording.outputs, *written)])
            finally:
                for tensor, old in zip(written, saved, strict=True):
                    tensor.copy_(old)
        if not all(map(_agree, outcomes[0], outcomes[-1])):
            raise Uncompilable("its replay gave other numbers than its first run")
        assert recording is not None
        return recording


def _buffer_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def _noise_buffers(interface: Interface) -> list[Tensor]:
    return [torch.empty(x.shape, dtype=x.dtype) for x in interface.draws]


def _is_plain(tensor: Tensor) -> bool:
    """A GPU's kernels also take their inputs to be aligned."""
    return tensor.is_contiguous() and (tensor.is_cpu or not tensor.storage_offset())


def _agree(x: Tensor, y: Tensor) -> bool:
    """A GPU adds up in any order, and Adam makes a whole step of a gradient's rounding error."""
    close = torch.isclose(x.cpu().double(), y.cpu().double(), 1e-3, 1e-5, equal_nan=True)
    return int((~close).sum()) <= close.numel() // 100


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _refuse_overlaps(inputs: Sequence[Tensor], written: Sequence[int]) -> None:
    """The code takes it that writing one input changes no other."""

    def span(x: Tensor) -> range:
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        first = x.storage_offset() * x.itemsize
        return range(first, first + (last + 1) * x.itemsize * bool(x.numel()))

    sharing = defaultdict(list)
    for index, tensor in enumerate(inputs):
        sharing[_memory(tensor)].append(index)
    for index in written:
        for other in (x for x in sharing[_memory(inputs[index])] if x != index):
            one, two = span(inputs[index]), span(inputs[other])
            if max(one.start, two.start) < min(one.stop, two.stop):
                raise Uncompilable("it writes a tensor whose memory another of its tensors shares")
