"""A PettingZoo env's global state."""

import functools
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from rl_marl._envs.pettingzoo_team import converter

log = logging.getLogger("rl_marl")


def state_converter(env: Any, *, infer: bool) -> Any:
    """What converts `env.state()`, or None if there is no state to give.

    Args:
        env: An env that has been reset.
        infer: Where the env has no `state_space`, go by the form of its present state.
    """
    core = getattr(env, "unwrapped", env)
    if hasattr(core, "state") and not callable(core.state):
        return None  # a game's own variable, as in rock-paper-scissors
    try:
        state = env.state()
    except (AttributeError, NotImplementedError):
        return None
    if state is None:
        return None
    space = getattr(env, "state_space", None)
    if space is None and not infer:
        _warn_once("with return_state = true it is left out, and with 'auto' it is used")
        return None
    try:
        return converter(_space_like(state) if space is None else space, torch.Size())
    except _NotNumbers:
        _warn_once("it is left out, since it is not an array or a dict of arrays")
        return None


class _NotNumbers(Exception):
    pass


def _space_like(state: object) -> Any:
    from gymnasium import spaces

    if isinstance(state, Mapping) and state:
        return spaces.Dict({str(key): _space_like(part) for key, part in state.items()})
    try:
        array = np.asarray(state)
    except ValueError:
        raise _NotNumbers from None
    if array.dtype.kind not in "biuf" or not array.size:
        raise _NotNumbers
    if array.dtype == np.uint8 and array.ndim >= 2:  # an image
        return spaces.Box(0, 255, array.shape, np.uint8)
    return spaces.Box(-np.inf, np.inf, array.shape)


@functools.cache
def _warn_once(consequence: str) -> None:
    log.warning("the env has a state() but no state_space; %s", consequence)
