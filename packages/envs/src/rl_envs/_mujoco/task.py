"""What a user writes: a task for all copies of a MuJoCo model at once."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rl_core import Spec, UsageError

Array = NDArray[Any]


class MujocoTask(ABC):
    """A task on a MuJoCo model, written over whole arrays. `MujocoEnv` runs it.

    `sim` is a `mujoco.batch.Batch`. Its fields, such as `sim.qpos`, have a first axis for the
    copies, and `sim.expand("body_mass")` gives each copy its own values of a model's field. As
    after `mj_step`, computed fields such as `xpos` and `sensordata` are one physics step old.

    Draw random numbers only from `rng`. Attributes are checkpointed, and may be changed in a run.
    """

    model: Any
    """An XML file's path, the XML itself, an `MjSpec` or an `MjModel`."""
    frame_skip: int = 1
    """How many physics steps an action lasts."""
    max_episode_steps: int | None = 1000
    """The step at which an episode is truncated."""
    keyframe: str | None = None
    """Where episodes start, before `reset` changes that; by default, at the model's `qpos0`."""
    camera: str | None = None
    """The camera of the model through which a video looks; by default, its first."""
    action_spec: Spec | None = None
    """The spec of one copy's action; by default, each actuator's `ctrlrange`."""

    def setup(self, sim: Any) -> None:  # noqa: B027
        """Make any arrays that the task keeps for each of the `sim.nsim` copies."""

    def reset(self, sim: Any, rows: Array, rng: np.random.Generator) -> None:  # noqa: B027
        """Start new episodes in these rows: vary their state, their model and the task's arrays."""

    def act(self, sim: Any, action: Array, rng: np.random.Generator) -> None:
        """Do all that comes before the physics. Bounded actions have been clipped."""
        if action.shape != sim.ctrl.shape:
            raise UsageError(
                f"the model has {sim.ctrl.shape[1]} actuators, but an action has the shape "
                f"{list(action.shape[1:])}; define act to say how it sets sim.ctrl"
            )
        sim.ctrl[:] = action

    @abstractmethod
    def observe(self, sim: Any, rng: np.random.Generator) -> Array | Mapping[str, Any]:
        """An array with a row for each copy, or a dict of those. It must change nothing."""

    @abstractmethod
    def rewards(self, sim: Any) -> Mapping[str, Array]:
        """The terms of the reward after a step, by name. They are summed, and each is logged."""

    def terminated(self, sim: Any) -> Array | bool:
        """Which copies have reached a terminal state."""
        return False

    def info(self, sim: Any) -> Mapping[str, Array]:
        """Other numbers to log after a step."""
        return {}
