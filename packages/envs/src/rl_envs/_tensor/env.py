"""Many copies of a task, stepped together."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import numpy as np
import torch
from annotated_types import Interval
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rl_core import (
    Bounded,
    Categorical,
    Composite,
    Env,
    Spec,
    UsageError,
    checked,
    convert,
    did_you_mean,
    optional,
)
from rl_envs._specs import on_device
from rl_envs._tasks import make_task
from rl_envs._tensor.task import TensorRandom, TensorTask, scramble

_NUMBERS = (bool, int, float)


class TensorEnv(Env):
    """An env that is written in torch. Other options go to its task.

    It runs on any device, is saved exactly in checkpoints, and compiles together with the policy.
    Continuous actions are clipped to their bounds on their way in.

    Args:
        id: A task: "CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0",
            "MountainCarContinuous-v0", or `file.py:Class` for a `TensorTask` of your own. From
            Python, also such a class, a function that makes a task, or a task to copy.
        num_envs: How many copies to step at once.
        max_episode_steps: The step at which an episode is truncated; by default, the task's.
        info_keys: Entries of the task's `info` to log and to carry under `next.info`. They may
            have wildcards, as in "reward_*".
        device: Where the states are.
    """

    pure = True
    _for_teams = False

    @checked
    def __init__(
        self,
        id: str | Callable[..., TensorTask] | TensorTask,
        *,
        num_envs: Annotated[int, Interval(ge=1, le=2**20)] = 8,
        max_episode_steps: Annotated[int, Interval(ge=1)] | None = None,
        info_keys: Sequence[str] = (),
        device: torch.device | str = "cpu",
        **options: Any,
    ) -> None:
        self.info_keys = tuple(info_keys)
        self.device = torch.empty(0, device=device).device
        self.task = task = _make_task(id, options, self.device)
        """Its attributes may be changed at any time, as a curriculum does."""
        self.max_episode_steps = max_episode_steps or task.max_episode_steps
        self.batch_size = batch = torch.Size([num_envs])
        if hasattr(task, "group_map") != self._for_teams:
            name = "tensor" if self._for_teams else "tensor-team"
            raise UsageError(f'the task {type(task).__name__} needs env.name = "{name}"')
        self._observation, self._action = (
            on_device(spec, self.device) for spec in (task.observation_spec, task.action_spec)
        )
        self._make_specs(num_envs)

        self._seed: int | None = None
        self._started = False
        self._keys = self._counts = self._ages = torch.zeros(
            batch, dtype=torch.int64, device=device
        )
        self._try_out()

    def _make_specs(self, num_envs: int) -> None:
        specs = {"observation": self._observation}
        if self.task.action_mask is not None:
            specs["action_mask"] = self._masks = mask_spec(self._action)
        self.observation_spec = Composite(specs).batched(num_envs)
        self.action_spec = self._action.batched(num_envs)
        if isinstance(self.action_spec, Composite):
            self.action_spec = Composite(action=self.action_spec, shape=self.batch_size)

    @property
    def state(self) -> Any:
        """Every copy's state, with a first axis for the copies. It may be set."""
        leaves = iter(self._leaves)
        return _map(lambda _: next(leaves), self._example)

    @state.setter
    def state(self, state: Any) -> None:
        leaves: list[Tensor] = []

        def keep(before: Tensor, now: Tensor) -> None:
            if (now.shape[1:], now.dtype, len(now)) != (
                before.shape,
                before.dtype,
                len(self._ages),
            ):
                raise UsageError(
                    f"the state of {type(self.task).__name__} began with {_describe(before)}, and "
                    f"must keep to that, but now has {_describe(now[0])} for {len(now)} copies"
                )
            leaves.append(now.contiguous())

        _map(keep, self._example, state)
        self._leaves = tuple(leaves)

    def set_seed(self, seed: int) -> None:
        self._seed = seed

    def reset(self, td: TensorDictBase | None = None) -> TensorDictBase:
        if td is None or "_reset" not in td or not self._started:
            if self._seed is not None or not self._started:
                self._start_streams()
            marked = torch.ones_like(self._ages, dtype=torch.bool)
        else:
            marked = td["_reset"].reshape(-1)

        def restart(state: Any, marked: Tensor, key: Tensor, count: Tensor) -> tuple[Any, Any]:
            fresh = self.task.reset(TensorRandom(key, count))
            state = _map(lambda old, new: torch.where(marked, new, old), state, fresh)
            return state, self._observe(state)

        self.state, seen = self._for_each(restart, self.state, marked, self._keys, self._counts)
        self._counts, self._ages = self._counts + marked, self._ages.masked_fill(marked, 0)
        return self._entries(seen)

    def step(self, td: TensorDictBase) -> TensorDictBase:
        if not self._started:
            raise UsageError("reset the env before its first step")
        action = _clipped(self._action, self._actions(td))
        self.state, seen = self._for_each(self._step, self.state, action, self._keys, self._counts)
        self._counts, self._ages = self._counts + 1, self._ages + 1
        limit, ages = self.max_episode_steps, self._ages.unsqueeze(1)
        seen["truncated"] = ages >= limit if limit else torch.zeros_like(seen["terminated"])
        seen["done"] = seen["terminated"] | seen["truncated"]
        return td.set("next", self._entries(seen))

    def _actions(self, td: TensorDictBase) -> Any:
        return td["action"]

    def _entries(self, seen: dict[str, Any]) -> TensorDictBase:
        return TensorDict(seen, self.batch_size)

    def set_attr(self, name: str, value: object) -> None:
        """Set an attribute of the task, or `max_episode_steps`."""
        optional.Env(self.task).set_attr(
            name, value.to(self.device) if isinstance(value, Tensor) else value
        )
        if name == "max_episode_steps":
            self.max_episode_steps = self.task.max_episode_steps

    def env_method(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of the task, which all the copies share."""
        return optional.Env(self.task).env_method(name, *args, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        streams = {"keys": self._keys, "counts": self._counts, "seed": self._seed}
        return {
            "state": list(self._leaves),
            "ages": self._ages,
            "started": self._started,
            "task": {name: x for name, x in vars(self.task).items() if _is_data(x)},
            **streams,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, value in state.get("task", {}).items():  # its methods may have changed them
            vars(self.task).setdefault(name, None)
            self.set_attr(name, value)
        leaves = (x.to(self.device) for x in state["state"])
        self.state = _map(lambda _: next(leaves), self._example)
        self._keys, self._counts, self._ages = (
            state[key].to(self.device) for key in ("keys", "counts", "ages")
        )
        self._seed, self._started = state["seed"], state["started"]

    def _start_streams(self) -> None:
        seed = int(torch.randint(2**62, ())) if self._seed is None else self._seed
        first, second = np.random.SeedSequence(seed).generate_state(2).tolist()
        rows = torch.arange(len(self._ages), device=self.device)
        self._keys = (scramble(rows + second) >> 1 << 32) + scramble(rows + first)
        self._counts, self._seed, self._started = torch.zeros_like(rows), None, True

    def _step(self, state: Any, action: Any, key: Tensor, count: Tensor) -> tuple[Any, Any]:
        outcome = self.task.step(state, action, TensorRandom(key, count))
        if not isinstance(outcome, tuple) or len(outcome) != 3:
            raise UsageError(
                f"{type(self.task).__name__}.step must return (state, reward, terminated)"
            )
        state, reward, terminated = outcome
        seen = self._observe(state)
        self._add_reward(seen, reward)
        seen["terminated"] = self._one(terminated, torch.bool, "step", "terminated")
        if self.info_keys:
            info = self.task.info(state)
            for name in (name for name in self.info_keys if name not in info):
                hint = did_you_mean(name, info)
                raise UsageError(f"{type(self.task).__name__}.info gives no {name!r}. {hint}")
            seen["info"] = {x: self._one(info[x], torch.float32, "info", x) for x in self.info_keys}
        return state, seen

    def _add_reward(self, seen: dict[str, Any], reward: Any) -> None:
        seen["reward"] = self._one(reward, torch.float32, "step", "reward")

    def _one(self, value: Any, dtype: torch.dtype, method: str, name: str) -> Tensor:
        # A number is filled in on the device, where `as_tensor` would copy it there.
        if not isinstance(value, Mapping):
            value = torch.full((), value) if type(value) in _NUMBERS else torch.as_tensor(value)
        single = isinstance(value, Tensor) and value.numel() == 1
        if not single or (dtype is torch.bool and value.dtype is not dtype):
            raise UsageError(
                f"{type(self.task).__name__}.{method} gives {_describe(value)} as {name!r}, which "
                f"must be one {'boolean' if dtype is torch.bool else 'number'}"
            )
        return value.to(dtype).reshape(1)

    def _observe(self, state: Any) -> dict[str, Any]:
        seen = {
            "observation": self._fitted(self._observation, self.task.observe(state), "observation")
        }
        if self.task.action_mask is not None:
            allowed = self.task.action_mask(state)
            seen["action_mask"] = self._fitted(self._masks, allowed, "action_mask")
        return seen

    def _fitted(self, spec: Any, value: Any, name: str) -> Any:
        """`value` in the spec's dtype, if it has the spec's shape and that loses no fraction."""
        if isinstance(spec, Composite):
            if not isinstance(value, Mapping) or value.keys() != spec.keys():
                raise UsageError(f"the {name} must be a dict of {[*spec]}, as its spec is")
            return {key: self._fitted(x, value[key], f"{name}.{key}") for key, x in spec.items()}
        if not (
            isinstance(value, Tensor)
            and value.shape == spec.shape
            and _can_cast(value.dtype, spec.dtype)
        ):
            raise UsageError(
                f"{type(self.task).__name__} gives {_describe(value)} as its {name}, but the spec "
                f"has {_describe(spec.zero())}"
            )
        return value.to(spec.dtype)

    def _for_each(self, function: Callable[..., Any], *inputs: Any) -> Any:
        """`function`, which is written for one copy, over all of them."""
        # Dynamo cannot enter a device, so a compiled collector has done that.
        is_there = self.device.type == "cpu" or torch.compiler.is_compiling()
        with contextlib.nullcontext() if is_there else self.device:
            return torch.vmap(function)(*inputs)

    def _try_out(self) -> None:
        """Find the state's form, and any mistake in the task, before a run starts."""
        streams = self._keys, self._counts
        try:
            first = self._for_each(lambda *x: self.task.reset(TensorRandom(*x)), *streams)
            self._example = _map(lambda x: x[0].clone(), first)
            infos = map(self.task.info, [self._example])
            self.info_keys = convert.match_info_keys(self.info_keys, infos)
            self.state = first
            state, action = (
                _map(torch.clone, first),
                _clipped(self._action, self._action.zero(self.batch_size)),
            )
            self.state, _ = self._for_each(self._step, state, action, *streams)
            _map(self._refuse_changed, first, state)
        except UsageError:
            raise
        except Exception as error:  # torch refuses what it cannot batch in many ways
            raise UsageError(f"{type(self.task).__name__} cannot run: {_advice(error)}") from error

    def _refuse_changed(self, before: Tensor, after: Tensor) -> None:
        if not torch.allclose(before, after, 0, 0, equal_nan=True):
            raise UsageError(
                f"{type(self.task).__name__}.step changes its state in place, as `x += 1` does; "
                "make a new tensor, as `x = x + 1` does"
            )


def _make_task(id: Any, options: dict[str, Any], device: torch.device) -> TensorTask:
    task = make_task(TensorTask, "task", id, options)
    for name in ("observation_spec", "action_spec"):
        if not isinstance(getattr(task, name, None), Spec):
            raise UsageError(
                f"{type(task).__name__} needs an {name}, such as rl_core.Bounded(-1, 1, 3)"
            )
    for name in dir(task):
        if isinstance(
            value := vars(task).get(name, getattr(type(task), name, None)), Tensor | nn.Module
        ):
            setattr(task, name, value.to(device))
    return task


def mask_spec(action: Spec) -> Spec:
    if not isinstance(action, Categorical):
        raise UsageError(f"an action_mask needs an action that is a choice, not {action}")
    shape = (*action.shape, int(torch.as_tensor(action.n).max()))
    return Categorical(2, shape, dtype=torch.bool, device=action.device)


def _clipped(spec: Any, action: Any) -> Any:
    if isinstance(spec, Composite):
        return {key: _clipped(x, action[key]) for key, x in spec.items()}
    if action.shape[1:] != spec.shape:
        raise UsageError(
            f"'action' has shape {list(action.shape)}, for copies that each take {spec}"
        )
    return action.to(spec.dtype).clamp(spec.low, spec.high) if isinstance(spec, Bounded) else action


def _map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """`function` on the tensors in the same places of states that are laid out alike."""
    if isinstance(tree, Tensor) and all(isinstance(x, Tensor) for x in others):
        return function(tree, *others)
    if isinstance(tree, dict) and all(
        isinstance(x, dict) and x.keys() == tree.keys() for x in others
    ):
        return {key: _map(function, tree[key], *(x[key] for x in others)) for key in tree}
    if isinstance(tree, tuple | list) and all(
        isinstance(x, tuple | list) and len(x) == len(tree) for x in others
    ):
        items = [_map(function, *each) for each in zip(tree, *others, strict=True)]
        return getattr(type(tree), "_make", type(tree))(items)
    raise UsageError("a task's state must be a tensor, or tuples and dicts of them that stay alike")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _can_cast(source: torch.dtype, target: torch.dtype) -> bool:
    return torch.can_cast(source, target)


def _describe(value: object) -> str:
    if not isinstance(value, Tensor):
        return f"a {type(value).__name__}"
    return f"{str(value.dtype).removeprefix('torch.')} of shape {list(value.shape)}"


def _advice(error: Exception) -> str:
    text = str(error)
    if "randomness" in text:
        return "draw from rng, as in rng.uniform(-1, 1, 3), and not from torch"
    if "data-dependent control flow" in text or ".item()" in text:
        return (
            "it uses a tensor as a Python value. Choose with torch.where and not with `if`, and "
            "join tensors with torch.stack and not with torch.tensor"
        )
    if "must only return Tensors" in text:
        return "every part of the state must be a tensor, such as torch.tensor(0)"
    return f"{type(error).__name__}: {text}"


def _is_data(value: object) -> bool:
    """Whether it is a number, text, array or tensor, or a list, tuple or dict of plain values."""
    if type(value) in (list, tuple, dict):
        items: Any = value.values() if isinstance(value, dict) else value
        return all(not isinstance(item, Tensor) and _is_data(item) for item in items)
    return isinstance(value, int | float | str | np.number | np.ndarray | Tensor | None)
