"""Logging to TensorBoard."""

from collections.abc import Mapping
from typing import Any

from rl_core import Run, WriteError, hookimpl, import_extra


class TensorBoard:
    """Writes every metric, by frames, into the run's folder `tensorboard`."""

    def __init__(self) -> None:
        import_extra("tensorboard", "tensorboard")
        self._writer: Any = None

    @hookimpl
    def rl_run_start(self, run: Run) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # On resuming, this hides what was logged after the checkpoint.
        folder = run.directory / "tensorboard"
        try:
            folder.mkdir(exist_ok=True)  # older versions raise an error of their own for this
            self._writer = SummaryWriter(folder.absolute(), purge_step=run.frames + 1)
        except OSError as error:
            raise WriteError(f"cannot write {folder}: {error.strerror}") from error

    @hookimpl(trylast=True)  # after the hooks that may log
    def rl_iteration_end(self, run: Run, metrics: Mapping[str, float]) -> None:
        for key, value in metrics.items():
            if key != "frames":
                self._writer.add_scalar(key, value, run.frames)

    @hookimpl
    def rl_run_end(self) -> None:
        if self._writer is not None:
            self._writer.close()
