"""MuJoCo's batch of simulations, with its state as data. Importing this needs MuJoCo."""

import contextlib
import ctypes
import io
import os
import pickle
from typing import Any

import cloudpickle
import mujoco
import numpy as np
from mujoco.batch import Batch
from numpy.typing import NDArray

from rl_core import UsageError, find_file
from rl_envs._mujoco.mistakes import refuse_uncomputed

_NO_STAGE = mujoco.mjtStage.mjSTAGE_NONE.value
_BLOW_UPS = [
    getattr(mujoco.mjtWarning, f"mjWARN_BAD{field}").value for field in ("QPOS", "QVEL", "QACC")
]
_CLOCK = ctypes.c_void_p()  # MuJoCo's `mjcb_time`, which its Python bindings cannot unset
with contextlib.suppress(ValueError):  # Windows does not look in the libraries that one loads
    _CLOCK = ctypes.c_void_p.in_dll(ctypes.CDLL(mujoco._functions.__file__), "mjcb_time")


def load_model(source: Any) -> Any:
    if isinstance(source, mujoco.MjModel):
        return source
    try:
        if isinstance(source, mujoco.MjSpec):
            return source.compile()
        if isinstance(source, str) and "<mujoco" in source:
            return mujoco.MjModel.from_xml_string(source)
        if (file := find_file(os.fspath(source))) is None:
            raise UsageError(f"there is no model at {source}")
        return mujoco.MjModel.from_xml_path(str(file))
    except ValueError as error:
        raise UsageError(f"MuJoCo cannot load the model: {error}") from error


class Simulation(Batch):  # type: ignore[misc]
    """Notes which fields are in use, so that they can be saved and kept up to date."""

    def __init__(self, model: Any, copies: int, threads: int) -> None:
        super().__init__(model, copies, threads)
        self.computed: dict[str, NDArray[Any]] = {}
        self.varied: dict[str, NDArray[Any]] = {}

    def bind(self, name: str) -> NDArray[Any]:
        """A computed field is filled at once, where MuJoCo would leave it 0 until the next step."""
        field = super().bind(name)
        if not field.flags.writeable and name not in self.computed:
            refuse_uncomputed(self.model, name)
            self.computed[name] = field
            self.forward()
        return field

    def expand(self, name: str) -> NDArray[Any]:
        self.varied[name] = super().expand(name)
        return self.varied[name]

    def rewind(self, rows: NDArray[np.intp], keyframe: int) -> None:
        """Put these copies at a keyframe, or for -1 at the model's defaults."""
        self.reset(rows, keyframe, _NO_STAGE)

    def refresh(self, rows: NDArray[np.intp] | None) -> None:
        """Compute all that follows from what has been written into these copies."""
        if self.varied:
            self.set_const(rows)
        self.forward(rows)

    def advance(self, steps: int) -> NDArray[np.bool_]:
        """Step, and say which copies blew up. MuJoCo has put those back at the model's defaults.

        Its profiler is off meanwhile: reading the clock is a quarter of a small model's step.
        """
        clock, _CLOCK.value = _CLOCK.value, None
        try:
            self.step(nstep=steps)
        finally:
            _CLOCK.value = _CLOCK.value or clock
        return self.warning[:, _BLOW_UPS, -1].any(1)  # the counts, which `rewind` clears

    def state_dict(self) -> dict[str, Any]:
        return {
            "state": self.state.copy(),
            "varied": {name: x.copy() for name, x in self.varied.items()},
            "computed": {name: x.copy() for name, x in self.computed.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, values in state["varied"].items():
            self.expand(name)[...] = values
        fields = [self.bind(name) for name in state["computed"]]
        self.refresh(None)
        self.state[...] = state["state"]
        for field, values in zip(fields, state["computed"].values(), strict=True):
            writable = field.view()
            writable.flags.writeable = True
            writable[...] = values


def attributes_to_save(task: object) -> dict[str, Any]:
    """Copies of a task's attributes, less those that the simulation holds for it.

    Raises `PicklingError` if one of those is inside another attribute, where a copy would go stale.
    """
    own = {name: x for name, x in vars(task).items() if not _belongs_to_simulation(x)}
    _OwnDataPickler(data := io.BytesIO()).dump(own)
    return pickle.loads(data.getvalue())


class _OwnDataPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def persistent_id(self, value: object) -> None:
        if _belongs_to_simulation(value):
            raise pickle.PicklingError("it is part of the simulation")


def _belongs_to_simulation(value: object) -> bool:
    """Whether this is MuJoCo's own object, or an array that looks into the batch's memory."""
    while isinstance(value, np.ndarray) and value.base is not None:
        value = value.base
    return isinstance(value, Simulation) or type(value).__module__.startswith("mujoco")
