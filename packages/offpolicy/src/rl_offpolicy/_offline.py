"""Learning from a dataset alone."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from tensordict import TensorDictBase
from torch import nn

from rl_core import (
    Bounded,
    Composite,
    Loss,
    Module,
    Spec,
    UsageError,
    checked,
    networks_in,
    optional,
)
from rl_core.batch import to_device
from rl_core.nn import RunningMoments, update_statistics
from rl_offpolicy._learners import ReplayLearner, has_memory
from rl_offpolicy._modules.explorer import Explorer
from rl_offpolicy._replay.buffer import ReplayBuffer
from rl_offpolicy._replay.datasets import bounds_to_clip_to, check_dataset, chunks, load_dataset
from rl_offpolicy._replay.rows import REWARD


class OfflineLearner(ReplayLearner):
    """Descends the loss on a dataset alone. Batches only set the pace, and show how it is going.

    Args:
        loss: An off-policy loss.
        dataset: A saved buffer, a run that saved one, or a local Minari dataset's id or folder.
        make_buffer: Makes the buffer to hold it, which checkpoints then leave out.
        module: Its normalisers are set from the dataset for good. If it is one of this package's,
            it also stops exploring.
        observation_spec: If given, the dataset must fit it.
        action_spec: If given, the dataset's actions must fit it.
    """

    _bounds: Bounded | None = None

    @checked
    def __init__(
        self,
        loss: Loss,
        *,
        dataset: str | os.PathLike[str],
        make_buffer: Callable[[], ReplayBuffer],
        module: Module | None = None,
        observation_spec: Composite | None = None,
        action_spec: Spec | None = None,
        **options: Any,
    ) -> None:
        if isinstance(loss, Mapping):
            raise UsageError("offline learning is for one agent, and this env has teams")
        if options.get("reward_scale") == "running":
            raise UsageError("a dataset's rewards do not change, so give reward_scale as a number")
        declared = optional.Loss(loss)
        if has_memory(loss) or optional.Module(declared.actor_network).minibatch_unit != "step":
            raise UsageError("offline learning is for a module without memory")
        super().__init__(loss, make_buffer(), **options)
        recorded_in = load_dataset(dataset, self.buffer)
        outcomes = declared.in_keys is None or REWARD in declared.in_keys
        self._checksum = check_dataset(self.buffer, observation_spec, action_spec, outcomes)
        if observation_spec is not None and action_spec is not None:
            one = action_spec.unbatched(len(observation_spec.shape))
            self._bounds = bounds_to_clip_to(self.buffer, one, recorded_in)
        self._fix_normalisers(networks_in(module), networks_in(loss))
        if isinstance(module, Explorer):
            module.is_offline = True

    def _fix_normalisers(self, *networks: nn.Module) -> None:
        for rows in chunks(self.buffer):
            update_statistics(to_device(rows, self._device), *networks)
        for layer in (x for network in networks for x in network.modules()):
            if isinstance(layer, RunningMoments):
                layer.frozen = True

    def _may_grow(self) -> bool:
        return False

    def _rows(self, sample: TensorDictBase, team: str | tuple[()]) -> TensorDictBase:
        rows = super()._rows(sample, team)
        if self._bounds is not None:
            low, high = (x.to(rows["action"]) for x in (self._bounds.low, self._bounds.high))
            rows["action"] = rows["action"].clamp(low, high)
        return rows

    def state_dict(self) -> dict[str, Any]:
        sampler = self.buffer.sampler.get_state(self.buffer)
        return super().state_dict() | {"dataset": self._checksum, "sampler": sampler}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["dataset"] != self._checksum:
            raise UsageError("learner.dataset is no longer the one that this run began with")
        super().load_state_dict(state)
        self.buffer.sampler.set_state(self.buffer, state["sampler"], 0)
