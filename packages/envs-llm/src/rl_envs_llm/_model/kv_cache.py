"""A layer of transformers' cache that has room for the tokens to come."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor
from transformers.cache_utils import DynamicLayer

if TYPE_CHECKING:
    from transformers import Cache


class RoomyLayer(DynamicLayer):  # type: ignore[misc]
    """Writes new keys and values in place, where its base class copies all the old ones.

    Args:
        stores: The keys and the values, `[rows, heads, capacity, size]`.
        length: How much of the capacity is filled.
    """

    def __init__(self, stores: list[Tensor], length: int) -> None:
        super().__init__()
        self.stores, self.device, self.is_initialized = stores, stores[0].device, True
        # transformers then builds its mask, rather than wait for a device to see if it needs one.
        self.is_compileable = not stores[0].is_cpu
        self._show(length)

    def _show(self, length: int) -> None:
        self.length = length
        self.keys, self.values = (store[:, :, :length] for store in self.stores)

    def update(
        self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        end = self.length + keys.shape[2]
        for store, new in zip(self.stores, (keys, values), strict=True):
            store[:, :, self.length : end] = new
        self._show(end)
        return self.keys, self.values

    def reorder_cache(self, rows: Tensor) -> None:
        self.stores = [spread(x, rows, self.stores[0].shape[2]) for x in (self.keys, self.values)]
        self._show(self.length)


def spread(filled: Tensor, rows: Tensor, capacity: int) -> Tensor:
    """A store that starts with these rows of `filled`."""
    store = filled.new_empty(len(rows), filled.shape[1], capacity, filled.shape[3])
    store[:, :, : filled.shape[2]] = filled[rows]
    return store


def expand(cache: Cache, rows: Tensor, room: int) -> None:
    """Give `cache` these rows of itself, and room for so many more tokens."""
    for number, layer in enumerate(cache.layers):
        if type(layer) is DynamicLayer and layer.get_seq_length():
            length = layer.get_seq_length()
            stores = [spread(x, rows, length + room) for x in (layer.keys, layer.values)]
            cache.layers[number] = RoomyLayer(stores, length)
        else:  # a sliding window, or a recurrent state
            layer.reorder_cache(rows)
