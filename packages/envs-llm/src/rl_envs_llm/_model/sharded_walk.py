"""A tree's passes through a sharded model."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rl_core import UsageError
from rl_envs_llm._model.backbone import Backbone
from rl_envs_llm._model.walk import Walk

if TYPE_CHECKING:
    from transformers import Cache


def walk_for(backbone: Backbone) -> type[Walk]:
    return ShardedWalk if backbone.shards else Walk


class ShardedWalk(Walk):
    """A walk in which no graph outlasts its pass, since the ranks agree on one pass at a time.

    The tree is first computed with no graph, and the caches at its forks are kept. The backward
    pass computes each pass again, from the leaves up, and hands on the gradient of its cache.
    """

    def __call__(self) -> Tensor:
        if not torch.is_grad_enabled():
            return super().forward()
        return _Deferred.apply(self, self._backbone, torch.zeros((), requires_grad=True))

    forward = __call__

    def first_walk(self) -> Tensor:
        """The wanted outputs, with no graph. It keeps the caches that `backward` needs."""
        outputs, path = [], list[int]()
        self._caches: dict[int, Cache] = {}
        self._parents: list[int] = []
        for number, each in enumerate(self._passes):
            path[each.level :] = [number]
            self._parents.append(path[-2] if each.level else -1)
            hidden, cache = self._run(each, self._caches.get(self._parents[-1]))
            outputs.append(hidden)
            if cache is not None:
                self._caches[number] = cache
        return torch.cat(outputs)

    def backward(self, gradient: Tensor) -> None:
        from rl_envs_llm._model import kv_cache

        assert self._backbone.shards is not None
        leaves = {
            number: kv_cache.read(cache).map(lambda x: x.detach().requires_grad_())
            for number, cache in self._caches.items()
        }
        for number, each in reversed([*enumerate(self._passes)]):
            with self._backbone.shards.learning() as pairs:
                parent, above = self._parents[number], None
                if parent >= 0:
                    above = kv_cache.holding(self._caches[parent], leaves[parent])
                hidden, cache = self._run(each, above)
                pairs.append((hidden, gradient[self._share(each)]))
                if cache is not None:
                    now, before = kv_cache.read(cache), leaves.pop(number)
                    both = zip(now.keys + now.states, before.keys + before.states, strict=True)
                    pairs += [(x, leaf.grad) for x, leaf in both if leaf.grad is not None]


class _Deferred(torch.autograd.Function):
    """Runs a walk's backward pass. Its input is a stand-in, since FSDP2 fills each `grad`."""

    @staticmethod
    def forward(ctx: Any, walk: ShardedWalk, backbone: Backbone, _: Tensor) -> Tensor:
        ctx.walk, ctx.backbone, ctx.version = walk, backbone, backbone.weights_version()
        return walk.first_walk()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        if ctx.version != ctx.backbone.weights_version():
            raise UsageError("the model's weights have changed since this forward pass")
        ctx.walk.backward(gradient)
        return None, None, None
