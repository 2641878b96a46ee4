"""An env seen through transforms."""

import copy
import functools
import itertools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from tensordict import NestedKey, TensorDict, TensorDictBase, unravel_key
from torch import Tensor

from rl_core import Composite, Env, UsageError, array_stepper, check_memory, optional
from rl_envs._batched.env import BatchedEnv
from rl_envs._gym.make import GymEnv

Entries = dict[NestedKey, Tensor]


class Transform:
    """Changes or adds entries of an env's output. Subclass it for one of your own.

    `reset` and `step` are pure functions of all the rows. They take a dict of tensors by key
    (a tuple, where it is nested) and return one of the entries that they write. `TransformedEnv`
    keeps those, picks the rows that restart, and saves them in checkpoints.
    """

    ends_episodes = False
    """Whether it may end an episode, by setting `done` and `truncated` or `terminated`."""

    def transform_spec(self, spec: Composite, groups: Sequence[Any]) -> Composite:
        """The observation spec after this transform. It is called once, before all else."""
        return spec

    def check_env(self, env: Env) -> None:
        """Raise `UsageError` if it would be wrong for this env."""

    def reset(self, entries: Entries) -> Entries:
        """What to write at the start of an episode, given its first observation."""
        return {}

    def step(self, entries: Entries, before: Entries) -> Entries:
        """What to write into `next`, given its entries and what this transform wrote last."""
        return self.reset(entries)

    def only_for(self, keys: Collection[NestedKey]) -> "Transform":
        """A transform that need write only these entries. A loaded policy asks for no others."""
        return self


class _KeepRaw(Transform):
    """Repeats the entry `observation` as `raw_observation`."""

    def transform_spec(self, spec: Composite, groups: Sequence[Any]) -> Composite:
        self._paths = [path for path, _ in spec.leaves() if path[0] == "observation"]
        raw = {"raw_observation": spec["observation"]} if self._paths else {}
        return Composite({**dict(spec.items()), **raw}, shape=spec.shape)

    def reset(self, entries: Entries) -> Entries:
        if self._paths == [("observation",)]:
            return {"raw_observation": entries["observation"]}
        return {("raw_observation", *path[1:]): entries[path] for path in self._paths}


