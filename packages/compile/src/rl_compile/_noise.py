"""Drawing a graph's random numbers ahead of it, so that its replays need nothing of Python.

They come from torch's generator in the eager order, and so are the eager numbers.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule

_aten = torch.ops.aten
_IN_PLACE = {
    _aten.uniform_.default: "uniform_",
    _aten.normal_.default: "normal_",
    _aten.exponential_.default: "exponential_",
    _aten.bernoulli_.float: "bernoulli_",
}
_FACTORIES = {
    **dict.fromkeys([_aten.rand.default, _aten.rand_like.default], "uniform_"),
    **dict.fromkeys([_aten.randn.default, _aten.randn_like.default], "normal_"),
    _aten.randperm.default: "randperm",
}
_MOST_NUMBERS = 2**20  # that are drawn ahead


class Draw(NamedTuple):
    """A method that fills a tensor of this form."""

    method: str
    args: tuple[float, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype

    def filler(self, tensor: Tensor) -> Callable[[], object]:
        if self.method == "randperm":  # which has no form in place
            return functools.partial(torch.randperm, tensor.numel(), out=tensor.view(-1))
        return functools.partial(getattr(tensor, self.method), *self.args)


def take_out(graph: GraphModule) -> list[Draw]:
    """Make the graph's draws its last inputs, unless one of them cannot be made ahead."""
    seeded = torch.Tag.nondeterministic_seeded
    nodes = [x for x in graph.graph.nodes if seeded in getattr(x.target, "tags", ())]
    draws = []
    for node in nodes:
        method, value = (_IN_PLACE | _FACTORIES).get(node.target), node.meta["val"]
        if not (method and value.is_cpu and value.is_contiguous()) or node.kwargs.get("generator"):
            return []
        args = node.args[1:] if node.target in _IN_PLACE else ()
        draws.append(Draw(method, args, tuple(value.shape), value.dtype))
    for number, node in enumerate(nodes):
        with graph.graph.inserting_after(graph.graph.find_nodes(op="placeholder")[-1]):
            noise = graph.graph.placeholder(f"noise_{number}")
        if node.target in _IN_PLACE:
            node.target, node.args = _aten.copy_.default, (node.args[0], noise)
        else:
            node.target, node.args = _aten.clone.default, (noise,)
        node.kwargs = {}
    graph.recompile()
    return draws


class Noise:
    """Each draw's numbers for several replays: `tables[draw][replay]`."""

    def __init__(self, draws: Sequence[Draw]) -> None:
        sizes = [torch.Size(x.shape).numel() for x in draws]
        self.capacity = min(max(_MOST_NUMBERS // max(sum(sizes), 1), 1), 256) if draws else 2**31
        self._whole: Tensor | None = None
        self.tables = [
            torch.empty(self.capacity, size, dtype=x.dtype)
            for x, size in zip(draws, sizes, strict=True)
        ]
        self._draws, alike = draws, len({x._replace(shape=()) for x in draws}) == 1
        self._fillers: list[list[Callable[[], object]]] = []
        if alike and self.capacity > 16:
            self._try_one_draw(sizes)

    def draw(self, times: int) -> None:
        if self._whole is not None and times > 1:
            self._draws[0].filler(self._whole[:times])()
            return
        for time in range(len(self._fillers), times if self._draws else 0):
            pairs = zip(self._draws, self.tables, strict=True)
            self._fillers.append([draw.filler(table[time]) for draw, table in pairs])
        for fillers in self._fillers[:times]:
            for fill in fillers:
                fill()

    def _try_one_draw(self, sizes: list[int]) -> None:
        """For some methods and sizes, one large draw gives the numbers of many small ones.

        Normals are drawn in another way from 16 up, so the trial has more.
        """
        whole: Any = torch.empty(self.capacity, sum(sizes), dtype=self._draws[0].dtype)
        self.tables, outcomes = list(whole.split(sizes, 1)), []
        for self._whole in (None, whole):
            with torch.random.fork_rng([]):
                self.draw(17)
                outcomes.append([whole[:17].clone(), torch.get_rng_state()])
        self._whole = whole if all(map(torch.equal, *outcomes)) else None
