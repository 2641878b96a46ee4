"""Build a plan's components in dependency order, giving each what it asks for by name."""

import contextlib
import copy
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from rl_core import (
    Env,
    Module,
    Optimizer,
    SerialEnv,
    Spec,
    UsageError,
    did_you_mean,
    distributed,
    networks_in,
    optional,
    sides_by_team,
)
from rl_train._collect.team_modules import TeamModules
from rl_train._compiling import can_compile
from rl_train._learn.torch_optimizer import (
    TorchOptimizer,
    build_torch_optimizer,
    is_torch_optimizer,
)
from rl_train._processes import torchrun
from rl_train._processes.parallel_env import ParallelEnv
from rl_train._recipe.bounds import Bounds, with_bounds
from rl_train._recipe.by_hand import named_parts
from rl_train._recipe.checked_table import CheckedTable
from rl_train._recipe.critics import share_critic
from rl_train._recipe.growth import Growth
from rl_train._recipe.origin import Origin
from rl_train._recipe.plan import Plan
from rl_train._recipe.settings import Arrangement
from rl_train._recipe.sizes import build_if_it_fits
from rl_train._recipe.teams import TABLES, learning_rates, refuse_divided_side
from rl_train._recipe.tree import mapped


class Builder:
    """`builder[table]` is that table's component, built on first use."""

    def __init__(self, plan: Plan, rank: int | None = None) -> None:
        self.plan, self.rank = plan, distributed.rank() if rank is None else rank
        self.device = parse_device(plan.settings.device)
        self._process = os.getpid()
        self.built: dict[str, Any] = {}
        self.fill_module: Callable[[nn.Module], None] | None = None
        """Gives the module its first weights, before anything is built on it."""
        self.action_bounds: Bounds = {}
        """The bounds that the module's weights were trained with, if they were trained before."""
        self.growth = Growth(plan.origin)
        self._borrowed: set[str] = set()  # built by hand, and so the user's to close
        self._settings = {
            "seed": plan.settings.seed,
            "device": self.device,
            "rank": self.rank,
            "evaluation": False,
        }

    @property
    def compiles(self) -> bool:
        return bool(self.plan.settings.compile) and can_compile()

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned worker gets the plan, and none of what has been built."""
        return _in_worker, (self.plan, self.rank)

    def __getitem__(self, table: str) -> Any:
        if table not in self.built:
            part = self.plan.parts[table]
            if table == "loss" and "module" in self.plan.parts:
                self["module"]  # which a loss that was built by hand does not ask for
            if part.built:
                self._borrowed.add(table)
            if part.built and table == "env":
                self.built[table] = self._make_rows(part, {}, first=part.target)
            else:
                self.built[table] = (
                    part.target if part.built and table not in TABLES else self.make(table)
                )
            if table == "estimator" and not part.built and "loss" in self.plan.parts:
                share_critic(self["loss"], self.built[table], self["module"])
            if table in ("module", "loss"):
                for name, each in named_parts({table: self.built[table]}):
                    self.growth.note(name, networks_in(each))
            if table == "module" and self.fill_module:
                self.fill_module(self.built[table])
        return self.built[table]

    @property
    def action_spec(self) -> Spec:
        """The env's action spec, with the bounds that the module's weights were trained with."""
        spec: Spec = self["env"].action_spec
        return with_bounds(spec, self.action_bounds) if self.action_bounds else spec

    def make(self, table: str, /, *args: Any, **changes: Any) -> Any:
        """A new component from a table. Components ask for this as `make_<table>`."""
        part = self.plan.parts[table]
        if table in ("env", "eval_env"):
            return self._make_env(table, changes)
        if table == "optimizer" and is_torch_optimizer(part.target):
            return self._make_torch_optimizer(part, *args, **changes)
        if self.plan.teams and table in TABLES:
            return self._make_by_team(table, changes)
        if table == "module":
            return self._make_module(part, changes)
        if table == "learner":
            changes = learning_rates(self.plan.teams, part) | changes
        return self._call(part, *args, **changes)

    def variant(self, recipe: Mapping[str, Any], only: Sequence[str] = ()) -> "Builder":
        """Return a builder of another recipe, which shares the components of this one."""
        other = Builder(Plan(recipe, self.plan.origin, only))
        other.built, other.action_bounds, other.growth = self.built, self.action_bounds, self.growth
        return other

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for table in (table for table in self.built if table not in self._borrowed):
                stack.callback(optional.Part(self.built[table]).close)

    def _make_module(self, part: CheckedTable, changes: dict[str, Any]) -> nn.Module:
        if "evaluation" in part.needs:
            changes = {"evaluation": "learner" not in self.plan.parts, **changes}
        make = functools.partial(self._sized, part, part.target)
        module = part.target if part.built else self._fill(part, make, changes)
        self._check_module(part, module)
        for buffer in module.buffers():
            # One that is taken from a spec repeats its memory, and could not be written to.
            if not is_lazy(buffer) and buffer.layout == torch.strided and 0 in buffer.stride():
                buffer.data = buffer.clone(memory_format=torch.contiguous_format)
        return module

    def _make_by_team(self, table: str, changes: dict[str, Any]) -> object:
        """With `[teams]`, each team has a module of its own, and a loss unless it is frozen."""
        roles, teams = self.plan.teams, [team for team in self["env"].groups if team]
        for team in (team for team in roles if team not in teams):
            hint = did_you_mean(team, teams) if teams else "It has one agent."
            raise UsageError(f"teams.{team}: the env has no such team. {hint}")
        frozen = [team for team, role in roles.items() if role.frozen]
        if len(frozen) == len(teams):
            raise UsageError("every team is frozen, so there is nothing to train")
        parts = dict.fromkeys(teams, self.plan.parts[table])
        parts |= {team: role.parts[table] for team, role in roles.items() if table in role.parts}
        for part in parts.values():
            if part.built or (table == "module" and "groups" not in part.needs):
                why = "was built by hand" if part.built else "takes no groups"
                raise UsageError(
                    f"[teams] cannot build the {table} {part.label!r} for one team: it {why}"
                )
        if table == "module":
            modules = {k: self._make_module(x, changes | {"groups": [k]}) for k, x in parts.items()}
            return TeamModules(modules, frozen)
        whole, made = self["module"], {}
        sides = sides_by_team(self["env"], whole)
        try:
            for team in (team for team in teams if team not in frozen):
                side, part = sides[team], parts[team]
                if optional.Loss(part.target).learns_whole_side and side.seats:
                    refuse_divided_side(side, roles)
                    if not side.is_first:
                        continue
                self.built["module"] = whole.teams[team]
                own = self._call(part, **changes, **{"side": side} if "side" in part.needs else {})
                made[team] = own[team] if type(own) is dict else own
        finally:
            self.built["module"] = whole
        return made

    def _check_module(self, part: CheckedTable, module: object) -> None:
        if not (isinstance(module, nn.Module) and isinstance(module, Module)):
            raise UsageError(
                f"the module {part.label!r} must be an nn.Module over TensorDicts, with "
                "in_keys and out_keys; rl_core.nn.Actor makes a policy of a plain network"
            )
        weight = next(module.parameters(), None)
        if part.built and weight is not None and weight.device.type != self.device.type:
            # Moving it would leave behind the optimiser and the collector that were built on it.
            raise UsageError(
                f"the module was built on {weight.device}, but the recipe's device is {self.device}"
            )

    def _make_torch_optimizer(
        self, part: CheckedTable, parameters: list[Any], rate: float, /, **changes: Any
    ) -> Optimizer:
        guards = {key: changes.pop(key, value) for key, value in part.arrangement.items()}
        if not part.built:
            make = functools.partial(build_torch_optimizer, part.target, parameters, rate)
            return TorchOptimizer(self._fill(part, make, changes), **guards)
        optimizer = TorchOptimizer(part.target, **guards)
        if any(isinstance(x, dict) for x in parameters) or {*parameters}.isdisjoint(
            optimizer.parameters
        ):
            raise UsageError(
                "an optimizer that was built by hand must hold the loss's parameters, in groups of "
                "its own; for teams or learner.param_groups, give its class"
            )
        return optimizer

    def _make_env(self, table: str, changes: dict[str, Any]) -> Env:
        """An env with one batch axis, spread over workers if the recipe asks for them."""
        part = self.plan.parts[table]
        arranged = Arrangement(**part.arrangement)
        count = changes.get("num_envs", part.values.get("num_envs", arranged.num_envs))
        if "num_envs" in part.options and "num_envs" not in {**part.values, **changes}:
            count = part.options["num_envs"].default
        if not arranged.num_workers or count == 1 or changes.get("render_mode"):
            return self._make_rows(part, changes)
        workers = min(arranged.num_workers, count)
        shares = [len(range(index, count, workers)) for index in range(workers)]
        return ParallelEnv(
            workers,
            [functools.partial(self._make_share, table, changes | {"num_envs": x}) for x in shares],
            concatenate=True,
            worker_timeout=arranged.worker_timeout,
            mp_start_method=arranged.mp_start_method,
        )

    def _make_share(self, table: str, changes: dict[str, Any]) -> Env:
        return self._make_rows(self.plan.parts[table], changes)

    def _make_rows(
        self, part: CheckedTable, changes: dict[str, Any], first: Env | None = None
    ) -> Env:
        """An env that has no batch axis and no `num_envs` of its own is copied by `SerialEnv`."""
        if os.getpid() != self._process:  # a forked worker cannot use an accelerator
            self.device = self._settings["device"] = torch.device("cpu")
        defaults: dict[str, Any] = {"num_envs": 1} if part.built else {}
        arranged = Arrangement(**defaults | part.arrangement)
        loss = None if changes.get("evaluation") else self.plan.parts.get("loss")
        keep_raw = loss is not None and optional.Loss(loss.target).reads_raw_observation
        changes = {k: x for k, x in changes.items() if k != "evaluation" or k in part.options}
        count = None if "num_envs" in part.options else changes.pop("num_envs", arranged.num_envs)
        another: Callable[[], Env] = functools.partial(self._call, part, **changes)
        if part.built:
            another = functools.partial(_copy_env, part.target)
        env = one = another() if first is None else first
        if not hasattr(env, "batch_size"):
            how = (
                f'name it as id = "{part.name}"'
                if isinstance(part.name, str)
                else 'give it as {"id": ...}'
            )
            raise UsageError(
                f"the env {part.label!r} has no batch_size, so it is not an rl_core.Env. "
                f"If it is a Gymnasium or PettingZoo env, {how}. A simulator that steps many "
                'copies at once is the id of name = "batched".'
            )
        if count and len(env.batch_size) and "num_envs" in part.arrangement:
            raise UsageError(f"the env {part.label!r} batches itself and takes no env.num_envs")
        if count and not len(env.batch_size):
            env = SerialEnv(count, [lambda: one, *[another] * (count - 1)])
        if not arranged.transforms:
            return env
        transformed = self.plan.origin.load("adapter", "transformed")
        with contextlib.ExitStack() as on_failure:
            if not part.built:
                on_failure.callback(optional.Env(env).close)
            env = transformed(env, self._inline(arranged.transforms), keep_raw=keep_raw)
            on_failure.pop_all()
        return env

    def _call(self, part: CheckedTable, /, *args: Any, **changes: Any) -> Any:
        if part.built:
            return part.target
        if part.deferred:
            return self._fill(part, functools.partial(functools.partial, part.target), changes)
        return self._fill(part, functools.partial(part.target, *args), changes)

    def _sized(self, part: CheckedTable, make: Callable[..., Any], /, **values: Any) -> Any:
        trains = "learner" in self.plan.parts
        return build_if_it_fits(functools.partial(make, **values), part, self.device, trains)

    def _fill(self, part: CheckedTable, target: Callable[..., Any], changes: dict[str, Any]) -> Any:
        values = {key: self._inline(x) for key, x in part.values.items() if key not in changes}
        needs = {name: part.options[name].required for name in part.needs if name not in changes}
        if "action_spec" in needs:
            values["action_spec"] = self.action_spec
            del needs["action_spec"]
        with self.plan.origin.sources.in_use():
            made = self.plan.resolver.call(
                target, values | changes, needs, self._supply, owner=repr(part.label)
            )
        for each in made.values() if type(made) is dict else [made]:  # a dict has one for each team
            if isinstance(each, nn.Module):
                each.to(self.device)
        return made

    def _inline(self, value: object) -> object:
        return mapped(lambda x: self._call(x) if isinstance(x, CheckedTable) else x, value)

    def _supply(self, name: str) -> object:
        if name == "compile":
            return self.compiles
        if name in self._settings:
            return self._settings[name]
        table = name.removeprefix("make_")
        return self[table] if table == name else functools.partial(self.make, table)


def _copy_env(env: Env) -> Env:
    try:
        return copy.deepcopy(env)
    except Exception as error:  # whatever the env holds may refuse in its own way
        raise UsageError(
            f"evaluation and workers need envs of their own, and the env that was built by hand "
            f"cannot be copied ({type(error).__name__}: {error}); give a function that makes it"
        ) from error


def _in_worker(plan: Plan, rank: int) -> Builder:
    plan.settings = dataclasses.replace(plan.settings, device="cpu")
    return Builder(plan, rank)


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
def building(
    recipe: Mapping[str, Any], origin: Origin, only: Sequence[str] = ()
) -> Iterator[Builder]:
    """A builder of `recipe`, with its user's code importable and under its thread count."""
    with contextlib.ExitStack() as stack:
        stack.callback(origin.make_importable())
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        builder = Builder(Plan(recipe, origin, only))
        torch.set_num_threads(builder.plan.settings.threads or torch.get_num_threads())
        if builder.device.type != "cpu" and builder.device.index is not None:
            # Whatever waits for "the device", or makes a tensor on it, then means this one.
            stack.enter_context(torch.accelerator.device_index(builder.device.index))
        if builder.device.type == "cuda":  # or a convolution's gradient would not repeat
            cudnn = torch.backends.cudnn
            stack.callback(setattr, cudnn, "deterministic", cudnn.deterministic)
            cudnn.deterministic = True
        yield stack.enter_context(contextlib.closing(builder))
