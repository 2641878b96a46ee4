"""A `MujocoTask` behind the env protocol."""

import contextlib
import copy
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import numpy as np
import torch
from annotated_types import Interval
from numpy.typing import NDArray
from tensordict import TensorDict, TensorDictBase

from rl_core import (
    Bounded,
    Composite,
    Env,
    Unbounded,
    UsageError,
    checked,
    convert,
    did_you_mean,
    import_extra,
    optional,
)
from rl_envs._mujoco.task import MujocoTask
from rl_envs._specs import FLAG, NUMBER, clipped_action, spec_of_rows
from rl_envs._tasks import make_task

_WATCHED_RESETS = 10  # watching copies every varied field, so it does not go on for ever


class MujocoEnv(Env):
    """Many copies of a MuJoCo model, stepped in one call on threads. Other options go to its task.

    It is saved exactly in checkpoints. A copy whose physics blows up is truncated, with no reward,
    and `log/unstable` counts those.

    Args:
        id: A `MujocoTask`, as `file.py:Class`. From Python, also such a class, a function that
            makes a task, or a task to copy.
        num_envs: How many copies to step at once.
        threads: How many threads step them; by default, as many as torch uses.
        max_episode_steps: The step at which an episode is truncated; by default, the task's.
        info_keys: What to log and to carry under `next.info`, of the entries of the task's `info`
            and its reward's terms, which are called "reward.NAME". By default, all.
    """

    @checked
    def __init__(
        self,
        id: str | Callable[..., MujocoTask] | MujocoTask,
        *,
        num_envs: Annotated[int, Interval(ge=1, le=65_536)] = 64,
        threads: Annotated[int, Interval(ge=1, le=1024)] | None = None,
        max_episode_steps: Annotated[int, Interval(ge=1)] | None = None,
        info_keys: Sequence[str] = ("*",),
        **options: Any,
    ) -> None:
        import_extra("mujoco.batch", "'mujoco>=4.2'")
        from rl_envs._mujoco.mistakes import model_unchanged
        from rl_envs._mujoco.simulation import Simulation, load_model

        self.task = task = make_task(MujocoTask, "mujoco-task", id, options)
        """Its attributes may be changed at any time, as a curriculum does."""
        if not hasattr(task, "model"):
            raise UsageError(f"{type(task).__name__} needs a model, such as an XML file's path")
        model = load_model(task.model)
        self.sim = Simulation(model, num_envs, threads or torch.get_num_threads())
        task.max_episode_steps = max_episode_steps or task.max_episode_steps
        self.batch_size, self._rows = torch.Size([num_envs]), num_envs
        self.render_fps = 1 / (model.opt.timestep * task.frame_skip)
        self._keyframe = _index(model.key, task.keyframe, -1)
        self._camera = _index(model.camera, task.camera, 0 if model.ncam else -1)
        action = task.action_spec or _controls(model)
        if isinstance(action, Composite):
            raise UsageError(
                "the action_spec of a MuJoCo task must be one array's, not a Composite"
            )
        self.action_spec = action.batched(num_envs)
        self._ages = np.zeros(num_envs, np.int64)
        self._renderer: Any = None
        self._unstable = self._watched = 0
        with model_unchanged(self.sim):
            task.setup(self.sim)
            self._try_out(info_keys)

    def _try_out(self, info_keys: Sequence[str]) -> None:
        """Find the forms of the data, and any mistake in the task, before a run starts."""
        self._rng = np.random.default_rng(0)
        self._restart(np.arange(self._rows))
        first = self.task.observe(self.sim, self._rng)
        self._row = spec_of_rows(first, self._rows, "the task's observation")
        self.observation_spec = Composite(observation=self._row).batched(self._rows)
        self._advance(self.action_spec.zero())
        numbers, _ = self._numbers()
        self._terminated()
        self.info_keys = convert.match_info_keys(info_keys, [numbers], self._rows)
        for key in (key for key in self.info_keys if key not in numbers):
            raise UsageError(f"the task gives no {key!r}. {did_you_mean(key, numbers)}")
        self._rng = np.random.default_rng()
        self._seed: int | None = None
        self._latest: Any = None

    def set_seed(self, seed: int) -> None:
        self._seed = seed

    def reset(self, td: TensorDictBase | None = None) -> TensorDictBase:
        if td is None or "_reset" not in td or self._latest is None:
            if self._seed is not None:
                self._rng, self._seed = np.random.default_rng(self._seed), None
            self._restart(np.arange(self._rows))
            self._latest = self._observe()
        elif (marked := td["_reset"].numpy(force=True).reshape(-1)).any():
            self._restart(np.flatnonzero(marked))
            self._latest = _where(marked, self._observe(), self._latest)
        return _as_tensors({"observation": self._latest}, self.batch_size)

    def step(self, td: TensorDictBase) -> TensorDictBase:
        if self._latest is None:
            raise UsageError("reset the env before its first step")
        unstable = self._advance(td["action"])
        self._ages += 1
        numbers, reward = self._numbers()
        terminated = self._terminated()
        truncated = self._ages[:, None] >= (self.task.max_episode_steps or np.inf)
        info = {key: self._column(numbers[key], NUMBER, key) for key in self.info_keys}
        before, self._latest = self._latest, self._observe()
        if unstable.any():
            self._unstable += int(unstable.sum())
            self._latest = _where(unstable, before, self._latest)
            reward[unstable], terminated[unstable], truncated[unstable] = 0, False, True
            for column in info.values():
                column[unstable] = 0
        flags = {"terminated": terminated, "truncated": truncated, "done": terminated | truncated}
        following = {"observation": self._latest, "reward": reward, **flags}
        following |= {"info": info} if info else {}
        return td.set("next", _as_tensors(following, self.batch_size))

    def _restart(self, rows: NDArray[np.intp]) -> None:
        self.sim.rewind(rows, self._keyframe)
        with self._watch(rows):
            self.task.reset(self.sim, rows, self._rng)
        self.sim.refresh(rows)
        self._ages[rows] = 0

    def _watch(self, rows: NDArray[np.intp]) -> contextlib.AbstractContextManager[None]:
        """The first few resets of only some copies must leave the others as they are."""
        if len(rows) == self._rows or self._watched == _WATCHED_RESETS:
            return contextlib.nullcontext()
        from rl_envs._mujoco.mistakes import others_unchanged

        self._watched += 1
        return others_unchanged(self.sim, rows)

    def _advance(self, action: torch.Tensor) -> NDArray[np.bool_]:
        """Act and step the physics. The result says which copies blew up."""
        action = clipped_action(self.action_spec, action)
        self.task.act(self.sim, action.numpy(force=True), self._rng)
        return self.sim.advance(self.task.frame_skip)

    def _observe(self) -> Any:
        observation = self.task.observe(self.sim, self._rng)
        return convert.to_array(
            observation, self._row, "the task's observation", batch=(self._rows,)
        )

    def _numbers(self) -> tuple[dict[str, Any], NDArray[np.float32]]:
        """The task's info and its reward's terms by key, and the sum of those terms."""
        terms = self.task.rewards(self.sim)
        if not isinstance(terms, Mapping) or not terms:
            raise UsageError('a task\'s rewards must be a dict of terms, such as {"speed": speed}')
        named = {f"reward.{k}": self._of_each(x, NUMBER, f"reward.{k}") for k, x in terms.items()}
        return {**self.task.info(self.sim), **named}, np.sum([*named.values()], 0)

    def _terminated(self) -> NDArray[np.bool_]:
        return self._of_each(self.task.terminated(self.sim), FLAG, "terminated")

    def _of_each(self, value: Any, spec: Unbounded, name: str) -> NDArray[Any]:
        """A column in which no copy depends on the others, as it would after `sum()` or `any()`."""
        if isinstance(value, np.generic) and self._rows > 1:
            raise UsageError(
                f"the task's {name} is one NumPy number for all {self._rows} copies; give axis=1 "
                "to sum, any or norm, or for a constant use a plain Python number"
            )
        return self._column(value, spec, name)

    def _column(self, value: Any, spec: Unbounded, name: str) -> NDArray[Any]:
        """One number stands for the same in every row."""
        value = np.full(self._rows, value) if np.isscalar(value) else value
        return convert.to_array(value, spec, f"the task's {name}", batch=(self._rows,))

    def rl_log(self) -> dict[str, float]:
        """How many copies have blown up since the last call."""
        count, self._unstable = self._unstable, 0
        return {"unstable": count}

    def set_attr(self, name: str, value: object) -> None:
        """Set an attribute of the task."""
        optional.Env(self.task).set_attr(name, value)

    def env_method(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of the task."""
        if name == "rl_log":
            return [self.rl_log()]
        return optional.Env(self.task).env_method(name, *args, **kwargs)

    def render(self) -> Any:
        """An image of the first copy."""
        from rl_envs._mujoco.camera import Camera

        self._renderer = self._renderer or Camera(self.sim, self._camera)
        return self._renderer.image()

    def state_dict(self) -> dict[str, Any]:
        """The whole simulation; or nothing, if the task holds something that cannot be copied."""
        from rl_envs._mujoco.simulation import attributes_to_save

        with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
            return {
                "task": attributes_to_save(self.task),
                "sim": self.sim.state_dict(),
                "rng": self._rng.bit_generator.state,
                **copy.deepcopy({"ages": self._ages, "latest": self._latest, "seed": self._seed}),
            }
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = copy.deepcopy(state)
        self.sim.load_state_dict(state["sim"])
        for name, value in state["task"].items():
            own = vars(self.task).get(name)
            arrays = isinstance(own, np.ndarray) and isinstance(value, np.ndarray)
            if arrays and (own.shape, own.dtype) == (value.shape, value.dtype) and own.flags["W"]:
                own[...] = value  # another attribute may look into this one
            else:
                setattr(self.task, name, value)
        self._rng.bit_generator.state = state["rng"]
        self._ages, self._latest, self._seed = state["ages"], state["latest"], state["seed"]

    def close(self) -> None:
        if self._renderer is not None:
            self._renderer.close()


def _index(find: Callable[[str], Any], name: str | None, default: int) -> int:
    try:
        return default if name is None else find(name).id
    except KeyError as error:
        raise UsageError(f"the task names what its model lacks: {error.args[0]}") from None


def _controls(model: Any) -> Bounded:
    limited = model.actuator_ctrllimited.astype(bool)[:, None]
    low, high = np.where(limited, model.actuator_ctrlrange, [-np.inf, np.inf]).T
    return Bounded(low.tolist(), high.tolist(), model.nu)


def _as_tensors(arrays: dict[str, Any], batch_size: torch.Size) -> TensorDict:
    """TensorDict's own conversion is several times as slow."""
    entries: dict[Any, Any] = {
        key: _as_tensors(x, batch_size) if isinstance(x, dict) else torch.from_numpy(x)
        for key, x in arrays.items()
    }
    return TensorDict(entries, batch_size)


def _where(rows: NDArray[np.bool_], chosen: Any, other: Any) -> Any:
    if isinstance(chosen, dict):
        return {key: _where(rows, x, other[key]) for key, x in chosen.items()}
    return np.where(rows.reshape(-1, *[1] * (chosen.ndim - 1)), chosen, other)
