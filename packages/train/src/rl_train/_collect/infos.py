"""The metrics of an env's `info`, and of a simulator's own log."""

import logging
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tensordict import TensorDictBase

from rl_core import Env, UsageError, distributed, optional
from rl_core.batch import team_view
from rl_train._collect.episode_sums import frame_mask
from rl_train._collect.sides import present as present_in

log = logging.getLogger("rl_train")


class Infos:
    """Averages each of `env.info_keys` in three ways.

    `info/` is at the last step of an agent's episode, `info_sum/` over a whole episode, and
    `info_mean/` over the steps that have the entry. With teams, all are means over the agents.
    """

    def __init__(self, env: Env) -> None:
        self._keys, self._groups = list(optional.Env(env).info_keys), env.groups
        for key in (key for key in self._keys if "*" in key):
            raise UsageError(f"this env takes no wildcard in info_keys; list what {key!r} means")
        self._sizes = {x: env.observation_spec[x].shape[-1] if x else 1 for x in env.groups}
        self.names = [[team or "", key] for team in self._groups for key in self._keys]
        """The team and the key of each column that `add` returns."""
        self.ignored: dict[Any, NDArray[np.bool_]] = {}
        """For each team, the agents that an opponent plays throughout."""
        self._totals: dict[str, NDArray[np.float64]] = defaultdict(lambda: np.zeros(2))
        self._lacking: set[str] = set()

    def add(
        self, steps: TensorDictBase, counted: NDArray[np.bool_] | bool = True
    ) -> NDArray[np.float64]:
        """Take in a batch or one step; of those, only the places where `counted` is true.

        Returns what each step adds to its episode's sums, with a last axis for `names`.
        """
        counted = counted & frame_mask(steps)
        ended = counted & steps["next", "done"].numpy(force=True)[..., 0]
        unreported, columns = dict.fromkeys(self._keys, ended), []
        for team in self._groups:
            view = team_view(steps, team, self._groups)
            present, last = counted[..., None], ended[..., None]  # with an axis of agents
            if team:
                if (real := present_in(view)) is not None:
                    present = present & real
                last = present & (last | view["next", "done"].numpy(force=True)[..., 0])
            for key in self._keys:
                values = view["next", "info", key].numpy(force=True).reshape(*ended.shape, -1)
                given = present & ~np.isnan(values)
                unreported[key] = unreported[key] & ~(given & last).any(-1)
                given = given & ~self.ignored.get(team, np.False_)
                columns.append(values.sum(-1, np.float64, where=given))
                final = values[given & last]
                self._count("info", team, key, final.sum(dtype=np.float64), len(final))
                self._count("info_mean", team, key, columns[-1].sum(), int(given.sum()))
        self._warn_of({key for key, places in unreported.items() if places.any()})
        return np.stack(columns, -1)

    def add_episodes(self, sums: NDArray[np.float64]) -> None:
        """Take in whole episodes, each with the sum of what `add` returned for its steps."""
        for (team, key), total in zip(self.names, sums.sum(0), strict=True):
            agents = self._sizes[team or ()] - int(np.sum(self.ignored.get(team, 0)))
            self._count("info_sum", team, key, total, len(sums) * agents)

    def means(self, *, over_ranks: bool = False) -> dict[str, float]:
        """Those of what was added since the last call."""
        own = dict(self._totals)
        self._totals.clear()
        every = distributed.all_gather(own) if over_ranks else [own]
        names = sorted(own, key=lambda name: name.partition("/")[0])
        pooled = {name: np.sum([each[name] for each in every], 0) for name in names}
        return {name: float(total / count) for name, (total, count) in pooled.items() if count}

    def _count(self, kind: str, team: object, key: str, total: float, count: int) -> None:
        self._totals[f"{kind}/{key}"] += (total, count)
        if len(self._groups) > 1:
            self._totals[f"{team}/{kind}/{key}"] += (total, count)

    def _warn_of(self, lacking: set[str]) -> None:
        for key in sorted(lacking - self._lacking):
            log.warning(
                "an episode has ended with no %r in its info; info/%s is the mean over only "
                "those that have one",
                key,
                key,
            )
        self._lacking |= lacking


class SimulatorLog:
    """What the simulators' method `rl_log` gives: their own numbers since it was last called.

    Args:
        env_method: Calls a method of each simulator, wherever that is.
    """

    def __init__(self, env_method: Callable[..., list[Any]]) -> None:
        self._env_method, self._exists = env_method, True

    def read(self) -> dict[str, float]:
        """Each number's mean over the simulators that have it, under `log/`."""
        try:
            logs = self._env_method("rl_log") if self._exists else []
        except (UsageError, AttributeError):  # they have no such method
            logs, self._exists = [], False
        logs = [each for each in logs if isinstance(each, dict)]
        keys = dict.fromkeys(key for each in logs for key in each)
        return {f"log/{key}": float(np.mean([x[key] for x in logs if key in x])) for key in keys}
