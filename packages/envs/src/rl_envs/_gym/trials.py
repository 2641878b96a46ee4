"""Trying an env out, to see what it gives."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import numpy as np


def random_steps(env: Any, most: int = 1000) -> Iterator[tuple[dict[str, Any], bool]]:
    """Each step's info, and whether it ended an episode, from an env that has been reset.

    The actions are random, but the same each time. After an ending comes the info of a reset. An
    error ends the trial: a move may have been illegal, and training will report any other.
    """
    with contextlib.suppress(Exception):
        actions = copy.deepcopy(env.action_space)
        actions.seed(0)
        for _ in range(most):
            _, _, terminated, truncated, info = env.step(actions.sample())
            ended = bool(np.any(terminated) or np.any(truncated))
            yield info or {}, ended
            if ended:
                yield env.reset()[1] or {}, False
