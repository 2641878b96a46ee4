"""Learners that descend a loss on samples from a buffer."""

import collections
import functools
import logging
import math
import os
import statistics
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import torch
from annotated_types import Interval
from tensordict import TensorDictBase
from torch import Tensor

import rl_core
from rl_core import Composite, Loss, Module, Optimizer, Spec, UsageError, checked
from rl_offpolicy._losses.base import REPLAY_DEFAULTS
from rl_offpolicy._modules.policies import Explorer, Frames, frames_of
from rl_offpolicy._replay.buffer import ReplayBuffer
from rl_offpolicy._replay.datasets import check_dataset, chunks, load_dataset
from rl_offpolicy._replay.rows import DONE, IS_INIT, REWARD, TRAJ_IDS, TRUNCATED
from rl_offpolicy._replay.samplers import NothingToSample, PrioritizedSampler

log = logging.getLogger("rl_offpolicy")


class _ReplayLearner:
    """Takes a number of optimiser steps for each batch that depends only on the batches' shapes.

    Args:
        updates_per_frame: Optimiser steps for each frame that is collected; it may be a fraction.
        n_steps: How many rewards a target adds up before it bootstraps.
        learning_rate: The optimiser's first step size.
        reward_scale: Multiplies the rewards that are learnt from; stored and reported ones stay.
        make_optimizer: Makes an optimiser from parameters and a learning rate; by default, the
            component "adam" with no clipping.
        compile: Pass the loss through `torch.compile`.
    """

    recipe_defaults = REPLAY_DEFAULTS

    @checked
    def __init__(
        self,
        loss: Any,
        buffer: ReplayBuffer,
        /,
        *,
        updates_per_frame: Annotated[float, Interval(gt=0, le=10_000)] = 1.0,
        n_steps: Annotated[int, Interval(ge=1, le=1000)] = 1,
        learning_rate: Annotated[float, Interval(ge=0, le=10)] = 3e-4,
        reward_scale: Annotated[float, Interval(gt=0, le=1e9)] = 1.0,
        make_optimizer: Callable[..., Optimizer] | None = None,
        compile: bool = False,
    ) -> None:
        if isinstance(loss, Mapping):
            raise UsageError("off-policy learning is for one agent, and this env has teams")
        if "advantage" in getattr(loss, "in_keys", ()):
            raise UsageError(
                f'{type(loss).__name__} needs fresh steps: take the learner "on-policy"'
            )
        if n_steps > 1 and not hasattr(loss, "gamma"):
            raise UsageError("n_steps needs a loss with a gamma, to discount the rewards by")
        if buffer.batch_size is None:
            raise UsageError("the learner's buffer needs a batch_size")
        self.loss, self.buffer = loss, buffer
        self.updates_per_frame, self.n_steps = updates_per_frame, n_steps
        self.reward_scale, self.learning_starts = reward_scale, 0
        parameters = [x for x in loss.parameters() if x.requires_grad]
        make_optimizer = make_optimizer or functools.partial(
            rl_core.make, "optimizer", "adam", **REPLAY_DEFAULTS["optimizer"]
        )
        self.optimizer: Any = make_optimizer(parameters, learning_rate)
        self._device = parameters[0].device
        self._forward = torch.compile(loss) if compile else loss
        self._warned = False
        self._seen = 0  # masked steps too, so that every rank takes the same optimiser steps

    def update(self, batch: TensorDictBase, progress: float = 0.0) -> dict[str, float]:
        """Take the optimiser steps that `batch` has earned, and return their mean metrics."""
        before = self._steps_due()
        self._seen += frames_of(batch)
        updates = self._steps_due() - before
        scalars: dict[str, list[Tensor]] = collections.defaultdict(list)
        steps = []
        for _ in range(updates):
            for key, value in self._backward().items():
                if not value.ndim and key != "count":
                    scalars[key].append(value.detach())
            steps.append(self.optimizer.step(progress))
            if hasattr(self.loss, "after_step"):
                self.loss.after_step()
        metrics = {key: torch.stack(x).float().mean().item() for key, x in scalars.items()}
        if metrics and hasattr(self.loss, "after_batch"):
            self.loss.after_batch(metrics)
        metrics |= {key: statistics.fmean(x[key] for x in steps) for key in (steps or [{}])[0]}
        return metrics | {"updates": updates, "buffer_size": len(self.buffer)}

    def _steps_due(self) -> int:
        return math.floor(max(self._seen - self.learning_starts, 0) * self.updates_per_frame + 1e-6)

    def _may_grow(self) -> bool:
        return len(self.buffer) < self.buffer.storage.max_size

    def _backward(self) -> Any:
        try:
            sample = self.buffer.sample(
                n_steps=self.n_steps, gamma=getattr(self.loss, "gamma", None)
            )
        except NothingToSample as error:
            if not self._may_grow():
                raise
            if len(self.buffer) and not self._warned:
                self._warned = True
                log.warning("nothing is learnt yet: %s", error)
            return {}  # other ranks may still wait for our optimiser step
        index = sample["index"]
        if self._device.type != "cpu" or not sample[REWARD].is_cpu:
            sample = sample.to(self._device)
        if self.reward_scale != 1:
            sample[REWARD] = sample[REWARD] * self.reward_scale
        out = self._forward(sample)
        self.optimizer.backward(out)
        if isinstance(self.buffer.sampler, PrioritizedSampler):
            if "td_error" not in out:
                raise UsageError("a prioritized sampler needs a loss that gives 'td_error'")
            # The optimiser's guard reports a NaN, and better than the buffer would.
            self.buffer.update_priority(index, out["td_error"].nan_to_num())
        return out

    def state_dict(self) -> dict[str, Any]:
        """The count of steps and the optimiser's state. The loss and the buffer keep their own."""
        return {"seen": self._seen, "optimizer": getattr(self.optimizer, "state_dict", dict)()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._seen = state["seen"]
        if state["optimizer"]:
            self.optimizer.load_state_dict(state["optimizer"])


class OffPolicyLearner(_ReplayLearner):
    """Stores each batch in a buffer, and then descends the loss on samples from that.

    Args:
        loss: An off-policy loss. Its `td_error` becomes the sampled rows' priority.
        buffer: Keeps the entries that the loss reads, and those that tell episodes apart.
        learning_starts: How many frames to collect before the first update.
    """

    @checked
    def __init__(
        self, loss: Loss, buffer: ReplayBuffer, *, learning_starts: Frames = 1000, **options: Any
    ) -> None:
        super().__init__(loss, buffer, **options)
        self.learning_starts = learning_starts

    def update(self, batch: TensorDictBase, progress: float = 0.0) -> dict[str, float]:
        kept = batch
        if hasattr(self.loss, "in_keys"):
            always = ("mask", ("collector", "mask"), DONE, TRUNCATED, IS_INIT, TRAJ_IDS)
            kept = batch.select(*self.loss.in_keys, *always, strict=False)
        self.buffer.extend(kept)
        return super().update(batch, progress)


class OfflineLearner(_ReplayLearner):
    """Descends the loss on a dataset alone. Batches only set the pace, and show how it is going.

    Args:
        loss: An off-policy loss.
        dataset: A saved buffer, a run that saved one, or a local Minari dataset's id or folder.
        make_buffer: Makes the buffer to hold it, which checkpoints then leave out.
        module: If it is one of ours, it stops exploring, and its normalisers are set from the
            dataset for good.
        observation_spec: If given, the dataset must fit it.
        action_spec: Likewise.
    """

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
        super().__init__(loss, make_buffer(), **options)
        load_dataset(dataset, self.buffer)
        self._checksum = check_dataset(self.buffer, observation_spec, action_spec)
        if isinstance(module, Explorer):
            module._learn_offline(rows.to(self._device) for rows in chunks(self.buffer))

    def _may_grow(self) -> bool:
        return False

    def state_dict(self) -> dict[str, Any]:
        sampler = self.buffer.sampler._saved(self.buffer._ring)
        return super().state_dict() | {"dataset": self._checksum, "sampler": sampler}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["dataset"] != self._checksum:
            raise UsageError("learner.dataset is no longer the one that this run began with")
        super().load_state_dict(state)
        self.buffer.sampler._restore(self.buffer._ring, state["sampler"], 0)
