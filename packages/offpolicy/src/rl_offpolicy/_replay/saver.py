"""Leaving a run's replay buffer in its folder."""

import logging

from rl_core import Learner, Run, UsageError, hookimpl, optional
from rl_offpolicy._replay.buffer import ReplayBuffer
from rl_offpolicy._replay.datasets import FILE

log = logging.getLogger("rl_offpolicy")


class BufferSaver:
    """Writes the replay buffer to `buffer.safetensors` in the run's folder when the run stops."""

    def __init__(self, learner: Learner, *, rank: int = 0) -> None:
        buffer = optional.Learner(learner).buffer
        if not isinstance(buffer, ReplayBuffer):
            raise UsageError("the saver needs an off-policy learner, which has a replay buffer")
        if rank == 1:
            log.warning("only the first rank's buffer will be saved")
        self._buffer = buffer

    @hookimpl
    def rl_run_end(self, run: Run) -> None:
        if len(self._buffer):
            self._buffer.save(run.directory / FILE)
