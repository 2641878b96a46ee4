"""The means of an env's `info` at the ends of episodes."""

import logging
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray
from tensordict import TensorDictBase

from rl_core import Env, distributed, optional
from rl_core.batch import real_steps, team_view
from rl_train._collect.returns import frame_mask

log = logging.getLogger("rl_train")


class FinalInfos:
    """Gathers each of `env.info_keys` at the last step of each agent's episode."""

    def __init__(self, env: Env) -> None:
        self._keys, self._groups = list(optional.Env(env).info_keys), env.groups
        self._values: dict[str, list[float]] = defaultdict(list)
        self._lacking: set[str] = set()

    def add(self, steps: TensorDictBase, counted: NDArray[np.bool_] | bool = True) -> None:
        """Take in a batch or one step; of those, only the places where `counted` is true."""
        if not self._keys:
            return
        counted = counted & frame_mask(steps)
        ended = counted & steps["next", "done"].numpy(force=True)[..., 0]
        unreported = dict.fromkeys(self._keys, ended)
        for team in self._groups:
            view, last = team_view(steps, team, self._groups), ended
            if team:
                last = ended[..., None] | view["next", "done"].numpy(force=True)[..., 0]
                last &= np.expand_dims(counted, -1)
                if (present := real_steps(view)) is not None:
                    last &= present.numpy(force=True)
            for key in self._keys:
                values = view["next", "info", key].numpy(force=True)[..., 0]
                given = last & ~np.isnan(values)
                for name in [f"info/{key}", *[f"{team}/info/{key}"] * (len(self._groups) > 1)]:
                    self._values[name] += values[given].tolist()
                unreported[key] = unreported[key] & ~(given.any(-1) if team else given)
        for key, places in unreported.items():
            if places.any() and key not in self._lacking:
                self._lacking.add(key)
                log.warning(
                    "an episode has ended with no %r in its info; info/%s is the mean over only "
                    "those that have one",
                    key,
                    key,
                )

    def means(self, *, over_ranks: bool = False) -> dict[str, float]:
        """Those of what was added since the last call."""
        own, self._values = self._values, defaultdict(list)
        every = distributed.all_gather(own) if over_ranks and self._keys else [own]
        pooled = {name: [x for each in every for x in each[name]] for name in own}
        return {name: float(np.mean(values)) for name, values in pooled.items() if values}
