"""Action masks, from the forms that envs give them in to the one that policies read."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rl_core._errors import UsageError
from rl_core._specs import Bounded, Categorical, Composite, Spec
from rl_core.convert._values import Shape, as_numbers, by_name, exact, same_but_for_ones, split


class ActionMasks:
    """Converts masks for one agent's `action_spec`, which has no batch axes.

    Ours have a last axis with a flag for each choice, padded with false where an element of the
    action has fewer choices than another. An env's may also be flat, with or without the padding,
    or a tuple with a part for each element. A composite action's is a mapping or a tuple of its
    parts' masks. None allows every choice, and is the only mask for numbers from a range.

    Attributes:
        spec: One agent's mask, or None if the action has no choices.
    """

    def __init__(self, action_spec: Spec) -> None:
        self.spec: Spec | None = None
        self._parts: dict[str, ActionMasks] = {}
        if isinstance(action_spec, Composite):
            self._parts = {key: ActionMasks(part) for key, part in action_spec.items()}
            specs = {key: part.spec for key, part in self._parts.items() if part.spec is not None}
            self.spec = Composite(specs) if specs else None
        elif isinstance(action_spec, Categorical):
            counts = torch.as_tensor(action_spec.n).expand(action_spec.shape).numpy(force=True)
            self._valid = np.arange(counts.max()) < counts[..., None]
            self.spec = Bounded(False, True, self._valid.shape, dtype=torch.bool)

    def to_array(self, mask: object, name: str, *, batch: Shape = ()) -> Any:
        """`mask` as a new array of flags, or a dict of them for a composite action.

        Args:
            mask: Booleans, or ones and zeros.
            name: What messages call it.
            batch: The axes that come first in each array. A list may hold a mask for each row.
        """
        if batch and isinstance(mask, list) and len(mask) == batch[0]:
            block = None if self._parts else as_numbers(mask)
            if block is None:
                return _stack([self.to_array(row, name, batch=batch[1:]) for row in mask])
            mask = block
        if self._parts:
            given = {} if mask is None else by_name(mask, name)
            if unknown := sorted(given.keys() - self._parts.keys()):
                raise UsageError(
                    f"{name} has the parts {unknown}, and the action has {list(self._parts)}"
                )
            masks = {
                key: part.to_array(given.get(key), f"{name}.{key}", batch=batch)
                for key, part in self._parts.items()
            }
            return {key: x for key, x in masks.items() if x is not None} or None
        if self.spec is not None:
            return _padded(mask, self._valid, batch, name)
        if mask is not None:
            raise UsageError(f"{name} cannot be kept to, since that action is not a choice")
        return None


def _padded(mask: object, valid: NDArray[np.bool_], batch: Shape, name: str) -> NDArray[np.bool_]:
    """`mask` in the shape `[*batch, *valid.shape]`. `valid` is false for the padding."""
    shape = (*batch, *valid.shape)
    if mask is None:
        return np.broadcast_to(valid, shape).copy()
    if valid.ndim > 1 and isinstance(mask, tuple | list | Mapping):
        for each in (valid, valid.reshape(-1, valid.shape[-1])):  # nested as the action is, or not
            if len(mask) == len(each):
                parts = split(mask, [str(index) for index in range(len(each))], name)
                masks = [_padded(parts[str(i)], x, batch, name) for i, x in enumerate(each)]
                return np.stack(masks, len(batch)).reshape(shape)
    array = as_numbers(mask)
    if array is None:
        return exact(mask, np.dtype(bool), batch, valid.shape, name) & valid
    flags = exact(array, np.dtype(bool), (), array.shape, name)
    if flags.shape == shape:
        return flags & valid
    if any(same_but_for_ones(flags.shape, x) for x in (shape, (*batch, valid.size))):
        return flags.reshape(shape) & valid
    choices = int(np.count_nonzero(valid))
    if not same_but_for_ones(flags.shape, (*batch, choices)):
        found = flags.shape[len(batch) :] if flags.shape[: len(batch)] == batch else flags.shape
        raise UsageError(f"{name} has shape {[*found]} for {valid.sum(-1).tolist()} choices")
    padded = np.zeros(shape, bool)
    padded[..., valid] = flags.reshape(*batch, choices)
    return padded


def _stack(rows: list[Any]) -> Any:
    if isinstance(rows[0], dict):
        return {key: _stack([row[key] for row in rows]) for key in rows[0]}
    return None if rows[0] is None else np.array(rows)
