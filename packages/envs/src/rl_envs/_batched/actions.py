"""What a batched simulator's actions are."""

from typing import Any

import numpy as np
from gymnasium import spaces

from rl_core import UsageError
from rl_envs._batched.interfaces import GymStyle, find


def action_space(
    interface: GymStyle, rows: int, num_actions: int | None, clip: float | None
) -> spaces.Space[Any]:
    """One row's space: the simulator's, or else unbounded numbers. `clip` narrows a Box."""
    count = int(find(interface.simulator, "num_actions") or num_actions or 0)
    if (space := interface.action_space()) is None:
        space = _one_row(find(interface.simulator, "action_space"), rows)
    if space is None and not count:
        raise UsageError(
            "the simulator does not say what its actions are; give it a single_action_space or a "
            "num_actions, or set env.num_actions"
        )
    if space is None:
        space = spaces.Box(-np.inf, np.inf, (count,))
    elif not isinstance(space, spaces.Space):  # mjlab has a Box of its own
        low, high = (np.broadcast_to(x, space.shape).astype("f") for x in (space.low, space.high))
        space = spaces.Box(low, high)
    if not isinstance(space, spaces.Box) and (num_actions or clip):
        raise UsageError(f"num_actions and clip_actions are for a Box of actions, not {space}")
    if num_actions and space.shape != (num_actions,):
        raise UsageError(f"num_actions is {num_actions}, but the simulator takes {space}")
    if clip and isinstance(space, spaces.Box):
        return spaces.Box(space.low.clip(-clip, clip), space.high.clip(-clip, clip))
    return space


def _one_row(space: Any, rows: int) -> Any:
    """`action_space` describes all the rows if it has an axis for them, and otherwise one."""
    if isinstance(space, spaces.Box) and space.shape[1:] and space.shape[0] == rows:
        return spaces.Box(space.low[0], space.high[0], dtype=space.dtype.type)
    if isinstance(space, spaces.MultiDiscrete) and space.shape[0] == rows:
        if space.shape[1:]:
            return spaces.MultiDiscrete(space.nvec[0], start=space.start[0])
        return spaces.Discrete(space.nvec[0], start=space.start[0])
    return space
