"""One traced graph of a function, with the conditions under which it can stand in for it."""

import functools
import math
import operator
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from rl_core.batch import to_device
from rl_train._compile import rewrites
from rl_train._compile.backups import ATOMS, BAGS, contents
from rl_train._compile.state import MISSING, Slot, State, Untraceable, item_reader, leaves
from rl_train._compile.symbols import MOST_INPUTS, Read, Symbol, Tape, apply
from rl_train._compile.watch import Watch
from rl_train._torch import tensor_traits, trace

Outputs = dict[Any, Tensor]
Function = Callable[[Sequence[Tensor]], Outputs]
Runner = Callable[[list[Tensor]], Sequence[Tensor]]
_Effect = Callable[[Sequence[Tensor]], Any]  # from the graph's outputs to a slot's new value


class Form:
    """Traces `function`, of which `state` has watched a run.

    The tensors in the state's slots become inputs of the graph, and so do its numbers, as symbols.
    What the function assigns to a slot is assigned after each call. All else must stay as it is.

    Args:
        function: From tensors to tensors by name.
        arguments: An example of its input.
        state: It is left changed, and must be undone.
        varies: Whether the value in a slot is to be a symbol.
    """

    run: Runner
    """The compiled `graph`, which the owner sets."""

    def __init__(
        self,
        function: Function,
        arguments: Sequence[Tensor],
        state: State,
        varies: Callable[[Slot, object], bool],
    ) -> None:
        self._varies, self._slots = varies, state.slots
        self._patterns = {x: self._pattern(x, x.value) for x in self._slots}
        self._watch = Watch(self._slots)
        self._volatile: list[Slot] = []
        self._zeros: set[bytes] = set()

        held: dict[int, tuple[Tensor, list[tuple[Slot, Read]]]] = {}
        for slot in self._slots:
            for tensor, read in leaves(slot.value, slot.read, Tensor):
                held.setdefault(id(tensor), (tensor, []))[1].append((slot, read))
        tensors = [tensor for tensor, _ in held.values()]
        device = next(iter([*arguments, *tensors])).device
        self._vector = to_device(torch.zeros(MOST_INPUTS, dtype=torch.float64), device)
        self._host = self._vector.numpy(force=True)  # on the CPU, the same memory
        self._effects: list[tuple[Slot, _Effect]] = []

        def traced(vector: Tensor, *inputs: Tensor) -> list[Tensor]:
            self._tape = tape = Tape(vector)
            fakes = dict(zip(held, inputs[len(arguments) :], strict=True))
            placed = {x: self._stand_in(x, x.value, x.read, fakes) for x in self._slots}
            for slot, value in placed.items():
                if slot.write and value is not slot.value:
                    slot.write(value)
            with tape:
                named = function(inputs[: len(arguments)])
            self._keys, outputs = list(named), list(named.values())
            for slot in state.slots:
                if slot.write and (value := slot.read()) is not placed.get(slot, MISSING):
                    self._effects.append((slot, _effect(slot, value, outputs)))
            return [x.detach().clone(memory_format=torch.contiguous_format) for x in outputs]

        self.graph: GraphModule = trace(
            traced, [self._vector, *arguments, *tensors], rewrites.TABLE
        )
        kept = _drop_unused_inputs(self.graph, first=1 + len(arguments))
        self._sources = [x for x, keep in zip([*held.values()], kept, strict=True) if keep]
        self._inputs = [tensor for tensor, _ in self._sources] + _lift_constants(self.graph)
        self.graph = GraphModule({}, self.graph.graph)
        self._guards, self._numbers = [*self._tape.guards.values()], [*self._tape.inputs.values()]
        self._volatile_inputs: list[tuple[int, Read]] = []
        self._holding = {slot for _, holders in self._sources for slot, _ in holders}
        self._numbers_may_change = self._writes_alone = self._has_moved = False
        del self._tape

    @property
    def written(self) -> set[Hashable]:
        """The places that a call assigns to."""
        return {slot.place for slot, _ in self._effects}

    def expect_changes_in(self, places: set[Hashable], *, alone: bool) -> None:
        """Name all that may change between two calls in a row, and if no other form is called."""
        self._volatile = [x for x in self._slots if x.place in places]
        self._volatile_inputs = [
            (index, read)
            for index, (_, holders) in enumerate(self._sources)
            for slot, read in holders
            if slot.place in places
        ]
        self._writes_alone = alone
        self._numbers_may_change = any(not _is_tensors(x.value) for x in self._volatile)

    def misfit(self, *, thorough: bool) -> Slot | str | None:
        """What has changed so that the graph does not hold. If nothing has, a call may follow."""
        moved = False
        for slot in self._watch.suspects() if thorough else self._volatile:
            if self._pattern(slot, slot.read()) != self._patterns[slot]:
                return slot
            moved = moved or slot in self._holding
        if thorough and (moved or self._has_moved):  # some tensor is not the one that was traced
            self._has_moved = True
            for index, (_, ((first, read), *others)) in enumerate(self._sources):
                self._inputs[index] = tensor = read()
                if any(other() is not tensor for _, other in others):
                    return first
        if not thorough and self._writes_alone:
            # The tensors that its own graph gives have fitted once, and so always will.
            self._volatile = [x for x in self._volatile if not _is_tensors(x.value)]
            self._writes_alone = False
        for index, read in self._volatile_inputs:
            self._inputs[index] = read()
        if thorough or self._numbers_may_change:
            for name, read, value in self._guards:
                if read() != value:
                    return name
            self._host[: len(self._numbers)] = [read() for read in self._numbers]
            if not self._vector.is_cpu:  # MPS may read the source of a queued copy once it is freed
                self._vector.copy_(torch.tensor(self._host), non_blocking=not self._vector.is_mps)
        return None

    def has_new_zeros(self) -> bool:
        """Whether other numbers are 0 than ever before, so that other terms may count."""
        count = len(self._zeros)
        self._zeros.add((self._host == 0).tobytes())
        return len(self._zeros) > count

    def inputs(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        return [self._vector, *arguments, *self._inputs]

    def __call__(self, arguments: Sequence[Tensor]) -> Outputs:
        outputs = self.run(self.inputs(arguments))
        for write, value in [(slot.write, effect(outputs)) for slot, effect in self._effects]:
            write(value)  # type: ignore[misc]
        return dict(zip(self._keys, outputs, strict=False))

    def _pattern(self, slot: Slot, value: Any) -> object:
        """Equal for two values if one graph serves both."""
        if isinstance(value, Tensor):
            return layout(value), tensor_traits(value)
        if self._varies(slot, value):
            return type(value)
        if isinstance(value, ATOMS):
            return type(value), repr(value)
        if isinstance(value, tuple):
            return type(value), *(self._pattern(slot, x) for x in value)
        return contents(value) if isinstance(value, BAGS) else id(value)

    def _stand_in(self, slot: Slot, value: Any, read: Read, fakes: dict[int, Tensor]) -> Any:
        """What the slot holds while the function is traced."""
        if isinstance(value, Tensor):
            return fakes[id(value)]
        if self._varies(slot, value):
            return Symbol(self._tape, slot.name, read, read, value)
        if isinstance(value, types.BuiltinFunctionType) and value.__self__ is math:
            return lambda *args, **options: apply(
                functools.partial(value, **options) if options else value, *args
            )
        if isinstance(value, tuple):
            items = [
                self._stand_in(slot, x, item_reader(read, i), fakes) for i, x in enumerate(value)
            ]
            return value if all(map(operator.is_, items, value)) else _like(value, items)
        return value


def layout(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.is_contiguous() or tensor.stride(), tensor.dtype, tensor.device


def _like(example: Any, items: list[Any]) -> Any:
    return getattr(type(example), "_make", type(example))(items)


def _is_tensors(value: object) -> bool:
    return all(map(_is_tensors, value)) if isinstance(value, tuple) else isinstance(value, Tensor)


def _effect(slot: Slot, value: Any, outputs: list[Tensor]) -> _Effect:
    """How to get `value` after a real call. Its tensors are added to `outputs`."""
    if type(value) is Symbol:
        read = value.read
        return lambda _: read()
    if isinstance(value, Tensor):
        outputs.append(value)
        return operator.itemgetter(len(outputs) - 1)
    if isinstance(value, tuple):
        items = [_effect(slot, x, outputs) for x in value]
        example = _like(value, [0] * len(value))
        return lambda real: _like(example, [item(real) for item in items])
    if isinstance(value, ATOMS) or value is MISSING:
        return lambda _: value
    raise Untraceable(f"it stores a new {type(value).__name__} in {slot.name}")


def _drop_unused_inputs(graph: GraphModule, first: int) -> list[bool]:
    """Whether each input from `first` on was kept."""
    graph.graph.eliminate_dead_code()
    inputs = graph.graph.find_nodes(op="placeholder")[first:]
    kept = [bool(node.users) for node in inputs]
    for node in inputs:
        if not node.users:
            graph.graph.erase_node(node)
    return kept


def _lift_constants(graph: GraphModule) -> list[Tensor]:
    """Make the graph's constant tensors its last inputs, and return them."""
    constants = []
    for number, node in enumerate(graph.graph.find_nodes(op="get_attr")):
        constants.append(getattr(graph, node.target).detach())
        with graph.graph.inserting_after(graph.graph.find_nodes(op="placeholder")[-1]):
            given = graph.graph.placeholder(f"constant_{number}")
        node.replace_all_uses_with(given, propagate_meta=True)
        graph.graph.erase_node(node)
    for node in graph.graph.find_nodes(
        op="call_function", target=torch.ops.aten.lift_fresh_copy.default
    ):
        node.target = torch.ops.aten.clone.default
    return constants
