"""Collectors: act in an env and keep the steps in buffers that are allocated once."""

from collections.abc import Callable, Iterator
from typing import Annotated, Any

import torch
from annotated_types import Interval
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import InteractionType, set_interaction_type
from torch import Tensor

import rl_core
from rl_core import Env, Module, UsageError, check_memory, checked, eval_mode, optional
from rl_core.batch import to_device
from rl_train._collect.arrays import collect_arrays
from rl_train._collect.checks import check_later_step, check_step
from rl_train._collect.compiled import CompiledPolicy, CompiledSteps
from rl_train._flat import walk
from rl_train._torch import copy_all

Steps = Annotated[int, Interval(ge=1, le=100_000)]


def act(
    module: Callable[[TensorDictBase], TensorDictBase], td: TensorDictBase, device: torch.device
) -> TensorDictBase:
    """Run `module`, which is on `device`, and leave the result where the env keeps its data.

    That takes one copy each way. All that the module wrote comes back, since an env may read it.
    """
    home = td["is_init"].device
    if home == device:
        return module(td)
    inputs = to_device(td, device)
    given = dict(inputs.items(True, True))
    outputs = module(inputs)
    kept: list[Any] = [key for key, x in outputs.items(True, True) if x is given.get(key)]
    written = to_device(outputs.exclude(*kept), home).clear_device_()
    return written.update(td.select(*kept))


