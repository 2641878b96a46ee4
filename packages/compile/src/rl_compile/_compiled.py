"""A function of tensors that Dynamo captures and guards, and that is then replayed."""

import collections
import logging
import operator
import re
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule

from rl_compile import _lowering, _torch
from rl_compile._errors import Uncompilable, place
from rl_compile._numbers import Split
from rl_compile._program import Program
from rl_compile._recordings import Feedback

log = logging.getLogger("rl_compile")
_MOST_SHAPES, _MOST_GRAPHS = 8, 24
_MOST_CHANGES = 3  # of one value that is part of the code


class _Graph:
    """One that Dynamo has captured, with a program for each form of its inputs."""

    def __init__(self, captured: GraphModule) -> None:
        self.split = Split(captured)
        self.description = _lowering.describe(self.split.tensors)
        self.programs: dict[Hashable, Program] = {}
        self.vectors = [torch.empty(n, dtype=x, device=y) for (x, y), n in self.split.kinds.items()]
        self.numbers: list[Any] | None = None  # what those hold
        self.trained: list[bool] | None = None  # which of its tensors require a gradient
        self.feedback: Feedback | None = None
        """How each call leads to the next, if that has been seen and no number could change it."""
        self.forgets = False
        """Whether Python is known to keep nothing of one call's outputs past the next call."""


class _Call(NamedTuple):
    graph: _Graph
    program: Program
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    settled: bool
    """Whether a further call would have the same inputs, and no outputs."""


class Compiled:
    """Calls `function(static, tensors)` as machine code, with the same effects.

    The function may read and change tensors and Python's state, and it draws the same numbers.
    Dynamo checks what it reads, and captures it again when it takes another branch. Repeated calls
    that change only tensors, and return none, run natively with no Python between them.

    Args:
        function: What to compile. `static` is anything hashable, and `tensors` a list.
        what: Its name, for what the user is told.
    """

    def __init__(self, function: Callable[[Any, list[Tensor]], Any], what: str, /) -> None:
        self._function, self._what = function, what
        self.failure: str | None = None
        """Why it cannot be compiled, once that is known."""
        self._entries: dict[Hashable, Callable[[list[Tensor]], Any]] = {}
        self._programs: dict[str, Program] = {}
        self._misses, self._missed = collections.Counter[str](), list[str]()
        self._graphs = self._wanted = self._done = 0
        self._last: _Call | None = None
        self._loaded: Program | None = None  # the latest to run, until the caller has control
        self._stop: Tensor | None = None
        self._running = False
        self._replaced: list[weakref.ref[Tensor]] = []  # the outputs of the call before the last

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, (self._function, self._what)

    def __call__(
        self, static: Hashable, tensors: list[Tensor], times: int = 1, stop: Tensor | None = None
    ) -> list[tuple[Any, int]]:
        """Call the function so many times, or until it sets the boolean `stop` in place.

        Returns a pair for each stretch of calls: the last one's result, and their number. After a
        `failure`, those are too few, and the caller must make the others itself.
        """
        self._last, self._arguments = None, (static, tensors)
        return self._call(times, stop)

    def again(self) -> bool:
        """Repeat the last call, mostly without Dynamo's checks; or return false after a `failure`.

        Since that call, nothing that the function reads may have changed, but for the contents of
        tensors. Its result is dropped.
        """
        if self._last is None or not self._last.settled:
            return bool(self._call(1, None))
        self._last.program.reload()
        self._last.program.run(1)
        return True

    def _call(self, times: int, stop: Tensor | None) -> list[tuple[Any, int]]:
        (static, tensors), results = self._arguments, list[tuple[Any, int]]()
        self._wanted, self._stop, self._running, self._loaded = times, stop, False, None
        try:
            while self._wanted and self.failure is None:
                results.append((self._entry(static, tensors)(tensors), self._done))
                self._wanted -= self._done
                if stop is not None and stop:
                    break
                self._see_if_forgotten()
        except Exception as error:  # whatever the cause, the function itself can still be called
            if self._running:
                raise
            log.debug("%s is not compiled", self._what, exc_info=True)
            self.failure, self._last = _torch.explain(error), None
            self._entries, self._programs = {}, {}
        return results

    def _see_if_forgotten(self) -> None:
        """Dynamo hides what its graph's caller keeps, so let go of those tensors and look."""
        replaced, self._replaced = self._replaced, []
        if replaced and self._wanted and self._last is not None:
            graph, program, self._last = self._last.graph, self._last.program, None
            program.unload()
            graph.forgets = all(tensor() is None for tensor in replaced)

    def _entry(self, static: Hashable, tensors: list[Tensor]) -> Callable[[list[Tensor]], Any]:
        """One for each set of shapes, which Dynamo would otherwise make symbols of."""
        signature, function = (static, *(x.shape for x in tensors)), self._function
        if signature not in self._entries:
            if len(self._entries) == _MOST_SHAPES:
                raise Uncompilable(f"its input has had more than {_MOST_SHAPES} different shapes")

            def entry(tensors: list[Tensor]) -> Any:
                return function(static, tensors)

            self._entries[signature] = _torch.captured(entry, self._backend, self._note_miss)
        self._done = 1  # if it has no tensor operation, and so no graph
        return self._entries[signature]

    def _note_miss(self, guard: str) -> None:
        """Such as "0/1: function.__self__.loss.coeff == 0.5  # my_loss.py:12 in forward"."""
        if names := re.findall(r"\.(\w+)|\['(\w+)'\]", re.split(" == |#", guard)[0]):
            self._missed.append("".join(names[-1]))

    def _backend(self, captured: GraphModule, examples: Sequence[object]) -> Callable[..., Any]:
        self._misses.update(self._missed[:1])  # why the latest graph does not hold
        self._graphs, self._missed = self._graphs + 1, []
        for name, count in self._misses.most_common(1):
            if count > _MOST_CHANGES or self._graphs > _MOST_GRAPHS:
                raise Uncompilable(
                    f"{name} keeps changing, and each value needs a graph of its own"
                )
        graph = _Graph(captured)
        return lambda *inputs: self._run(graph, inputs)

    def _run(self, graph: _Graph, inputs: Sequence[Any]) -> list[Any]:
        """Dynamo calls this for the graph, and then repeats the function's changes to Python."""
        split, last = graph.split, self._last
        numbers, fixed, from_host = split.host(*inputs)
        tensors = [*(inputs[index] for index in split.tensor_places), *graph.vectors]
        if last is None or last.graph is not graph:
            _check_weights(graph, tensors)
        program = self._program(graph, tensors, fixed)
        if (feedback := graph.feedback) is None:
            feedback = _feedback(last, graph, program, inputs)
            graph.feedback = None if split.number_places else feedback
        settled = feedback is not None and not split.from_host
        self._replaced = []
        if feedback is not None and last is not None and last.graph is graph and not graph.forgets:
            self._replaced = [*map(weakref.ref, _new_tensors(last))]
            graph.forgets = not self._replaced
        with torch.no_grad():
            if numbers != graph.numbers:
                parts, graph.numbers = iter(numbers), numbers
                for vector in graph.vectors:
                    values = [next(parts) for _ in range(len(vector))]
                    vector.copy_(torch.tensor(values, dtype=vector.dtype))
            program.load(tensors, [i for _, i in feedback or ()], again=program is self._loaded)
            self._running, self._loaded = True, program
            times = self._wanted if feedback is not None and graph.forgets else 1
            self._done = program.run(times, feedback or (), self._stop)
            self._running = False
            sources = iter(program.outputs()), iter(from_host)
        outputs = [next(sources[on_host]) for on_host in split.from_host]
        self._last = _Call(graph, program, inputs, outputs, settled)
        return outputs

    def _program(self, graph: _Graph, tensors: list[Tensor], fixed: list[Any]) -> Program:
        form = (*fixed, *(x.shape for x in tensors)) if graph.split.number_places else ()
        if form not in graph.programs:
            if len(graph.programs) == _MOST_CHANGES:
                if not fixed:
                    raise Uncompilable("a tensor's shape keeps changing")
                where = place(graph.split.fixed_in[0])
                raise Uncompilable(f"a number keeps changing where torch takes a constant{where}")
            key = _lowering.key(graph.description, tensors, fixed)
            if key not in self._programs:
                self._programs[key] = Program(
                    lambda *given: graph.split.tensors(*given, *fixed), tensors, key, self._what
                )
            _check_writes(graph.split, self._programs[key])
            graph.programs[form] = self._programs[key]
        return graph.programs[form]


