"""Several envs in worker processes, as one batched env."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import TensorDict, TensorDictBase

from rl_core import Env, UsageError, checked, optional
from rl_train._flat import Flat, Path, as_array, flatten, nest, rooted
from rl_train._processes.hosted_env import (
    Description,
    HostedEnv,
    Reply,
    node_shapes,
    post,
    reach,
    slots,
)
from rl_train._processes.pool import TIMEOUT, Count, StartMethod, Timeout, Workers
from rl_train._processes.shared_memory import Layout, Shared


class ParallelEnv(Env):
    """Steps `num_workers` envs at once, each in a process, stacked on a new first axis.

    It gives what `SerialEnv` does. Each env steps from its own latest observation, with the action
    that it is given. Entries that keep to the specs pass through shared memory, and others are
    pickled. A worker that raises, dies or hangs is a `RuntimeError` that closes them all.

    Args:
        num_workers: How many processes.
        create_env_fn: Makes one env; or a list with a function for each. Their specs must match.
        concatenate: Join the envs along their own first batch axis, whose sizes may differ.
        worker_timeout: The seconds to wait for one step or reset.
        mp_start_method: By default "fork" on Linux, which starts at once. Take "spawn" for an env
            whose library does not survive a fork, such as JAX.
    """

    @checked
    def __init__(
        self,
        num_workers: Count,
        create_env_fn: Callable[[], Env] | Sequence[Callable[[], Env]],
        *,
        concatenate: bool = False,
        worker_timeout: Timeout = TIMEOUT,
        mp_start_method: StartMethod = None,
    ) -> None:
        makers = [create_env_fn] * num_workers if callable(create_env_fn) else create_env_fn
        if len(makers) != num_workers:
            raise UsageError(f"got {len(makers)} functions for {num_workers} envs")
        self._another = functools.partial(
            ParallelEnv,
            num_workers,
            makers,
            concatenate=concatenate,
            worker_timeout=worker_timeout,
            mp_start_method=mp_start_method,
        )
        hosts = [functools.partial(HostedEnv, make) for make in makers]
        self._workers = Workers(hosts, worker_timeout, mp_start_method)
        self._concatenate = concatenate
        try:
            self._arrange(self._workers.call("describe"))
        except BaseException:
            self.close()
            raise

    def __deepcopy__(self, memo: object) -> "ParallelEnv":
        """New workers with new envs, since processes cannot be copied."""
        return self._another()

    def _arrange(self, envs: list[Description]) -> None:
        first, own = envs[0], int(self._concatenate)
        if own and not all(len(env.batch_size) for env in envs):
            raise UsageError("concatenate needs envs that have a batch axis")
        if own and "group_id" in first.observation_spec:
            raise UsageError(
                "an env that gives a group_id cannot be split over workers, whose groups would be "
                'mixed up; take the collector "sync", or torchrun'
            )
        forms = [
            f"{x.observation_spec.unbatched(own)} and {x.action_spec.unbatched(own)}" for x in envs
        ]
        for index, form in enumerate(forms):
            if form != forms[0] or envs[index].autoreset != first.autoreset:
                raise UsageError(f"env {index} has {form}, but env 0 has {forms[0]}")
        ends = [0, *itertools.accumulate(env.batch_size[0] if own else 1 for env in envs)]
        self._starts = ends[:-1]
        self._places: list[Any] = [slice(*x) if own else x[0] for x in itertools.pairwise(ends)]
        self.observation_spec = first.observation_spec.unbatched(own).batched(ends[-1])
        self.action_spec = first.action_spec.unbatched(own).batched(ends[-1])
        if (raw := first.raw_observation_spec) is not None:
            self.raw_observation_spec = raw.unbatched(own).batched(ends[-1])
        self.batch_size = self.observation_spec.shape
        self.groups, self.group_map, self.sides = first.groups, first.group_map, first.sides
        self.autoreset, self.info_keys = first.autoreset, first.info_keys
        self.render_fps = first.render_fps
        if not all(env.has_arrays for env in envs):
            self.array_step = None  # type: ignore[assignment]

        shared = Shared(_layout(self))
        self._inputs, self._outputs = slots(shared, "in"), slots(shared, "out")
        self._shapes = node_shapes(self.observation_spec)
        self._own_shapes = [node_shapes(env.observation_spec) for env in envs]
        self._replies: list[Reply] = []
        for index, place in enumerate(self._places):
            self._workers.send(index, "take_place", place)
            self._workers.receive(index)
            self._workers.share(index, "attach", shared)

    def set_seed(self, seed: int) -> None:
        """Give the rows the seeds `seed`, `seed + 1`, and so on."""
        width = self.batch_size[1:].numel()
        self._each("set_seed", {i: seed + row * width for i, row in enumerate(self._starts)})

    def reset(self, td: TensorDictBase | None = None) -> TensorDictBase:
        if td is None:
            self._replies = self._workers.call("reset", None)
            return self._gather()
        chosen = range(len(self._places))
        if "_reset" in td and self._replies:
            marked = td["_reset"].numpy(force=True)
            chosen = [index for index in chosen if marked[self._places[index]].any()]  # type: ignore[assignment]
        flat = flatten(td)
        if not self._replies or not self._own_shapes[0][()]:
            flat.pop(("_reset",), None)  # an unbatched env need not know of partial resets
        replies = dict(enumerate(self._replies)) | self._each("reset", self._rows(flat, chosen))
        self._replies = [replies[index] for index in range(len(self._places))]
        return self._gather()

    def step(self, td: TensorDictBase) -> TensorDictBase:
        self._step({key: as_array(td[key]) for key in self._inputs})
        following = self._gather()
        if self.autoreset:
            td.set("mask", following.pop("mask"))
        return td.set("next", following)

    def array_step(self, action: NDArray[Any]) -> dict[Any, Any]:
        """`step` on NumPy arrays, where every env has this."""
        self._step({("action",): action})
        flat = self._gather_shared()
        return {k if k[1:] else k[0]: x for k, x in (flat or flatten(self._gather())).items()}

    def _step(self, actions: Flat) -> None:
        if unplaced := post(actions, self._inputs)[1]:
            for key, action in unplaced.items():
                if action.shape[: len(self.batch_size)] != self.batch_size:
                    raise UsageError(
                        f"{'.'.join(key)!r} has shape {list(action.shape)}, "
                        f"expected {list(self._inputs[key].shape)}"
                    )
            rows = self._rows(unplaced, range(len(self._places)))
            self._replies = list(self._each("step", rows).values())
        else:
            self._replies = self._workers.call("step")

    def _rows(self, flat: Flat, workers: Sequence[int]) -> dict[int, Flat]:
        def part(value: Any, place: int | slice) -> Any:
            return value[place, ...] if type(value) is np.ndarray else value[place]

        return {i: {key: part(x, self._places[i]) for key, x in flat.items()} for i in workers}

    def _each(self, method: str, arguments: dict[int, Any]) -> dict[int, Any]:
        for index, argument in arguments.items():
            self._workers.send(index, method, argument)
        return {index: self._workers.receive(index) for index in arguments}

    def _gather_shared(self) -> Flat | None:
        """The entries that all the latest replies have, unless some were pickled."""
        if any(rest for _, rest in self._replies):
            return None
        keys = self._replies[0][0]
        for others, _ in self._replies:
            if others != keys:  # a row that was not reset still has its reward and flags
                keys = tuple(key for key in keys if key in others)
        return {key: self._outputs[key].copy() for key in keys}

    def _gather(self) -> TensorDictBase:
        if (flat := self._gather_shared()) is not None:
            return nest(flat, self._shapes)
        rows = [
            {key: self._outputs[key][place, ...].copy() for key in keys} | rest
            for (keys, rest), place in zip(self._replies, self._places, strict=True)
        ]
        common = [key for key in rows[0] if all(key in row for row in rows)]
        parts = [
            nest({key: row[key] for key in common}, shapes)
            for row, shapes in zip(rows, self._own_shapes, strict=True)
        ]
        return TensorDict.cat(parts) if self._concatenate else TensorDict.maybe_dense_stack(parts)

    def set_attr(self, name: str, value: object) -> None:
        """Set an attribute of every worker's env."""
        reach(self._workers, "set_attr", name, value)

    def env_method(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of every worker's env, and return the results."""
        return reach(self._workers, "env_method", name, *args, **kwargs)

    def score_goals(self, steps: TensorDictBase) -> TensorDictBase:
        """The first env's answer."""
        self._workers.send(0, "score_goals", flatten(steps), len(steps))
        if isinstance(reply := self._workers.receive(0), UsageError):
            raise reply
        return nest(reply, {(): (len(steps),)})

    def render(self) -> NDArray[np.uint8] | None:
        """The first env's image."""
        self._workers.send(0, "render")
        return self._workers.receive(0)

    def state_dict(self) -> dict[str, Any]:
        """Every env's state; empty unless all can be saved."""
        states = self._workers.call("state_dict")
        if not all(states):
            return {}
        return {"envs": states, "latest": self._gather() if self._replies else None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if len(state["envs"]) != len(self._places):
            raise UsageError(
                f"the state is of {len(state['envs'])} workers, not {len(self._places)}"
            )
        self._each("load_state_dict", dict(enumerate(state["envs"])))
        self._replies = []
        if state["latest"] is not None:
            placed, rest = post(flatten(state["latest"]), self._outputs)
            self._replies = [
                (placed, x) for x in self._rows(rest, range(len(self._places))).values()
            ]

    def close(self) -> None:
        self._workers.close()


def _layout(env: Env) -> Layout:
    layout = {("in", key): (x.shape, x.dtype) for key, x in rooted(env.action_spec).leaves()}
    outputs = {key: (spec.shape, spec.dtype) for key, spec in env.observation_spec.leaves()}
    for group in dict.fromkeys([(), *env.groups]):
        path: Path = (group,) if group else ()
        column = (*env.observation_spec[path].shape, 1)
        for name in ("done", "terminated", "truncated", "mask", "reward", "raw_reward"):
            outputs.setdefault(
                (*path, name), (column, torch.float32 if "reward" in name else torch.bool)
            )
        for key in optional.Env(env).info_keys:
            outputs[*path, "info", key] = column, torch.float32
    layout |= {("out", key): form for key, form in outputs.items()}
    return {
        key: (shape, torch.float32 if x is torch.bfloat16 else x)
        for key, (shape, x) in layout.items()
    }
