"""Activation checkpointing with a cache. transformers' own drops that, and needs dropout on."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from rl_envs_llm._model.backbone import replacing_forward

if TYPE_CHECKING:
    from transformers import Cache

_CACHE = object()  # stands for the cache among a layer's arguments, which the graph keeps


def layers(model: nn.Module) -> list[nn.Module]:
    from transformers import GradientCheckpointingLayer

    return [x for x in model.modules() if isinstance(x, GradientCheckpointingLayer)]


@contextlib.contextmanager
def recomputing_layers(model: nn.Module, cache: Cache | None) -> Iterator[None]:
    """In one forward pass, each layer keeps only its input, and runs again in the backward pass.

    It then gets a copy of the cache as that was before the pass, since it has written to the real
    one.
    """
    from rl_envs_llm._model import kv_cache

    before = None if cache is None else kv_cache.fork(cache)
    with contextlib.ExitStack() as stack:
        for layer in layers(model):
            forward = functools.partial(_checkpointed, layer.forward, cache, before)
            stack.enter_context(replacing_forward(layer, forward))
        yield


def _checkpointed(
    forward: Callable[..., Any],
    cache: Cache | None,
    before: Cache | None,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    from rl_envs_llm._model import kv_cache

    if cache is not None:
        args, kwargs = _replaced(args, kwargs, cache, _CACHE)
    unused = [cache]

    def run(*args: Any) -> Any:
        own = unused.pop() if unused else None if before is None else kv_cache.fork(before)
        args, named = _replaced(args, kwargs, _CACHE, own)
        return forward(*args, **named)

    return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False)


def _replaced(
    args: tuple[Any, ...], kwargs: dict[str, Any], old: object, new: object
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return (
        tuple(new if x is old else x for x in args),
        {key: new if x is old else x for key, x in kwargs.items()},
    )