def _check_weights(graph: _Graph, tensors: list[Tensor]) -> None:
    if any(_torch.has_gradient_hooks(x) for x in tensors if x.requires_grad):
        raise Uncompilable("one of its weights has a gradient hook")
    trained = [x.requires_grad for x in tensors]
    if trained != (graph.trained or trained):  # the Dynamo of torch 2.11 does not check
        raise Uncompilable("a weight was frozen or thawed, which this torch does not follow")
    graph.trained = trained


def _check_writes(split: Split, program: Program) -> None:
    """The code is made for contiguous inputs, of which `reshape` gives a view and not a copy."""
    if any((i in program.interface.written) != changed for i, changed in split.strided.items()):
        raise Uncompilable("it writes into a reshaped tensor that is not contiguous")


def _feedback(
    last: _Call | None, graph: _Graph, program: Program, inputs: Sequence[Any]
) -> Feedback | None:
    """How the last call's outputs have become these inputs; None if anything else has changed.

    If nothing has, every further call will differ from the one before it in just that way.
    """
    if last is None or last.graph is not graph or last.program is not program:
        return None
    split, pairs = graph.split, []
    if any(inputs[index] != last.inputs[index] for index in split.number_places):
        return None
    fresh = _new_tensors(last)
    for index, place_ in enumerate(split.tensor_places):
        if (given := inputs[place_]) is not last.inputs[place_]:
            found = [*map(operator.is_, fresh, [given] * len(fresh))]
            if True not in found:
                return None
            pairs.append((found.index(True), index))
    return tuple(pairs)


def _new_tensors(call: _Call) -> list[Tensor]:
    """Those of its outputs that are no part of an input."""
    on_host, views = call.graph.split.from_host, call.program.interface.outputs
    tensors = (x for x, is_number in zip(call.outputs, on_host, strict=True) if not is_number)
    return [x for x, view in zip(tensors, views, strict=True) if view is None]
