"""transformers' cache, in a form that can be forked, differentiated and written in place."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from transformers import cache_utils as stock

if TYPE_CHECKING:
    from transformers import Cache, PreTrainedConfig

_STATES = ("conv_states", "recurrent_states")
_FLAGS = ("is_conv_states_initialized", "is_recurrent_states_initialized", "has_previous_state")


class Past(NamedTuple):
    """What a cache holds.

    Attributes:
        keys: The keys and the values of each attention layer, `[rows, heads, length, size]`.
        states: Those of each recurrent or convolutional layer, `[rows, ...]`.
    """

    keys: list[Tensor]
    states: list[Tensor]

    def map(self, function: Callable[[Tensor], Tensor]) -> Past:
        return Past([*map(function, self.keys)], [*map(function, self.states)])


class _Attention(stock.DynamicLayer):  # type: ignore[misc]
    """A layer that keeps every token, since masks do any sliding; in `stores`, if it has any."""

    stores: list[Tensor] | None = None
    place: Tensor | None = None
    """Where in the stores the next token goes. All of them are then read, under a mask."""

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.stores is None:
            return super().update(keys, values, *args, **kwargs)
        if self.place is not None:
            pairs = zip(self.stores, (keys, values), strict=True)
            return tuple(store.index_copy_(2, self.place, new.to(store)) for store, new in pairs)
        start = self.get_seq_length()
        end = start + keys.shape[2]
        for store, new in zip(self.stores, (keys, values), strict=True):
            store[:, :, start:end] = new
        self.keys, self.values = (store[:, :, :end] for store in self.stores)
        return self.keys, self.values


class _Recurrent(stock.LinearAttentionLayer):  # type: ignore[misc]
    def update_recurrent_state(self, state: Tensor, state_idx: int = 0, **_: Any) -> Tensor:
        """Replace the state. The base class would overwrite one that autograd needs."""
        self.recurrent_states[state_idx] = state
        self.is_recurrent_states_initialized[state_idx] = True
        return state


class _Hybrid(_Recurrent, _Attention, stock.LinearAttentionAndFullAttentionLayer):  # type: ignore[misc]
    pass


_OURS = {
    stock.DynamicLayer: _Attention,
    stock.DynamicSlidingWindowLayer: _Attention,
    stock.LinearAttentionLayer: _Recurrent,
    stock.LinearAttentionAndFullAttentionLayer: _Hybrid,
    stock.LinearAttentionAndSlidingWindowAttentionLayer: _Hybrid,
    stock.DummyLayer: stock.DummyLayer,
}


def empty(config: PreTrainedConfig) -> Cache:
    cache = stock.DynamicCache(config=config)
    for number, layer in enumerate(cache.layers):
        if type(layer) not in _OURS:
            raise NotImplementedError(f"a cache with a {type(layer).__name__} cannot be forked")
        sizes = {name: x for name, x in vars(layer).items() if name == "number_of_states"}
        cache.layers[number] = _OURS[type(layer)](**sizes)
    return cache


def windows(config: PreTrainedConfig) -> dict[str, int | None] | None:
    """How far each type of layer looks back; or None, unless all are plain or sliding attention."""
    kinds, options = stock.get_layer_types_and_kwargs(config)
    found = {(x, y.get("sliding_window")) for x, y in zip(kinds, options, strict=True)}
    known = {*kinds} <= {"full_attention", "sliding_attention"} and len(found) == len({*kinds})
    return dict(found) if known else None


def read(cache: Cache) -> Past:
    past = Past([], [])
    for layer in cache.layers:
        if _has_keys(layer):
            past.keys.extend((layer.keys, layer.values))
        for name in _STATES:
            past.states.extend(x for x in getattr(layer, name, {}).values() if x is not None)
    return past


def holding(like: Cache, past: Past, length: int | None = None) -> Cache:
    """A new cache with the layers of `like`, which holds `past`. The model may write to its states.

    With a `length`, only so much of the keys is filled, and the model writes on into the rest.
    """
    cache, keys, states = copy.copy(like), iter(past.keys), iter(past.states)
    cache.layers = [copy.copy(layer) for layer in like.layers]
    for layer in cache.layers:
        if _has_keys(layer):
            stores = [next(keys), next(keys)]
            layer.keys, layer.values = (store[:, :, :length] for store in stores)
            layer.stores = None if length is None else stores
            # transformers then builds its mask, and does not wait for a device to see if it must.
            layer.is_compileable = length is not None and not stores[0].is_cpu
        if isinstance(layer, _Recurrent):
            for name in _STATES:
                held = getattr(layer, name)
                setattr(layer, name, {i: x if x is None else next(states) for i, x in held.items()})
            for name in _FLAGS:
                setattr(layer, name, dict(getattr(layer, name)))
            count = layer.cumulative_length_linear
            layer.cumulative_length_linear = (
                count.clone() if length is None else torch.full_like(count, length)
            )
    return cache


def writing_at(like: Cache, keys: list[Tensor], place: Tensor) -> Cache:
    """A cache whose shapes never change. The model writes one token into `keys`, at `place`."""
    cache = holding(like, Past(keys, []), keys[0].shape[2] - 1)
    for layer in filter(_has_keys, cache.layers):
        layer.place = place
    return cache


def fork(cache: Cache, rows: int | None = None) -> Cache:
    """A copy that can be continued on its own, with its one row repeated to so many `rows`."""
    past = read(cache).map(lambda x: x.expand(rows or len(x), *x.shape[1:]))
    return holding(cache, past._replace(states=[x.clone() for x in past.states]))


def _has_keys(layer: object) -> bool:
    return isinstance(layer, _Attention) and layer.is_initialized
