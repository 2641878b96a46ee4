"""Several envs in one process, as one batched env."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

import numpy as np
import torch
from annotated_types import Interval
from numpy.typing import NDArray
from tensordict import TensorDict, TensorDictBase

from rl_core import convert, optional
from rl_core._errors import UsageError
from rl_core._plugins.options import checked
from rl_core._protocols import Env
from rl_core._specs import Composite
from rl_core._stepping.arrays import Arrays, array_stepper


class SerialEnv(Env):
    """Steps `num_workers` envs in turn, stacked on a new first axis.

    Args:
        num_workers: How many envs.
        create_env_fn: Makes one env; or a list with a function for each. Their specs must match.
    """

    info_keys: Sequence[str] = ()

    @checked
    def __init__(
        self,
        num_workers: Annotated[int, Interval(ge=1, le=65_536)],
        create_env_fn: Callable[[], Env] | Sequence[Callable[[], Env]],
    ) -> None:
        makers = [create_env_fn] * num_workers if callable(create_env_fn) else create_env_fn
        if len(makers) != num_workers:
            raise ValueError(f"got {len(makers)} functions for {num_workers} envs")
        self.envs = [make_env() for make_env in makers]
        first = self.envs[0]
        if len(set(map(id, self.envs))) < num_workers:
            raise UsageError("the rows would share one env; each call must make a new one")
        for index, env in enumerate(self.envs[1:], 1):
            if not _alike(env, first):
                raise UsageError(f"env {index} has {_layout(env)}, but env 0 has {_layout(first)}")
        self.batch_size = torch.Size([num_workers, *first.batch_size])
        self.observation_spec = first.observation_spec.batched(num_workers)
        self.action_spec = first.action_spec.batched(num_workers)
        self.groups = first.groups
        self.autoreset = optional.Env(first).autoreset
        self.render_fps = optional.Env(first).render_fps
        self.info_keys = optional.Env(first).info_keys
        self.group_map = dict(optional.Env(first).group_map)
        self.sides = dict(optional.Env(first).sides)
        self._latest: list[Any] = []  # each env's last output, as a TensorDict or as arrays
        if not all(map(array_stepper, self.envs)):
            self.array_step = None  # type: ignore[assignment]

    def set_seed(self, seed: int) -> None:
        """Give the rows the seeds `seed`, `seed + 1`, and so on."""
        for index, env in enumerate(self.envs):
            env.set_seed(seed + index * self.batch_size[1:].numel())

    def reset(self, td: TensorDictBase | None = None) -> TensorDictBase:
        if td is None:
            self._latest = [env.reset() for env in self.envs]
            return _stack(self._latest)
        if "_reset" not in td or not self._latest:
            self._latest = [
                env.reset(row.exclude("_reset")) for env, row in zip(self.envs, td, strict=True)
            ]
            return _stack(self._latest)
        marked = td["_reset"].reshape(len(self.envs), -1).any(1).tolist()
        inputs: Any = td if td.ndim > 1 else td.exclude("_reset")  # an unbatched env need not know
        for index in (index for index, mark in enumerate(marked) if mark):
            self._latest[index] = self.envs[index].reset(inputs[index])
        # Unmarked rows hold their last step's `next`, which also has a reward and flags.
        if any(type(row) is dict for row in self._latest):
            entries: Any = {
                key: torch.from_numpy(np.array([np.asarray(row[key]) for row in self._latest]))
                for key in self.observation_spec
            }
            return TensorDict(entries, self.batch_size)
        shared = set.intersection(*(set(row.keys(True, True)) for row in self._latest))
        return _stack([row.select(*shared) for row in self._latest])

    def step(self, td: TensorDictBase) -> TensorDictBase:
        rows = [env.step(row) for env, row in zip(self.envs, td.unbind(0), strict=True)]
        if not isinstance(rows[0], TensorDictBase) or "next" not in rows[0]:
            raise UsageError("an env's step must set td['next'] and return td")
        self._latest = [row["next"] for row in rows]
        for key in [("mask",), *((team, "mask") for team in self.groups if isinstance(team, str))]:
            if key in rows[0]:
                td[key] = torch.stack([row[key] for row in rows])
        return td.set("next", _stack(self._latest))

    def array_step(self, action: NDArray[Any]) -> Arrays:
        """`step` on NumPy arrays, where every env has this."""
        envs: Any = self.envs
        if action.shape != self.action_spec.shape:
            raise UsageError(
                f"'action' has shape {list(action.shape)}, expected {list(self.action_spec.shape)}"
            )
        self._latest = [env.array_step(action[index, ...]) for index, env in enumerate(envs)]
        return {key: np.array([row[key] for row in self._latest]) for key in self._latest[0]}

    def set_attr(self, name: str, value: object) -> None:
        """Set an attribute of every env, each to a copy of `value`."""
        for env in self.envs:
            optional.Env(env).set_attr(name, convert.copy_options({name: value})[name])

    def env_method(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of every env, each with copies of the arguments."""
        results = []
        for env in self.envs:
            own = convert.copy_options({"args": args, "kwargs": kwargs})
            results += optional.Env(env).env_method(name, *own["args"], **own["kwargs"])
        return results

    def score_goals(self, steps: TensorDictBase) -> TensorDictBase:
        """The first env's answer."""
        return optional.Env(self.envs[0]).score_goals(steps)

    def render(self) -> NDArray[np.uint8] | None:
        """The first env's image."""
        first: Any = self.envs[0]
        return first.render()

    def state_dict(self) -> dict[str, Any]:
        """Every env's state; empty unless all can be saved."""
        states = [optional.Env(env).state_dict() for env in self.envs]
        return {"envs": states, "latest": self._latest} if all(states) else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        env: Any
        for env, own in zip(self.envs, state["envs"], strict=True):
            env.load_state_dict(own)
        self._latest = state["latest"]

    def close(self) -> None:
        for env in self.envs:
            env.close()


def _stack(rows: list[TensorDictBase]) -> TensorDictBase:
    return TensorDict.maybe_dense_stack(rows)


def _alike(env: Env, other: Env) -> bool:
    return (
        _same_spec(env.observation_spec, other.observation_spec)
        and _same_spec(env.action_spec, other.action_spec)
        and optional.Env(env).autoreset == optional.Env(other).autoreset
    )


def _same_spec(one: Any, other: Any) -> bool:
    if type(one) is not type(other) or one.shape != other.shape:
        return False
    if isinstance(one, Composite):
        return {*one} == {*other} and all(_same_spec(one[key], other[key]) for key in one)
    limits = [name for name in ("n", "low", "high") if hasattr(one, name)]
    pairs = [(getattr(one, name), getattr(other, name)) for name in limits]
    return getattr(one, "dtype", None) == getattr(other, "dtype", None) and all(
        torch.as_tensor(x == y).all() for x, y in pairs
    )


def _layout(env: Env) -> str:
    restarts = ", and restarts its own rows" if optional.Env(env).autoreset else ""
    return f"observations {env.observation_spec} and actions {env.action_spec}{restarts}"
