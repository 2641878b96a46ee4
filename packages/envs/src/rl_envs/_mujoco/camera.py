"""Drawing one copy of a simulation. Importing this needs MuJoCo."""

import importlib
import os
import sys
from typing import Any

import mujoco
import numpy as np
from numpy.typing import NDArray

from rl_core import UsageError

_WIDTH, _HEIGHT = 480, 360


class Camera:
    """Films the first copy through a camera of its model, or for -1 through the default view."""

    def __init__(self, sim: Any, index: int) -> None:
        self._sim, self._model, self._data = sim, sim.get_model(0), sim.get_data(0)
        # `mujoco.Renderer` would take GLFW, which needs a screen.
        headless = sys.platform == "linux" and not {"DISPLAY", "MUJOCO_GL"} & {*os.environ}
        try:
            backend = importlib.import_module("mujoco.egl") if headless else mujoco
            self._gl = backend.GLContext(_WIDTH, _HEIGHT)
            self._gl.make_current()
            self._context = mujoco.MjrContext(self._model, mujoco.mjtFontScale.mjFONTSCALE_100)
        except Exception as error:  # each of OpenGL's libraries fails in its own way
            raise UsageError(
                f"MuJoCo cannot render ({error}). With no screen it needs EGL, or OSMesa and "
                "MUJOCO_GL=osmesa."
            ) from error
        self._scene, self._view = mujoco.MjvScene(self._model, 10_000), mujoco.MjvCamera()
        mujoco.mjv_defaultFreeCamera(self._model, self._view)
        if index >= 0:
            self._view.type, self._view.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, index

    def image(self) -> NDArray[np.uint8]:
        first = self._sim.get_model(0, self._model), self._sim.get_data(0, self._data)
        mujoco.mj_forward(*first)
        everything = mujoco.mjtCatBit.mjCAT_ALL.value
        mujoco.mjv_updateScene(
            *first, mujoco.MjvOption(), None, self._view, everything, self._scene
        )
        self._gl.make_current()
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        frame, image = mujoco.MjrRect(0, 0, _WIDTH, _HEIGHT), np.empty((_HEIGHT, _WIDTH, 3), "B")
        mujoco.mjr_render(frame, self._scene, self._context)
        mujoco.mjr_readPixels(image, None, frame, self._context)
        return image[::-1].copy()

    def close(self) -> None:
        self._context.free()
        self._gl.free()