class TransformedEnv(Env):
    """Any env, with transforms applied to its output in order. Its specs describe the result.

    A reward that they change is also kept as `raw_reward`, from which returns are reported.

    Args:
        env: The env.
        transform: One transform, or a list.
        keep_raw: Also give the observation as it was before them, under `raw_observation`.
    """

    def __init__(
        self, env: Env, transform: Transform | Sequence[Transform] = (), *, keep_raw: bool = False
    ) -> None:
        given = transform if isinstance(transform, Sequence) else [transform]
        given = [*[_KeepRaw()] * keep_raw, *given]
        self.transforms = [copy.copy(each) for each in given]  # each learns this env's specs
        for each in self.transforms:
            if not isinstance(each, Transform):
                raise UsageError(f"{each!r} is not an instance of rl_envs.Transform")
            each.check_env(env)
        if cutters := [type(each).__name__ for each in self.transforms if each.ends_episodes]:
            self._refuse_autoreset(env, cutters[0])
        self.base_env: Any = env
        self.batch_size, self.groups, self.action_spec = env.batch_size, env.groups, env.action_spec
        inner = optional.Env(env)
        self.autoreset, self.pure, self.exclusive = inner.autoreset, inner.pure, inner.exclusive
        self.render_fps, self.info_keys = inner.render_fps, inner.info_keys
        self.group_map, self.sides = dict(inner.group_map), dict(inner.sides)
        self.observation_spec = self.raw_observation_spec = env.observation_spec
        for each in self.transforms:
            self.observation_spec = each.transform_spec(self.observation_spec, env.groups)
            _check_size(self.observation_spec, type(each).__name__)
        self._written: list[Entries] = []  # by each transform, at the last step or reset
        self._hidden: Entries = {}  # the env's own observations that were written over
        self._raw_keys = [unravel_key(path) for path, _ in env.observation_spec.leaves()]
        self._observed = {unravel_key(path) for path, _ in self.observation_spec.leaves()}
        self._rewards = {under(x, "reward"): under(x, "raw_reward") for x in env.groups}
        if array_stepper(env) is None:
            self.array_step = None  # type: ignore[assignment]

    @staticmethod
    def _refuse_autoreset(env: Env, cutter: str) -> None:
        if isinstance(env, GymEnv) and env.autoreset:
            env.give_up_autoreset()
        if optional.Env(env).autoreset or isinstance(env, BatchedEnv):
            raise UsageError(
                f"{cutter} cannot end the episodes of an env that restarts its own rows; for a "
                'Gymnasium env, set max_episode_steps or vectorization_mode = "sync"'
            )

    def reset(self, td: TensorDictBase | None = None) -> TensorDictBase:
        rows = td["_reset"] if td is not None and "_reset" in td and self._written else None
        if td is None:
            out = self.base_env.reset()
        else:
            out = self.base_env.reset(td if rows is None else _overlaid(td, self._hidden))
        raw = _flat(out)
        return _overlaid(out, self._keep(raw, self._started(raw, rows, self._written)))

    def step(self, td: TensorDictBase) -> TensorDictBase:
        inner = self.base_env.step(_overlaid(td, self._hidden))
        real = inner["mask"] if self.autoreset else None
        written = self._stepped(_flat(inner["next"]), real)
        if real is not None:
            td.set("mask", real)
        return td.set("next", _overlaid(inner["next"], written))

    def array_step(self, action: NDArray[Any]) -> dict[str, Any]:
        """`step` on NumPy arrays, where the env has this."""
        outcome = self.base_env.array_step(action)
        raw: Entries = {key: torch.from_numpy(value) for key, value in outcome.items()}
        written = self._stepped(raw, raw.pop("mask") if self.autoreset else None)
        return outcome | {key: value.numpy() for key, value in written.items()}

    def _stepped(self, raw: Entries, real: Tensor | None) -> Entries:
        if self.transforms and not self._written:
            raise UsageError("reset the env before its first step")
        entries, stages = dict(raw), []
        for transform, before in zip(self.transforms, self._written, strict=True):
            stages.append(transform.step(entries, before))
            entries.update(stages[-1])
        done = entries["done"]
        if real is not None and done is not raw["done"] and (done & ~raw["done"] & real).any():
            raise UsageError(
                "a transform ended an episode of an env that restarts its own rows; "
                "give its class ends_episodes = True"
            )
        if real is not None and not real.all():  # a filler's `next` starts an episode
            fresh = self._started(raw, ~real, stages)
            stages = [stage | start for stage, start in zip(stages, fresh, strict=True)]
        written = self._keep(raw, stages)
        for key, original in self._rewards.items():
            if key in written:
                written[original] = raw.get(original, raw[key])
        return written

    def _started(self, raw: Entries, rows: Tensor | None, others: list[Entries]) -> list[Entries]:
        """Each transform's entries: a new episode's in `rows`, and `others` in the rest."""
        entries, stages = dict(raw), []
        for transform, other in zip(self.transforms, others or itertools.repeat({}), strict=False):
            # What only its `step` writes over starts as it comes.
            given = {key: entries[key] for key in other if key in self._observed and key in entries}
            stages.append(given | transform.reset(entries))
            entries.update(stages[-1])
        if rows is None or (rows.is_cpu and not torch.compiler.is_compiling() and rows.all()):
            return stages
        pick = functools.partial(_pick, rows)
        return [
            {key: pick(value, other[key]) if key in other else value for key, value in new.items()}
            for new, other in zip(stages, others, strict=True)
        ]

    def _keep(self, raw: Entries, stages: list[Entries]) -> Entries:
        written = {key: value for stage in stages for key, value in stage.items()}
        self._written = stages
        self._hidden = {key: raw[key] for key in self._raw_keys if key in written}
        return written

    def set_seed(self, seed: int) -> None:
        self.base_env.set_seed(seed)

    def set_attr(self, name: str, value: object) -> None:
        optional.Env(self.base_env).set_attr(name, value)

    def env_method(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        return optional.Env(self.base_env).env_method(name, *args, **kwargs)

    def score_goals(self, steps: TensorDictBase) -> TensorDictBase:
        """The env's own answer, which holds only if no transform changes what it is about."""
        scored = ("reward", ("observation", "achieved_goal"), ("observation", "desired_goal"))
        for transform, written in zip(self.transforms, self._written, strict=False):
            if any(key in written for key in scored):
                raise UsageError(
                    f"hindsight replay needs the env's own goals and rewards, and the transform "
                    f"{type(transform).__name__} changes them; learner.reward_scale does not"
                )
        return optional.Env(self.base_env).score_goals(steps)

    def render(self) -> Any:
        """The env's own image."""
        return self.base_env.render()

    def state_dict(self) -> dict[str, Any]:
        """The env's state and the transforms'; empty if the env's cannot be saved."""
        own = optional.Env(self.base_env).state_dict()
        return {"env": own, "written": self._written, "hidden": self._hidden} if own else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.base_env.load_state_dict(state["env"])
        device = device_of(self.observation_spec)

        def placed(entries: Entries) -> Entries:
            return {key: value.to(device) for key, value in entries.items()}

        self._written, self._hidden = [*map(placed, state["written"])], placed(state["hidden"])

    def close(self) -> None:
        self.base_env.close()


def _check_size(spec: Composite, transform: str) -> None:
    leaves = [leaf for _, leaf in spec.leaves()]
    size, rows = sum(x.shape.numel() * x.dtype.itemsize for x in leaves), spec.shape.numel()
    check_memory(
        2 * size,  # a step's observation and the next
        f"one step of {rows:,} envs, at {size // rows:,} bytes an observation after {transform},",
        "lower num_envs, or the size that env.transforms ask for",
        device=leaves[0].device,
    )


def device_of(spec: Composite) -> torch.device:
    return next(leaf.device for _, leaf in spec.leaves())


def under(group: str | tuple[()], name: str) -> NestedKey:
    return (group, name) if group else name


def _flat(td: TensorDictBase) -> Entries:
    return {key: x for key, x in td.items(True, True) if isinstance(x, Tensor)}


def _overlaid(td: TensorDictBase, entries: Entries) -> TensorDictBase:
    """A copy of `td` with these entries. An env may keep the TensorDicts that it returns."""
    if all(isinstance(key, str) for key in entries):
        return TensorDict({**dict(td.items()), **entries}, td.batch_size)
    return td.copy().update(entries)


def _pick(rows: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    shape = (*rows.shape[:-1], *[1] * (chosen.ndim - rows.ndim + 1))
    return chosen.where(rows.reshape(shape), other)
