"""Build a plan's components in dependency order, giving each what it asks for by name."""

import contextlib
import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

import rl_core
from rl_core import Env, Module, SerialEnv, UsageError
from rl_train._processes import torchrun
from rl_train._processes.parallel_env import ParallelEnv
from rl_train._recipe.plan import Part, Plan
from rl_train._recipe.settings import Arrangement

_ABSENT = object()


class Builder:
    """`builder[table]` is that table's component, built on first use."""

    def __init__(self, plan: Plan, rank: int | None = None) -> None:
        self.plan, self.rank = plan, torchrun.rank() if rank is None else rank
        self.device = parse_device(plan.settings.device)
        self.built: dict[str, Any] = {}
        self._settings = {
            **vars(plan.settings),
            "device": self.device,
            "rank": self.rank,
            "evaluation": False,
        }

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned worker gets the plan, and none of what has been built."""
        return Builder, (self.plan, self.rank)

    def __getitem__(self, table: str) -> Any:
        if table not in self.built:
            self.built[table] = self.make(table)
        return self.built[table]

    def make(self, table: str, /, *args: Any, **changes: Any) -> Any:
        """A new component from a table. Components ask for this as `make_<table>`."""
        part = self.plan.parts[table]
        if table == "env":
            return self._make_env(part, **changes)
        component = self._call(part, *args, **changes)
        if table == "module" and not (
            isinstance(component, nn.Module) and isinstance(component, Module)
        ):
            raise UsageError(
                f"the module {part.name!r} must be an nn.Module over TensorDicts, with "
                "in_keys and out_keys; rl_core.nn.Actor makes a policy of a plain network"
            )
        return component

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for component in self.built.values():
                stack.callback(getattr(component, "close", lambda: None))

    def _make_env(self, part: Part, **changes: Any) -> Env:
        """An env with one batch axis, spread over workers if the recipe asks for them."""
        plan = Arrangement(**part.arrangement)
        count = changes.get("num_envs", part.values.get("num_envs", plan.num_envs))
        if "num_envs" in part.options and "num_envs" not in {**part.values, **changes}:
            count = part.options["num_envs"].default
        if not plan.num_workers or count == 1 or changes.get("render_mode"):
            return self._make_rows(part, plan, changes)
        workers = min(plan.num_workers, count)
        shares = [len(range(index, count, workers)) for index in range(workers)]
        return ParallelEnv(
            workers,
            [functools.partial(self._make_share, changes | {"num_envs": x}) for x in shares],
            concatenate=True,
            worker_timeout=plan.worker_timeout,
            mp_start_method=plan.mp_start_method,
        )

    def _make_share(self, changes: dict[str, Any]) -> Env:
        part = self.plan.parts["env"]
        return self._make_rows(part, Arrangement(**part.arrangement), changes)

    def _make_rows(self, part: Part, plan: Arrangement, changes: dict[str, Any]) -> Env:
        """An env that has no `num_envs` of its own is copied by `SerialEnv`."""
        changes = {k: x for k, x in changes.items() if k != "evaluation" or k in part.options}
        count = None if "num_envs" in part.options else changes.pop("num_envs", plan.num_envs)
        env = self._call(part, **changes)
        if not hasattr(env, "batch_size"):
            raise UsageError(
                f"the env {part.name!r} has no batch_size, so it is not an rl_core.Env. "
                f'If it is a Gymnasium env, name it as id = "{part.name}".'
            )
        if count and len(env.batch_size) and "num_envs" in part.arrangement:
            raise UsageError(f"the env {part.name!r} batches itself and takes no env.num_envs")
        if count and not len(env.batch_size):
            first, another = env, functools.partial(self._call, part, **changes)
            env = SerialEnv(count, [lambda: first, *[another] * (count - 1)])
        if not plan.transforms:
            return env
        return rl_core.make("adapter", "transformed", env, self._inline(plan.transforms))

    def _call(self, part: Part, /, *args: Any, **changes: Any) -> Any:
        values = {key: self._inline(x) for key, x in part.values.items() if key not in changes}
        asked = {name: self._offer(name, part) for name in part.needs if name not in changes}
        values = {k: v for k, v in {**values, **asked, **changes}.items() if v is not _ABSENT}
        # Where a module provides a network for each team, whoever asks is built for each team.
        by_team = {
            name: value
            for name, value in asked.items()
            if name in self.plan.providers and isinstance(value, Mapping | nn.ModuleDict)
        }
        if not by_team:
            return self._place(part.target(*args, **values))
        return {
            team: self._place(
                part.target(*args, **values | {name: x[team] for name, x in by_team.items()})
            )
            for team in next(iter(by_team.values()))
        }

    def _inline(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._inline(item) for item in value]
        return self._call(value) if isinstance(value, Part) else value

    def _place(self, component: Any) -> Any:
        return component.to(self.device) if isinstance(component, nn.Module) else component

    def _offer(self, name: str, asker: Part) -> Any:
        if name in self._settings:
            return self._settings[name]
        if name not in self.plan.providers:
            table = name.removeprefix("make_")
            return self[table] if table == name else functools.partial(self.make, table)
        table = self.plan.providers[name]
        provider = self[table]
        fallbacks = {
            "actor_network": provider,
            "critic_network": getattr(provider, "value_network", _ABSENT),
            "value_network": getattr(provider, "critic_network", _ABSENT),
        }
        value = getattr(provider, name, fallbacks.get(name, _ABSENT))
        if value is _ABSENT and asker.options[name].required:
            raise UsageError(
                f"{asker.name!r} needs {name}, which the {table} "
                f"{self.plan.parts[table].name!r} does not have"
            )
        return value


def parse_device(name: str) -> torch.device:
    available = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        name = available.type if available else "cpu"
    try:
        device = torchrun.own_device(torch.device(name))
    except RuntimeError:
        raise UsageError(f"device = {name!r}: should be cpu, cuda, cuda:N, mps or auto") from None
    if device.type != "cpu" and (
        available is None
        or device.type != available.type
        or (device.index or 0) >= torch.accelerator.device_count()
    ):
        raise UsageError(f"device = {name!r}: torch finds no such device on this machine")
    return device


@contextlib.contextmanager
def building(recipe: Mapping[str, Any], folders: Sequence[str]) -> Iterator[Builder]:
    """A builder of `recipe`, whose user's modules are in `folders`, under its thread count."""
    added = [folder for folder in dict.fromkeys(folders) if folder not in sys.path]
    threads = torch.get_num_threads()
    sys.path.extend(added)
    try:
        plan = Plan(recipe, folders)
        torch.set_num_threads(plan.settings.threads or threads)
        with contextlib.closing(Builder(plan)) as builder:
            yield builder
    finally:
        torch.set_num_threads(threads)
        sys.path[:] = [folder for folder in sys.path if folder not in added]
