"""Mistakes in a task that MuJoCo would let pass. Importing this needs MuJoCo."""

import contextlib
from collections.abc import Iterator
from typing import Any

import mujoco
import numpy as np
from numpy.typing import NDArray

from rl_core import UsageError

_FORCES = ("flg_rnepost", "a <force>, <torque> or <accelerometer> sensor")
_MOMENTA = ("flg_subtreevel", "a <subtreelinvel> sensor")
# For each field that a step may leave out: the flag that says if it did, and what asks for it.
_ON_DEMAND = {
    "cacc": _FORCES,
    "cfrc_ext": _FORCES,
    "cfrc_int": _FORCES,
    "subtree_angmom": _MOMENTA,
    "subtree_linvel": _MOMENTA,
    "energy": ("flg_energypos", '<flag energy="enable"/> in its <option>'),
}
_EPISODE_STATE = ("qpos", "qvel", "mocap_pos", "mocap_quat")


def refuse_uncomputed(model: Any, field: str) -> None:
    """Refuse a field that would stay 0 with this model."""
    if field in _ON_DEMAND:
        flag, need = _ON_DEMAND[field]
        mujoco.mj_forward(model, data := mujoco.MjData(model))
        if not getattr(data, flag):
            raise UsageError(f"MuJoCo does not compute {field} unless the model has {need}")


@contextlib.contextmanager
def model_unchanged(sim: Any) -> Iterator[None]:
    """Refuse a write into `sim.model`: the batch steps a copy of it, unless it was given models."""
    before = _contents(sim.model)
    yield
    if sim.models is None and _contents(sim.model) != before:
        raise UsageError(
            "the task wrote into sim.model, which the physics does not read; write into "
            'sim.expand("body_mass"), sim.expand("opt.gravity") and the like, or edit the XML'
        )


@contextlib.contextmanager
def others_unchanged(sim: Any, rows: NDArray[np.intp]) -> Iterator[None]:
    """Refuse a write into the state or the model of any copy that is not among `rows`."""
    fields = {name: sim.bind(name) for name in _EPISODE_STATE} | sim.varied
    before = {name: np.delete(x, rows, 0).tobytes() for name, x in fields.items()}
    yield
    for name, values in fields.items():
        if np.delete(values, rows, 0).tobytes() != before[name]:
            raise UsageError(
                f"the task's reset changed {name} in copies whose episodes go on; index it by rows"
            )


def _contents(model: Any) -> bytes:
    mujoco.mj_saveModel(model, None, buffer := np.zeros(mujoco.mj_sizeModel(model), np.uint8))
    return buffer.tobytes()
