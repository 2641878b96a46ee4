"""Recording an evaluation's episodes as a dataset."""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import TensorDictBase

import rl_core
from rl_core import Bounded, Env, UsageError, optional
from rl_train._collect.episode_sums import frame_mask
from rl_train._flat import rooted

_OUTCOMES = ("reward", "terminated", "truncated", "done", "info")


class Recording:
    """Keeps what the env showed, took and gave, and nothing else that the policy wrote."""

    def __init__(self, path: Path, env: Env) -> None:
        if not path.parent.is_dir() or path.is_dir():
            raise UsageError(f"cannot record into {path}: name a file in a folder that exists")
        if any(env.groups) or optional.Env(env).evaluate:
            raise UsageError("recording is for one agent's episodes, not for teams or prompts")
        self._recorder = rl_core.make("adapter", "recorder")
        observed = [key for key, _ in env.observation_spec.leaves()]
        following = [("next", *key) for key in observed] + [("next", key) for key in _OUTCOMES]
        self._path, self._actions = path, dict(rooted(env.action_spec).leaves())
        self._keys = [*observed, *self._actions, ("is_init",), *following]

    def add(self, step: TensorDictBase, first: int, going: NDArray[np.bool_], last: bool) -> None:
        """Keep a step of the episodes from number `first` on. If it is the `last`, they are cut."""
        kept = step.select(*self._keys, strict=False)
        for key, spec in self._actions.items():
            if isinstance(spec, Bounded):  # as the env took it
                kept[key] = kept[key].clamp(spec.low.to(kept[key]), spec.high.to(kept[key]))
        if last:
            kept["next", "truncated"] = kept["next", "truncated"] | ~kept["next", "done"]
            kept["next", "done"] = torch.ones_like(kept["next", "done"])
        kept["collector", "traj_ids"] = first + torch.arange(len(going))
        kept["mask"] = torch.from_numpy(going & frame_mask(step)).unsqueeze(-1)
        self._recorder.extend(kept.unsqueeze(1))

    def save(self) -> None:
        self._recorder.save(self._path)
