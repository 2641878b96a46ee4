"""How losses and estimators read a batch: by remappable keys, with shapes checked, under a mask."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Self

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn

from rl_core import UsageError, did_you_mean
from rl_core.batch import SHARED_KEYS, blank, real_steps

KeyMap = Mapping[str, str | tuple[str, ...]]


@dataclasses.dataclass(frozen=True)
class Keys:
    """Where each entry is. `reward`, `done` and `terminated` are looked up under `next`.

    For an action in several parts, `action` and `sample_log_prob` may be lists of keys.
    """

    action: Any = "action"
    sample_log_prob: NestedKey | list[NestedKey] = "action_log_prob"
    proximal_log_prob: NestedKey = "proximal_log_prob"
    ref_log_prob: NestedKey = "ref_log_prob"
    advantage: NestedKey = "advantage"
    value: NestedKey = "state_value"
    value_target: NestedKey = "value_target"
    reward: NestedKey = "reward"
    done: NestedKey = "done"
    terminated: NestedKey = "terminated"
    mask: NestedKey = "mask"
    acted: NestedKey = "acted"
    group_id: NestedKey = "group_id"


class Keyed(nn.Module):
    """A module whose keys can be remapped."""

    def __init__(self, actor_network: object, keys: KeyMap | None) -> None:
        super().__init__()
        self.tensor_keys = Keys()
        # A tensordict.nn actor says where it writes.
        for name, source in (("action", "dist_sample_keys"), ("sample_log_prob", "log_prob_keys")):
            if found := getattr(actor_network, source, None):
                self.set_keys(**{name: list(found) if len(found) > 1 else found[0]})
        self.set_keys(**(keys or {}))

    def set_keys(self, **keys: Any) -> Self:
        """Read or write entries under other keys, as in `set_keys(advantage=("red", "adv"))`.

        The entries are `action`, `sample_log_prob`, `proximal_log_prob`, `ref_log_prob`,
        `advantage`, `value`, `value_target`, `reward`, `done`, `terminated`, `mask`, `acted` and
        `group_id`.
        """
        known = [field.name for field in dataclasses.fields(Keys)]
        for name in keys:
            if name not in known:
                raise UsageError(f"there is no key {name!r} to remap. {did_you_mean(name, known)}")
        self.tensor_keys = dataclasses.replace(self.tensor_keys, **keys)
        return self


def listed(keys: NestedKey | list[NestedKey]) -> list[NestedKey]:
    return keys if isinstance(keys, list) else [keys]


def read(td: TensorDictBase, key: NestedKey, shape: tuple[int, ...] | None = None) -> Any:
    """The entry `key`, which must exist and have exactly `shape`: nothing broadcasts."""
    try:
        value = td[key]
    except KeyError:
        raise UsageError(f"the batch has no entry {key!r}") from None
    if shape is not None and value.shape != shape:
        raise UsageError(f"{key!r} has shape {list(value.shape)}, expected {list(shape)}")
    return value


def constant(x: Tensor) -> Tensor:
    return x.detach() if x.requires_grad else x


def read_mask(td: TensorDictBase, key: NestedKey, steps: torch.Size) -> Tensor | None:
    """Which of `steps` are real, or None if all are. A mask of weights is refused."""
    real = real_steps(td, steps, key=key)
    if real is not None and key in td and td[key].dtype != torch.bool:
        raise UsageError(f"{key!r} must have dtype torch.bool, not {td[key].dtype}")
    return real


def read_acted(td: TensorDictBase, key: NestedKey, steps: torch.Size) -> Tensor | None:
    """Which of `steps` were the policy's decisions, or None if all were."""
    if key == "acted" and key not in td:
        return None
    acted = read(td, key, (*steps, 1))
    if acted.dtype != torch.bool:
        raise UsageError(f"{key!r} must have dtype torch.bool, not {acted.dtype}")
    return acted.squeeze(-1)


def blank_inputs(
    td: TensorDictBase, keys: Iterable[NestedKey], mask: Tensor | None
) -> TensorDictBase:
    """A TensorDict of the networks' inputs, in which masked steps hold harmless values.

    A NaN input reaches the gradients even if its output is dropped, so it must not get in.
    Where the mask has axes of its own (agents, tokens), the global `state` and any entry that
    does not have those axes are blanked only in the rows that have no real step. Whole numbers
    with no further axis (a prompt, which may by chance be as long as the completion) are left.
    A masked agent that is `present`, as an opponent is, stays in sight of those that learn.
    """
    inputs: Any = td.select(*keys, strict=False)
    if not all(isinstance(x, Tensor) for x in inputs.values()):
        inputs = inputs.copy()  # so that what a network writes in a nested entry stays here
    if mask is None:
        return inputs
    if mask.ndim == td.ndim:
        return blank(inputs, mask)
    rows = mask.flatten(td.ndim).any(-1)
    if "present" in td:
        mask = mask | (td["present"].squeeze(-1) & rows.unsqueeze(-1))

    def blank_entry(x: Tensor, shared: bool = False) -> Tensor:
        floats = x.is_floating_point()
        if not shared and x.shape[: mask.ndim] == mask.shape and (floats or x.ndim > mask.ndim):
            return blank(x, mask)
        return blank(x, rows) if floats else x

    shared = inputs.select(*SHARED_KEYS, strict=False).apply(lambda x: blank_entry(x, True))
    reads_mask = "mask" in inputs
    inputs = inputs.exclude(*SHARED_KEYS).apply(blank_entry)
    if reads_mask:  # as a critic that attends to the agents does
        inputs["mask"] = mask.unsqueeze(-1)
    return inputs if shared is None else inputs.update(shared)
