"""Learners that descend a loss on samples from a buffer."""

import functools
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

import torch
from annotated_types import Interval
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

import rl_core
from rl_core import (
    Loss,
    Optimizer,
    UpdateStep,
    UsageError,
    checked,
    optional,
    parameter_groups,
)
from rl_core.batch import MASK_KEYS, team_view, to_device
from rl_core.nn import is_unmodified
from rl_offpolicy._losses.base import REPLAY_DEFAULTS
from rl_offpolicy._losses.cloning import BCLoss
from rl_offpolicy._losses.dqn import DQNLoss
from rl_offpolicy._modules.explorer import Frames, frames_of
from rl_offpolicy._modules.q_networks import RecurrentQNetwork
from rl_offpolicy._replay.buffer import ReplayBuffer
from rl_offpolicy._replay.hindsight import HindsightReplayBuffer
from rl_offpolicy._replay.rows import DONE, IS_INIT, TRAJ_IDS, TRUNCATED
from rl_offpolicy._replay.samplers import NothingToSample, RandomSampler, Sampler
from rl_offpolicy._replay.sequences import sample_sequences
from rl_offpolicy._reward_scales import RewardScales

log = logging.getLogger("rl_offpolicy")
Team = str | tuple[()]
_Rate = Annotated[float, Interval(ge=0, le=10)]
_AHEAD_BYTES = 2**22
_STOCK_BUFFERS = (ReplayBuffer, HindsightReplayBuffer)
_ALWAYS_STORED = (*MASK_KEYS, DONE, TRUNCATED, IS_INIT, TRAJ_IDS)


