"""Computing a tree depth first, forward and backward, with each node once."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from rl_core.distributed import local_part
from rl_envs_llm._model import checkpointing, packing
from rl_envs_llm._model.backbone import Backbone, Ints, Sharing
from rl_envs_llm._model.tree import Pass, Tree

if TYPE_CHECKING:
    from transformers import Cache


class Walk:
    """A tree's passes. Each starts from the cache of the one above, which stays in the graph.

    So the gradients of all that continues a prefix are summed in its keys and values, and the
    backward pass crosses it once.

    Args:
        backbone: The model.
        tree: What to compute.
        wanted: The nodes whose output is needed, in order.
        sharing: How the model can take a tree.
        budget: The most tokens to hold activations for. A larger tree is computed with no graph,
            and then again during the backward pass, which frees each subtree before the next.
        with_routes: Give each node's route through the experts, after its output.
    """

    def __init__(
        self,
        backbone: Backbone,
        tree: Tree,
        wanted: Ints,
        sharing: Sharing,
        budget: int | None,
        with_routes: bool = False,
    ) -> None:
        self._backbone, self._tree, self._wanted = backbone, tree, wanted
        self._budget, self._with_routes = budget or math.inf, with_routes
        size = packing.packed_size(backbone) if sharing == "packed" else None
        self._passes = list(tree.passes(self._budget, size))

    def __call__(self) -> Tensor:
        """The `[wanted, size]` inputs of the head."""
        held = sum(len(x.rows) * max(map(len, x.rows)) for x in self._passes)
        weights = [x for x in self._backbone.model.parameters() if x.requires_grad]
        if torch.is_grad_enabled() and weights and held > self._budget and self._passes[1:]:
            return _Recomputed.apply(self, *weights)
        return self.forward()

    def forward(self) -> Tensor:
        outputs, above = [], list[Any]()
        with self._embedding_once(lambda table: table):
            for each in self._passes:
                del above[each.level :]
                hidden, cache = self._run(each, above[-1] if above else None)
                outputs += [hidden] if len(hidden) else []  # else its last layer has no gradient
                above.append(cache)
        return torch.cat(outputs)

    def backward(self, gradient: Tensor) -> None:
        """Add to the weights' `grad`, holding the graphs of one path of passes at a time."""
        path, embeddings = list[_Pending](), _Pending()
        with self._embedding_once(embeddings.cut):
            for each in self._passes:
                while path[each.level :]:
                    path.pop().backward()
                hidden, cache = self._run(each, path[-1].cache if path else None)
                path.append(_Pending([(hidden, gradient[self._share(each)])], cache))
        for pending in reversed([embeddings, *path]):
            pending.backward()

    @contextlib.contextmanager
    def _embedding_once(self, use: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """Embed the tree's tokens once, or each pass would make a gradient of the whole table."""
        embedding = self._backbone.model.get_input_embeddings()
        if not (self._passes[1:] and torch.is_grad_enabled() and embedding.weight.requires_grad):
            yield
            return
        (known,) = self._backbone.upload(np.unique(self._tree.tokens))
        table = use(embedding(known[None])[0])
        with embedding.register_forward_hook(
            lambda _, tokens, __: table[torch.searchsorted(known, tokens[0].contiguous())]
        ):
            yield

    def _share(self, each: Pass) -> slice:
        """Which of the wanted nodes are in a pass."""
        return slice(*np.searchsorted(self._wanted, [each.rows[0].start, each.rows[-1].stop]))

    def _run(self, each: Pass, above: Cache | None) -> tuple[Tensor, Cache | None]:
        """The output of a pass's wanted nodes; and if others continue it, its cache."""
        from rl_envs_llm._model import kv_cache

        backbone, tree, first = self._backbone, self._tree, each.rows[0]
        cache = None
        context: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        if above is not None:
            cache = kv_cache.fork(above, len(each.rows))
        elif each.continued:
            cache = kv_cache.empty(backbone.config)
        if above is not None and kv_cache.read(above).states and max(map(len, each.rows)) == 1:
            context = _saving_copies(backbone)
        elif backbone.checkpoints and torch.is_grad_enabled():
            context = checkpointing.recomputing_layers(backbone.model, cache)
        with context:
            if tree.run_end(first.start) < first.stop:
                hidden = packing.run_packed(
                    backbone, tree, np.asarray(first), cache, self._with_routes
                )
            else:
                hidden = packing.run_rows(backbone, tree, each.rows, cache, self._with_routes)
        (index,) = backbone.upload(self._wanted[self._share(each)] - first.start)
        return hidden[index], cache if each.continued else None


def _saving_copies(backbone: Backbone) -> torch.autograd.graph.saved_tensors_hooks:
    """Have autograd save copies, since on one token Mamba overwrites a state that it needs."""
    weights = {local_part(x).untyped_storage().data_ptr() for x in backbone.model.parameters()}

    def pack(x: Tensor) -> Tensor:
        return x.detach() if x.untyped_storage().data_ptr() in weights else x.detach().clone()

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x)


class _Pending:
    """A graph whose backward pass waits for later ones, which get tensors that are cut from it."""

    def __init__(
        self, known: Sequence[tuple[Tensor, Tensor]] = (), cache: Cache | None = None
    ) -> None:
        from rl_envs_llm._model import kv_cache

        self._known, self._cuts, self.cache = known, list[tuple[Tensor, Tensor]](), cache
        if cache is not None:
            self.cache = kv_cache.holding(cache, kv_cache.read(cache).map(self.cut))

    def cut(self, x: Tensor) -> Tensor:
        self._cuts.append((x, x.detach().requires_grad_(x.requires_grad)))
        return self._cuts[-1][1]

    def backward(self) -> None:
        pairs = [*self._known, *((x, leaf.grad) for x, leaf in self._cuts)]
        live = [(x, grad) for x, grad in pairs if x.requires_grad and grad is not None and len(x)]
        torch.autograd.backward([x for x, _ in live], [grad for _, grad in live])


class _Recomputed(torch.autograd.Function):
    """Computes a walk with no graph, and again in the backward pass."""

    @staticmethod
    def forward(ctx: Any, walk: Walk, *weights: Tensor) -> Tensor:
        ctx.walk, ctx.weights, ctx.precision = walk, weights, contextlib.nullcontext
        ctx.save_for_backward(*weights)
        if torch.is_autocast_enabled(device := weights[0].device.type):
            dtype = torch.get_autocast_dtype(device)
            ctx.precision = functools.partial(torch.autocast, device, dtype)
        return walk.forward()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # torch refuses here if a weight has changed since
        with _grads_set_aside(ctx.weights), torch.enable_grad(), ctx.precision():
            ctx.walk.backward(gradient)
            return None, *(x.grad for x in ctx.weights)


@contextlib.contextmanager
def _grads_set_aside(weights: tuple[Tensor, ...]) -> Iterator[None]:
    """Empty each `grad` for a while, so that the passes add up there with no second copy."""
    earlier = [x.grad for x in weights]
    for weight in weights:
        weight.grad = None
    try:
        yield
    finally:
        for weight, grad in zip(weights, earlier, strict=True):
            weight.grad = grad
