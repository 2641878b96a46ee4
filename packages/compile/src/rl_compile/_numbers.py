"""Splitting a captured graph into its arithmetic on Python's numbers, and its tensor operations.

Dynamo takes a float for a constant until it changes, and for a symbol from then on. Either way it
becomes an input here, wherever a tensor can stand in for it. So the same machine code serves all
values, and a resumed run rounds as the first one did.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from rl_compile import _torch
from rl_compile._errors import READS_A_VALUE, Uncompilable, place

_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)
_DIVISIONS = {"truediv", "itruediv", "div", "true_divide"}
_TAKE_TENSORS = {
    *_DIVISIONS,
    *("add", "sub", "mul", "iadd", "isub", "imul", "mod", "floordiv", "lerp", "pow"),
    *("lt", "le", "gt", "ge", "eq", "ne", "and", "or"),
    *("clamp", "clip", "clamp_min", "clamp_max", "where", "masked_fill", "fill"),
}
_KEYWORDS = {"min", "max", "other", "weight"}
_FACTORIES = {"tensor", "as_tensor", "scalar_tensor", "new_tensor", "full", "full_like", "new_full"}
_REBINDING = {"set_", "shallow_copy_data_"}  # after which a tensor has other memory
Kind = tuple[torch.dtype, torch.device]


class Split:
    """The two graphs.

    Attributes:
        host: Maps the captured graph's inputs to three lists: the numbers that are now inputs, in
            the order of `kinds`; those that the code must be made for; and its own outputs.
        tensors: Takes the inputs at `tensor_places`, a vector for each of `kinds`, and then those
            numbers that the code is made for. It gives the outputs that `from_host` does not mark.
        strided: For each of those inputs that is not contiguous, whether Dynamo saw it change.
        kinds: How many numbers each vector has.
        fixed_in: For each number that the code must be made for, a node that takes it.
    """

    def __init__(self, captured: GraphModule) -> None:
        nodes = list(captured.graph.nodes)
        inputs = [x for x in nodes if x.op == "placeholder"]
        self._on_host: set[Node] = set()
        for node in nodes[:-1]:
            if getattr(node.target, "__name__", node.target) in _REBINDING:
                raise Uncompilable("it assigns to .data" + place(node))
            if not _torch.is_known_at_capture(_example(node)):
                raise Uncompilable(READS_A_VALUE + place(node))
            if self._is_of_numbers(node):
                self._on_host.add(node)
        self.tensor_places = [i for i, x in enumerate(inputs) if x not in self._on_host]
        self.number_places = [i for i, x in enumerate(inputs) if x in self._on_host]
        examples = (_example(inputs[index]) for index in self.tensor_places)
        self.strided = {
            index: _torch.version(x) > 0
            for index, x in enumerate(examples)
            if not x.is_contiguous()
        }
        outputs = list(nodes[-1].args[0])
        self.from_host = [x in self._on_host for x in outputs]

        self._graph = graph = Graph()
        self._copies = {x: graph.placeholder(f"x{i}") for i, x in enumerate(inputs)}
        self._vectors: dict[Kind, tuple[Node, list[Any]]] = {}
        self._fixed: dict[Node, Node] = {}
        self.fixed_in: list[Node] = []
        self._end_of_inputs = graph.call_function(operator.truth, (0,))
        for node in nodes[len(inputs) : -1]:
            if node not in self._on_host:
                self._copies[node] = self._copy(node)
        graph.output([self._copies[x] for x in outputs if x not in self._on_host])
        for node in (*(vector for vector, _ in self._vectors.values()), *self._fixed.values()):
            self._end_of_inputs.prepend(node)
        for node in (self._end_of_inputs, *(self._copies[inputs[i]] for i in self.number_places)):
            graph.erase_node(node)
        self.tensors = GraphModule(captured, graph)
        self.kinds = {kind: len(numbers) for kind, (_, numbers) in self._vectors.items()}

        host, copies = Graph(), dict[Node, Node]()
        for node in (x for x in nodes if x in self._on_host or x.op == "placeholder"):
            copies[node] = host.node_copy(node, copies.__getitem__)
        variable = [x for _, numbers in self._vectors.values() for x in numbers]
        results = variable, [*self._fixed], [x for x in outputs if x in self._on_host]
        host.output(torch.fx.map_arg(results, copies.__getitem__))
        self.host: Callable[..., Any] = GraphModule({}, host).forward

    def _is_of_numbers(self, node: Node) -> bool:
        """Dynamo passes a float in and out as a tensor, and reads that with `item`."""
        value = _example(node)
        if node.op == "placeholder":
            reads = [
                x.target == "item" and _torch.is_known_at_capture(_example(x)) for x in node.users
            ]
            return isinstance(value, _NUMBERS) or (bool(reads) and all(reads))
        given = node.all_input_nodes
        is_output = node.target is torch.scalar_tensor and all(x.op == "output" for x in node.users)
        from_numbers = bool(given) and self._on_host.issuperset(given)
        return from_numbers and (isinstance(value, _NUMBERS) or is_output)

    def _copy(self, node: Node) -> Node:
        result = _example(node)
        name = getattr(node.target, "__name__", str(node.target)).strip("_")
        symbols = [x for x in node.all_input_nodes if x in self._on_host]
        fill = node.args[-1] if name in _FACTORIES and node.args else None
        if isinstance(result, Tensor) and (
            symbols == [fill] or (type(fill) is float and not symbols)
        ):
            number = self._input(fill, (result.dtype, result.device))
            filled = self._graph.call_method("expand", (number, [*map(int, result.shape)]))
            return self._graph.call_method("clone", (filled,))
        kind = _kind_of_operands(node, name) if name in _TAKE_TENSORS else None
        numbers = [x for x in _operands(node, name) if type(x) in (int, float) or x in symbols]
        varies = symbols or name in _DIVISIONS or any(type(x) is float for x in numbers)

        def copied(value: Any, is_operand: bool) -> Any:
            if kind and varies and is_operand and any(value is x for x in numbers):
                return self._input(value, kind)
            return torch.fx.map_arg(value, lambda x: self._argument(x, node))

        args = tuple(copied(x, name != "pow" or not i) for i, x in enumerate(node.args))
        kwargs = {key: copied(x, key in _KEYWORDS) for key, x in node.kwargs.items()}
        return self._graph.create_node(node.op, node.target, args, kwargs)

    def _input(self, number: Any, kind: Kind) -> Node:
        if kind not in self._vectors:
            self._vectors[kind] = self._graph.placeholder(f"vector{len(self._vectors)}"), []
        vector, numbers = self._vectors[kind]
        numbers.append(number)
        return self._graph.call_function(operator.getitem, (vector, len(numbers) - 1))

    def _argument(self, given: Node, user: Node) -> Node:
        if given not in self._on_host:
            return self._copies[given]
        if given not in self._fixed:
            self._fixed[given] = self._graph.placeholder(f"fixed{len(self._fixed)}")
            self.fixed_in.append(user)
        return self._fixed[given]


def _example(node: Node) -> Any:
    return node.meta.get("example_value")


def _operands(node: Node, name: str) -> list[Any]:
    """An exponent is left as it is, since a constant one is far cheaper."""
    keywords = (x for key, x in node.kwargs.items() if key in _KEYWORDS)
    return [*node.args[: 1 if name == "pow" else None], *keywords]


def _kind_of_operands(node: Node, name: str) -> Kind | None:
    """That of a tensor which gives the same result as a number; None if there is none."""
    result = _example(node)
    if not isinstance(result, Tensor):
        return None
    dtype = result.dtype
    if dtype is torch.bool:
        given = [_example(x) if isinstance(x, Node) else x for x in _operands(node, name)]
        dtype = next(x.dtype for x in given if isinstance(x, Tensor))
        if not dtype.is_floating_point and any(
            isinstance(x, float | torch.SymFloat) for x in given
        ):
            dtype = torch.get_default_dtype()
    exact = (torch.float32, torch.float64, torch.int64, torch.bool)
    return (dtype, result.device) if dtype in exact else None
