"""The rules of the data layout, for whatever reads a batch: losses, learners and hooks."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor

from rl_core._errors import UsageError

__all__ = ["MASK_KEYS", "blank", "real_steps", "team_view"]

MASK_KEYS = (("mask",), ("collector", "mask"))
"""The entries that `real_steps` reads. The second is TorchRL's mark of padding."""
_Entry = TypeVar("_Entry")


def real_steps(
    td: TensorDictBase, shape: Sequence[int] | None = None, *, key: NestedKey = "mask"
) -> Tensor | None:
    """Which steps are real, as booleans; or None if `td` has no mask, so that all are.

    A step is real unless `mask` or `collector.mask` is false for it. The result has the shape of
    `mask` without its last axis: the batch's, followed by any axis of agents or tokens.

    Args:
        td: A batch, or one team's view of a batch.
        shape: The shape that the result must have. Any other `mask` is refused.
        key: Where the mask is, if not in `mask`. Such an entry must exist.
    """
    real = None
    if key in td:
        real = td[key]
        if shape is not None:
            _check_shape(key, real, (*shape, 1))
        real = (real.squeeze(-1) if real.ndim > td.ndim else real).bool()
    elif key != "mask":
        raise UsageError(f"the batch has no entry {key!r}")
    if "collector" not in td or "mask" not in td["collector"]:
        return real
    padding = td["collector"]["mask"].bool()
    if shape is None:
        shape = td.batch_size if real is None else real.shape
    else:
        _check_shape("collector.mask", padding, td.batch_size)
    padding = _with_axes(padding.reshape(td.batch_size), len(shape)).expand(shape)
    return padding if real is None else real & padding


def _check_shape(key: NestedKey, value: Tensor, shape: Sequence[int]) -> None:
    if value.shape != shape:
        raise UsageError(f"{key!r} has shape {list(value.shape)}, expected {list(shape)}")


def _with_axes(mask: Tensor, ndim: int) -> Tensor:
    return mask if mask.ndim == ndim else mask.reshape(*mask.shape, *[1] * (ndim - mask.ndim))


def blank(value: _Entry, real: Tensor, fill: int = 0) -> _Entry:
    """A tensor or TensorDict with `fill` in the steps that are not real; true, if it is boolean.

    Use it on a network's inputs: a NaN there reaches the gradients even if its output is dropped.
    Entries whose shape does not start with that of `real` are left as they are.
    """
    if isinstance(value, TensorDictBase):
        return value.apply(lambda leaf: blank(leaf, real, fill))  # type: ignore[return-value]
    if not isinstance(value, Tensor) or value.shape[: real.ndim] != real.shape:
        return value
    filler = True if value.dtype == torch.bool else fill
    return value.where(_with_axes(real, value.ndim), filler)  # type: ignore[return-value]


def team_view(
    batch: TensorDictBase, team: str | tuple[()], groups: Sequence[str | tuple[()]]
) -> TensorDictBase:
    """One team's entries at the root, beside the shared ones such as `state`. No tensor is copied.

    The view keeps the batch's own batch size, so that a step's agents stay together. Its `mask`
    is false for an agent that is absent, and for all agents in a step that is not real.

    Args:
        batch: Steps with `next` filled.
        team: The team's name; or `()`, the one group of a single-agent env.
        groups: The env's teams. The other teams' entries are left out.
    """
    if not team:
        return batch.copy()

    def lift(td: TensorDictBase) -> TensorDict:
        shared = {key: value for key, value in td.items() if key not in groups and key != "next"}
        return TensorDict({**shared, **dict(td[team].items())}, td.batch_size)

    view = lift(batch).set("next", lift(batch["next"]))
    if "mask" in batch:
        real = batch["mask"].unsqueeze(-2).expand_as(view["next", "reward"])
        view["mask"] = real & batch[team]["mask"] if "mask" in batch[team] else real
    return view