class ReplayLearner:
    """Takes a number of optimiser steps for each batch that depends only on the batches' shapes.

    Args:
        updates_per_frame: Optimiser steps for each frame that is collected; it may be a fraction.
            More learns from fewer frames, and takes longer.
        n_steps: How many rewards a target adds up before it bootstraps. More spreads a reward
            faster, but is biased by the older policies that took those steps.
        sequence_length: Replay sequences of so many steps, which share the buffer's `batch_size`.
            For a Q-network with memory it is 16 by default, and gradients reach no further back
            than this and the burn-in.
        burn_in: How many steps go before those of a sequence, to bring its stored state up to date.
        micro_batch_size: The most rows in one forward pass, to bound memory.
        learning_rate: The optimiser's first step size.
        team_learning_rates: Those of the teams that have one of their own, by name.
        param_groups: Other settings of the optimiser for parts of the loss, by name, as in
            `{ qvalue_network = { lr = 1e-3 } }`.
        reward_scale: Multiplies the rewards that are learnt from; stored and reported ones stay.
            "running" divides by the running deviation of the discounted return.
        make_optimizer: Makes an optimiser from parameters and a learning rate; by default, the
            component "adam" with no clipping.
        compile: Run each update as a compiled graph.
    """

    recipe_defaults = REPLAY_DEFAULTS

    @checked
    def __init__(
        self,
        loss: Loss | Mapping[str, Loss],
        buffer: ReplayBuffer,
        /,
        *,
        updates_per_frame: Annotated[float, Interval(gt=0, le=10_000)] = 1.0,
        n_steps: Annotated[int, Interval(ge=1, le=1000)] = 1,
        sequence_length: Annotated[int, Interval(ge=1, le=10_000)] | None = None,
        burn_in: Annotated[int, Interval(ge=0, le=10_000)] = 4,
        micro_batch_size: Annotated[int, Interval(ge=1, le=10**8)] | None = None,
        learning_rate: _Rate = 3e-4,
        team_learning_rates: Mapping[str, _Rate] | None = None,
        param_groups: dict[str, dict[str, Any]] | None = None,
        reward_scale: Annotated[float, Interval(gt=0, le=1e9)] | Literal["running"] = 1.0,
        make_optimizer: Callable[..., Optimizer] | None = None,
        compile: bool = False,
    ) -> None:
        self._losses: dict[Team, Loss] = (
            dict(loss.items()) if isinstance(loss, Mapping) else {(): loss}
        )
        for each in self._losses.values():
            _check(each, n_steps, in_team=isinstance(loss, Mapping))
        if buffer.batch_size is None:
            raise UsageError("the learner's buffer needs a batch_size")
        remembers = any(map(has_memory, self._losses.values()))
        self.sequence_length, self.burn_in = sequence_length or (16 if remembers else None), burn_in
        if self.sequence_length and isinstance(buffer, HindsightReplayBuffer):
            raise UsageError("hindsight cannot go with replayed sequences, which memory needs")
        if self.sequence_length and n_steps > 1:
            raise UsageError("n_steps cannot go with replayed sequences, which memory needs")
        self.learning_rate = self._rate = learning_rate
        self.loss, self.buffer = loss, buffer
        self.updates_per_frame, self.n_steps = updates_per_frame, n_steps
        self.micro_batch_size = micro_batch_size
        self.reward_scale, self.learning_starts = reward_scale, 0
        self._scales = RewardScales(self._losses)
        self._own_rates: dict[Any, float] = dict(team_learning_rates or {})
        make_optimizer = make_optimizer or functools.partial(
            rl_core.make, "optimizer", "adam", **REPLAY_DEFAULTS["optimizer"]
        )
        self._steps: dict[Team, UpdateStep] = {}
        for team, each in self._losses.items():
            trained = [x for x in each.parameters() if x.requires_grad]
            groups = parameter_groups(each, param_groups) if param_groups else trained
            optimizer = make_optimizer(groups, self._own_rates.get(team, learning_rate))
            self._steps[team] = step = UpdateStep(
                each,
                optimizer,
                team=team,
                micro_batch_size=micro_batch_size,
                param_groups=param_groups,
                compile=compile,
            )
            if micro_batch_size and step.minibatch_unit != "step":
                raise UsageError("micro_batch_size would cut the sequences that this loss needs")
        self._device = trained[0].device
        self._warned = False
        self._seen = 0  # masked steps too, so that every rank takes the same optimiser steps

    @property
    def optimizer(self) -> Optimizer:
        """The optimiser; with teams, the first team's."""
        return next(iter(self._steps.values())).optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer) -> None:
        next(iter(self._steps.values())).optimizer = optimizer

    def update(self, batch: TensorDictBase, progress: float = 0.0) -> dict[str, float]:
        """Take the optimiser steps that `batch` has earned, and return their mean metrics."""
        if self.learning_rate != self._rate:  # a hook has changed it
            self._rate = self.learning_rate
            for team, step in self._steps.items():
                step.set_learning_rate(self._own_rates.get(team, self._rate))
        for step in self._steps.values():
            step.micro_batch_size = self.micro_batch_size
        before = self._steps_due()
        self._seen += frames_of(batch)
        due = self._steps_due() - before
        if due and self._can_sample_ahead():
            self._learn_ahead(due, math.ceil(frames_of(batch) * self.updates_per_frame), progress)
        else:
            for _ in range(due):
                self._learn(self._sample(), progress)
        metrics = {key: x for step in self._steps.values() for key, x in step.end_batch().items()}
        return metrics | {"buffer_size": len(self.buffer)}

    @staticmethod
    def planned_updates(recipe: Mapping[str, Any]) -> float:
        """About how many updates the recipe's frames will earn."""
        learner = recipe["learner"]
        frames = max(recipe["frames"] - learner.get("learning_starts", 0), 0)
        return frames * learner.get("updates_per_frame", 1)

    def _steps_due(self) -> int:
        return math.floor(max(self._seen - self.learning_starts, 0) * self.updates_per_frame + 1e-6)

    def _may_grow(self) -> bool:
        return len(self.buffer) < self.buffer.storage.max_size

    def _can_sample_ahead(self) -> bool:
        """Whether one large sample, cut up, is as good as many: rows are drawn independently."""
        buffer = self.buffer
        stock = type(buffer) in _STOCK_BUFFERS and type(buffer.sampler) is RandomSampler
        patched = {"sample", "annotate"} & {*vars(buffer), *vars(buffer.sampler)}
        return stock and not patched and len(buffer) > 0

    def _learn_ahead(self, due: int, usual: int, progress: float) -> None:
        """Sample for several updates at once, always the same number: shapes may be compiled."""
        size = self._sample_size()
        row = self.buffer.storage._row_bytes()
        row *= self.burn_in + self.sequence_length if self.sequence_length else 1
        rounds = math.ceil(usual / max(_AHEAD_BYTES // (row * size), 1))
        count = math.ceil(usual / rounds)
        indices = torch.arange(count * size, device=self._device).view(count, size)
        for done in range(0, due, count):
            sample = self._sample(count * size)
            assert sample is not None
            for team, step in self._steps.items():
                step.descend(self._rows(sample, team), indices[: due - done], progress)

    def _sample_size(self) -> int:
        """In steps, or in sequences."""
        return max((self.buffer.batch_size or 1) // (self.sequence_length or 1), 1)

    def _sample(self, size: int | None = None) -> TensorDictBase | None:
        """None while the sampler has nothing to give. Other ranks still wait for our step."""
        gamma, *others = {optional.Loss(loss).gamma for loss in self._losses.values()}
        if others and self.n_steps > 1:
            raise UsageError("n_steps needs all the teams' losses to have one gamma")
        try:
            if self.sequence_length:
                count = size or self._sample_size()
                return sample_sequences(self.buffer, count, self.sequence_length, self.burn_in)
            return self.buffer.sample(*filter(None, [size]), n_steps=self.n_steps, gamma=gamma)
        except NothingToSample as error:
            if not self._may_grow():
                raise
            if len(self.buffer) and not self._warned:
                self._warned = True
                log.warning("nothing is learnt yet: %s", error)
            return None

    def _learn(self, sample: TensorDictBase | None, progress: float) -> None:
        outputs = []
        for team, step in self._steps.items():
            outputs.append(
                step(None if sample is None else self._rows(sample, team), progress) or []
            )
        takes_priorities = not is_unmodified(
            self.buffer.sampler, Sampler, methods=["update_priority"]
        )
        if takes_priorities and sample is not None:
            errors = functools.reduce(torch.maximum, map(_td_errors, outputs))
            self.buffer.update_priority(sample["index"].reshape(len(sample), -1)[:, 0], errors)

    def _rows(self, sample: TensorDictBase, team: Team) -> TensorDictBase:
        rows = team_view(sample, team, list(self._steps)) if team else sample
        if "others" in rows and (keys := optional.Loss(self._losses[team]).in_keys) is not None:
            rows = rows.select(*keys, *_ALWAYS_STORED, "index", strict=False)
        if self._device.type != "cpu" or not next(iter(rows.values(True, True))).is_cpu:
            rows = to_device(rows, self._device)
        return rows if self.reward_scale == 1 else self._scales.apply(rows, team, self.reward_scale)

    def state_dict(self) -> dict[str, Any]:
        """The count of steps and the optimisers' state. The loss and the buffer keep their own."""
        states = {team: optional.Part(x.optimizer).state_dict() for team, x in self._steps.items()}
        return {"seen": self._seen, "optimizer": states.get((), states)} | self._scales.state_dict()

    def warm_start_state(self) -> dict[str, Tensor]:
        """A running reward scale, in whose units the critics' values are."""
        return self._scales.moments() if self.reward_scale == "running" else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._seen = state["seen"]
        self._scales.load_state_dict(state)
        for team, step in self._steps.items():
            own = state["optimizer"][team] if team else state["optimizer"]
            if own and (load := optional.Part(step.optimizer).load_state_dict):
                load(own)


class OffPolicyLearner(ReplayLearner):
    """Stores each batch in a buffer, and then descends the loss on samples from that.

    Args:
        loss: An off-policy loss, or one for each team by name. Its `td_error` becomes the sampled
            rows' priority; in a team, the largest of any agent does.
        buffer: Keeps the entries that the loss reads, and those that tell episodes apart.
        learning_starts: How many frames to collect before the first update.
    """

    @checked
    def __init__(
        self,
        loss: Loss | Mapping[str, Loss],
        buffer: ReplayBuffer,
        *,
        learning_starts: Frames = 1000,
        **options: Any,
    ) -> None:
        super().__init__(loss, buffer, **options)
        self.learning_starts = learning_starts

    def update(self, batch: TensorDictBase, progress: float = 0.0) -> dict[str, float]:
        if self.reward_scale == "running":
            self._scales.update(batch)
        losses = {team: optional.Loss(loss).in_keys for team, loss in self._losses.items()}
        if None in losses.values():
            self.buffer.extend(batch)
        else:
            read = (key for team, keys in losses.items() for key in _places(keys or (), team))
            own = optional.Buffer(self.buffer).in_keys
            self.buffer.extend(batch.select(*read, *own, *_ALWAYS_STORED, strict=False))
        return super().update(batch, progress)


def _check(loss: Loss, n_steps: int, *, in_team: bool) -> None:
    declared = optional.Loss(loss)
    if {"advantage", "value_target"} & {*(declared.in_keys or ())}:
        raise UsageError(f'{type(loss).__name__} needs fresh steps: take the learner "on-policy"')
    if isinstance(loss, BCLoss) and in_team:
        raise UsageError("cloning is for one agent, and this env has teams")
    if n_steps > 1 and declared.gamma is None:
        raise UsageError("n_steps needs a loss with a gamma, to discount the rewards by")


def has_memory(loss: Loss) -> bool:
    return isinstance(loss, DQNLoss) and any(
        isinstance(x, RecurrentQNetwork) for x in loss.modules()
    )


def _places(keys: Sequence[NestedKey], team: Team) -> Iterator[NestedKey]:
    """Where a batch may have what a team's loss reads: shared at the root, or under the team."""
    yield from keys
    for key in [*keys, "mask"] if team else ():
        path = (key,) if isinstance(key, str) else key
        start, rest = (path[:1], path[1:]) if path[0] == "next" else ((), path)
        yield (*start, *rest[1:]) if rest[0] == "others" else (*start, team, *rest)


def _td_errors(micro_batches: list[TensorDictBase]) -> Tensor:
    """Each row's largest error."""
    if "td_error" not in micro_batches[0]:
        raise UsageError("a sampler that takes priorities needs a loss that gives 'td_error'")
    errors = torch.cat([out["td_error"] for out in micro_batches]).nan_to_num()
    return errors if errors.ndim == 1 else errors.flatten(1).amax(1)
