"""Writing frames into a video file."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rl_core import UsageError, atomic_write, import_extra

_INSTALL = "'imageio[ffmpeg]'"


@contextlib.contextmanager
def recording(path: Path, fps: float) -> Iterator[Callable[[Any], None]]:
    """A function that adds an RGB frame. The file appears only once it is whole."""
    kind = path.suffix.lower()
    if kind not in (".mp4", ".gif") or not path.parent.is_dir():
        raise UsageError(f"cannot write {path}: name an .mp4 or .gif file in a folder that exists")
    imageio = import_extra("imageio.v2", _INSTALL)
    options: dict[str, Any] = {"duration": max(1000 / fps, 20), "loop": 0}
    if kind == ".mp4":
        import_extra("imageio_ffmpeg", _INSTALL)
        options = {"fps": fps, "macro_block_size": 2}
    with atomic_write(path) as draft, imageio.get_writer(draft, **options) as writer:

        def add(frame: NDArray[Any]) -> None:
            if np.ndim(frame) != 3:
                raise UsageError("the env's render() gave no image, so it cannot be filmed")
            writer.append_data(np.asarray(frame))

        yield add
