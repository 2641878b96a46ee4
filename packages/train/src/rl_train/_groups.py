"""Teams of agents, seen one at a time in the single-agent layout."""

from collections.abc import Sequence

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

Group = str | tuple[()]


def group_view(batch: TensorDictBase, group: Group, groups: Sequence[Group]) -> TensorDictBase:
    """A team's entries over the shared ones, such as a global state. No tensor is copied.

    The view keeps the batch's own batch size, so that a step's agents stay together.
    """
    if not group:
        return batch.copy()

    def lift(td: TensorDictBase) -> TensorDict:
        shared = {key: value for key, value in td.items() if key not in groups and key != "next"}
        return TensorDict({**shared, **dict(td[group].items())}, td.batch_size)

    view = lift(batch).set("next", lift(batch["next"]))
    if "mask" in batch:
        real = batch["mask"].unsqueeze(-2).expand_as(view["next", "reward"])
        view["mask"] = real & batch[group]["mask"] if "mask" in batch[group] else real
    return view


def agent_rewards(batch: TensorDictBase, groups: Sequence[Group]) -> tuple[Tensor, list[int]]:
    """The mean raw reward of one agent of each group, `[..., groups]`, and the groups' sizes."""
    columns, sizes = [], []
    for group in groups:
        view = group_view(batch, group, groups)
        reward = view["next"].get("raw_reward", view["next", "reward"]).double()
        if "mask" in view:
            reward = reward.where(view["mask"], 0)
        columns.append(reward.mean(-2) if group else reward)
        sizes.append(reward.shape[-2] if group else 1)
    return torch.cat(columns, -1), sizes


def real_steps(batch: TensorDictBase) -> Tensor:
    """Which steps are frames, in the shape of the root flags without their last axis."""
    real = torch.ones_like(batch["next", "done"]) if "mask" not in batch else batch["mask"]
    padding = batch.get(("collector", "mask"), None)
    return real.squeeze(-1) if padding is None else real.squeeze(-1) & padding


def prefixed(group: Group, name: str) -> str:
    return f"{group}/{name}" if group else name