class Collector:
    """Yields `[envs, steps]` batches without end. Episodes run on from one batch to the next.

    Every batch is written into the same memory, so clone one to keep it. That memory is where the
    env keeps its data, and a batch goes from there to `device` whole.

    Args:
        env: An env with one batch axis.
        module: The policy, which acts in eval mode.
        steps: How many steps of each env make a batch.
        device: Where the module is, and the batches will be.
        compile: Act through a compiled graph; in a tensor env, with a whole batch in one call.
    """

    _compiled: CompiledSteps | None = None
    _policy: CompiledPolicy | None = None
    _compiles_steps = True  # or else only the policy, even in a pure env

    @checked
    def __init__(
        self,
        env: Env,
        module: Module,
        *,
        steps: Steps = 128,
        device: torch.device | str = "cpu",
        compile: bool = False,
    ) -> None:
        if len(env.batch_size) != 1:
            raise UsageError(
                f"a collector needs an env with one batch axis, not {list(env.batch_size)}; "
                "give it num_envs, or wrap it in a SerialEnv"
            )
        self.env, self.module, self.steps = env, module, steps
        self.device = torch.empty(0, device=device).device  # "cuda" becomes "cuda:0"
        for place in {self._home, self.device}:
            _check_memory(env, steps, place)
        self._storage: Storage | None = None
        self._td: TensorDictBase | None = None
        self._episodes = torch.full(env.batch_size, -1, device=self._home)
        if compile and optional.Env(env).pure and self._compiles_steps:
            self._compiled = CompiledSteps(self._act_and_step)
        elif compile:
            self._policy = CompiledPolicy(module)

    @property
    def _home(self) -> torch.device:
        """Where the env says that it keeps its data."""
        return next((spec.device for _, spec in self.env.observation_spec.leaves()), self.device)

    def __iter__(self) -> Iterator[TensorDictBase]:
        while True:
            random = set_interaction_type(InteractionType.RANDOM)
            with torch.no_grad(), eval_mode(self.module), random:
                self._start_policy()
                batch = self._collect()
                self._number_episodes(batch)
            for compiled in filter(None, (self._compiled, self._policy)):
                compiled.explain()
            following = batch["next"]
            if not torch.equal(following["done"], following["terminated"] | following["truncated"]):
                raise UsageError("the env's 'next.done' must be 'terminated' or 'truncated'")
            at_home = following["done"].device == self.device
            yield batch if at_home else to_device(batch, self.device).clear_device_()

    def reset(self) -> None:
        """Start new episodes with the next batch."""
        self._td = None

    def state_dict(self) -> dict[str, Any]:
        """Where the episodes stand. It holds only together with the env's own state."""
        layout = None if self._storage is None else self._storage.data[:, 0].clone()
        return {"input": self._td, "episodes": self._episodes, "layout": layout}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._td, self._episodes = state["input"], state["episodes"]
        if state["layout"] is not None:
            self._td = to_device(state["input"], self._home).clear_device_()
            self._storage = Storage(to_device(state["layout"], self._home), self.steps)

    def _collect(self) -> TensorDictBase:
        start = 0
        if self._storage is None or self._td is None:  # the first step shows what there is to store
            self._step(0)
            start = 1
        assert self._storage is not None
        assert self._td is not None
        if self._compiled is not None:
            start, self._td = self._compiled.fill(self._storage.columns, start, self._td)
        following = None
        if self.device.type == "cpu":
            following = collect_arrays(
                self.env, self.module, self._td, self._storage.data, start, self._policy
            )
        if following is None:
            for time in range(start, self.steps):
                self._step(time)
        else:
            self._td = following
        return self._batch(self.steps)

    def _step(self, time: int) -> TensorDictBase:
        td = rl_core.reset(self.env) if self._td is None else self._td
        before = td.clone() if self._storage is None else None
        step, self._td = self._act_and_step(td)
        if before is not None:
            check_step(self.env, before, step)
            self._start_memory(step, self._td)
            self._storage = Storage(step, self.steps)
            self._start_policy()
        assert self._storage is not None
        self._storage.write(time, step)
        return step

    def _start_policy(self) -> None:
        if self._policy is not None and self._storage is not None:
            self._policy.start_batch(self.module, self._storage.first_step, self.device)

    def _start_memory(self, step: TensorDictBase, following: TensorDictBase) -> None:
        """A state that the module reads from the second step on must be stored with the first too.

        TorchRL's recurrent modules take a missing one for zeros, and write only the next.
        """
        for key in getattr(self.module, "in_keys", ()):
            if key in following and key not in step:
                step[key] = torch.zeros_like(following[key])

    def _act_and_step(self, td: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        policy = self._policy or self.module
        return rl_core.step_and_maybe_reset(self.env, act(policy, td, self.device))

    def _batch(self, length: int) -> TensorDictBase:
        assert self._storage is not None
        data = self._storage.data
        return data.copy() if length == self.steps else data[:, :length]

    def _number_episodes(self, batch: TensorDictBase) -> None:
        starts = batch["is_init"].squeeze(-1)
        latest = self._episodes.to(starts.device)
        fresh = latest.max() + starts.flatten().cumsum(0).view_as(starts)
        ids = fresh.where(starts, latest.unsqueeze(1)).cummax(1).values
        self._episodes = ids[:, -1].clone()
        batch.set(("collector", "traj_ids"), ids)


class EpisodeCollector(Collector):
    """Yields batches in which each row is one whole episode, padded with `mask` false.

    Unless the env gives a `group_id`, all the rows of a batch are one group.

    Args:
        env: An env with one batch axis.
        module: The policy.
        steps: The longest episode. One that is still going then is truncated.
    """

    traceable = False  # its batches differ in length
    _compiles_steps = False

    @checked
    def __init__(self, env: Env, module: Module, *, steps: Steps = 1000, **options: Any) -> None:
        super().__init__(env, module, steps=steps, **options)

    def _collect(self) -> TensorDictBase:
        self._td = None
        ended = self._step(0)["next", "done"]
        length = 1
        while length < self.steps and not ended.all():
            ended = ended | self._step(length)["next", "done"]
            length += 1
        batch = self._batch(length)
        done = batch["next", "done"]
        cut = ~done.any(1)
        batch["next", "truncated"][:, -1] |= cut
        done[:, -1] |= cut
        batch["mask"] = done.cumsum(1) == done  # no ending before this step
        if "group_id" not in batch:
            batch["group_id"] = done.new_zeros(batch.batch_size, dtype=torch.int64)
        return batch


class Storage:
    """A `[envs, steps]` TensorDict laid out like one step, with a view of each step's place."""

    def __init__(self, step: TensorDictBase, steps: int) -> None:
        device = step["is_init"].device

        def allocate(td: TensorDictBase) -> TensorDict:
            entries: dict[str, Any] = {}
            for key, value in td.items():
                if isinstance(value, TensorDictBase):
                    entries[key] = allocate(value)
                elif isinstance(value, Tensor):
                    shape = (len(value), steps, *value.shape[1:])
                    entries[key] = torch.zeros(shape, dtype=value.dtype, device=device)
            return TensorDict(entries, (td.shape[0], steps, *td.shape[1:]))

        self.data = allocate(step)
        self.columns = dict(sorted(walk(self.data)[0].items()))
        self._keys = list(self.columns)
        self._views = list(zip(*(x.unbind(1) for x in self.columns.values()), strict=True))
        self.first_step = dict(zip(self._keys, self._views[0], strict=True))

    def write(self, time: int, step: TensorDictBase) -> None:
        leaves, _ = walk(step)
        values = [leaves[key] for key in self._keys]
        check_later_step(self._keys, self._views[time], values)
        copy_all(self._views[time], values)


def _check_memory(env: Env, steps: int, device: torch.device) -> None:
    observation = sum(x.shape.numel() * x.dtype.itemsize for _, x in env.observation_spec.leaves())
    rows = env.batch_size.numel()
    check_memory(
        steps * (2 * observation + 64 * rows),
        f"a batch of {rows:,} envs by {steps:,} steps, at {observation // rows:,} bytes an "
        "observation,",
        "lower env.num_envs or collector.steps, or shrink the observation in env.transforms",
        device=device,
    )
