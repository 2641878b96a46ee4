"""Recording steps as a dataset, for `rl-core eval --record`."""

from pathlib import Path

from tensordict import TensorDictBase

from rl_offpolicy._replay.buffer import ReplayBuffer
from rl_offpolicy._replay.storages import LazyTensorStorage


class Recorder:
    """Keeps all the steps that it is given, and saves them as a buffer."""

    def __init__(self) -> None:
        self._buffer = ReplayBuffer(storage=LazyTensorStorage(1024))

    def extend(self, steps: TensorDictBase) -> None:
        """Add the real ones of `[envs, time]` steps."""
        full = self._buffer
        if (needed := len(full) + steps.shape.numel()) > full.storage.max_size:
            self._buffer = ReplayBuffer(storage=LazyTensorStorage(2 * needed))
            self._buffer.load_state_dict(full.state_dict())
        self._buffer.extend(steps)

    def save(self, path: Path) -> None:
        self._buffer.save(path)
