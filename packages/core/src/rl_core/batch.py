"""The rules of the data layout, for whatever reads a batch: losses, learners and hooks."""

import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor

from rl_core._errors import UsageError

__all__ = ["MASK_KEYS", "SHARED_KEYS", "blank", "real_steps", "team_view", "to_device"]

MASK_KEYS = (("mask",), ("collector", "mask"))
"""The entries that `real_steps` reads. The second is TorchRL's mark of padding."""
SHARED_KEYS = ("state", "others")
"""The entries of a team's view that its networks may read, and that have no axis of its agents."""
_Entry = TypeVar("_Entry")
_MOST_PACKED = 2**24  # bytes; a larger entry is worth a copy of its own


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
    is false for an agent that is absent, and for all agents in a step that is not real. The other
    teams' entries are under `others`, by team.

    Args:
        batch: Steps with `next` filled.
        team: The team's name; or `()`, the one group of a single-agent env.
        groups: The env's teams. An entry with an `observation` or an `action` counts as one too.
    """
    if not team:
        return batch.copy()

    def lift(td: TensorDictBase) -> TensorDict:
        shared: dict[Any, Any] = {key: x for key, x in td.items() if key not in (team, "next")}
        teams = [key for key, x in shared.items() if key in groups or _is_team(key, x)]
        if teams:
            shared["others"] = TensorDict({key: shared.pop(key) for key in teams}, td.batch_size)
        return TensorDict({**shared, **dict(td[team].items())}, td.batch_size)

    view = lift(batch).set("next", lift(batch["next"]))
    if "mask" in batch:
        real = batch["mask"].unsqueeze(-2).expand_as(view["next", "reward"])
        view["mask"] = real & batch[team]["mask"] if "mask" in batch[team] else real
    return view


def _is_team(key: str, entry: Any) -> bool:
    nested = key != "state" and isinstance(entry, TensorDictBase)
    return nested and ("observation" in entry or "action" in entry)


def to_device(value: _Entry, device: torch.device | str) -> _Entry:
    """A tensor or TensorDict on `device`, for data that needs no gradient.

    Prefer it to `TensorDict.to`, which copies each entry apart and does not always wait for the
    copies. This packs the entries into one copy, which is complete when it returns. Float64
    becomes float32 on a device that lacks it, as Apple's MPS does.
    """
    device = torch.empty(0, device=device).device  # "cuda" becomes "cuda:0"
    if not isinstance(value, TensorDictBase):
        return _moved([value], device)[0]
    tensors: list[Tensor] = []
    value.apply(tensors.append, filter_empty=True)  # in the order that they are asked for below
    moved = iter(_moved(tensors, device))
    return value.apply(lambda _: next(moved), device=device, filter_empty=False)  # type: ignore[return-value]


def _moved(tensors: list[Any], device: torch.device) -> list[Any]:
    tensors = [
        x.float() if x.dtype is torch.float64 and not _has_float64(device) else x for x in tensors
    ]
    packs: dict[torch.device, list[int]] = {}
    for index, x in enumerate(tensors):
        if x.device != device and 0 < x.nbytes <= _MOST_PACKED:
            packs.setdefault(x.device, []).append(index)
    for pack in (x for x in packs.values() if len(x) > 1):
        parts = [_bytes(tensors[index]) for index in pack]
        arrived = torch.cat(parts).to(device).split([len(x) for x in parts])
        for index, part in zip(pack, arrived, strict=True):
            # Cloned, it is aligned, and torch.save does not find one storage under several dtypes.
            tensors[index] = part.clone().view(tensors[index].dtype).view(tensors[index].shape)
    return [x.to(device) for x in tensors]


def _bytes(x: Tensor) -> Tensor:
    return x.detach().contiguous().as_strided([x.numel()], [1]).view(torch.uint8)


@functools.cache
def _has_float64(device: torch.device) -> bool:
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True
