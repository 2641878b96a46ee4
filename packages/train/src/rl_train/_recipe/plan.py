"""Check a recipe against the signatures of its components, before anything is built."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import rl_core
from rl_core import Options, Resolver, UsageError, did_you_mean, optional
from rl_train._compiling import can_compile, warn_of_eager
from rl_train._learn.torch_optimizer import TorchOptimizer, is_torch_optimizer
from rl_train._recipe import objects, schedules
from rl_train._recipe.auto_compile import repays_compiling
from rl_train._recipe.by_hand import is_built, with_held_parts
from rl_train._recipe.checked_table import (
    CheckedTable,
    hidden_options,
    take_run_defaults,
    takes_factory,
    takes_tables,
)
from rl_train._recipe.origin import Origin
from rl_train._recipe.secrets import Secrets
from rl_train._recipe.settings import DEFAULT_NUM_ENVS, Arrangement, Settings
from rl_train._recipe.tables import DEFAULT_NAMES, ENVS, ROOTS, options_of, served_keys
from rl_train._recipe.teams import TABLES, Role, RoleSettings, own_settings, with_fitting_module
from rl_train._recipe.tree import leaves
from rl_train._recipe.values import ValueChecker, naming_hint

log = logging.getLogger("rl_train")
_NEVER_TABLES = {"command", "recipe", "benchmark", "env-finder"}


class Plan:
    """A recipe whose every name and value is known to be valid, and who needs what in it.

    Args:
        recipe: As `objects.as_tables` leaves it.
        origin: Where its user's code is.
        only: Plan just these tables and what they need, as evaluating does.
    """

    def __init__(
        self, recipe: Mapping[str, Any], origin: Origin | None = None, only: Sequence[str] = ()
    ) -> None:
        self.recipe, self.origin, self._only = recipe, origin or Origin(), only
        recipe = with_held_parts(recipe)
        objects.refuse_absent(recipe, only or recipe)
        self._given = {key: dict(x) for key, x in recipe.items() if isinstance(x, Mapping)}
        self._defaults: dict[str, dict[str, Any]] = {}
        self._fallbacks: dict[str, dict[str, Any]] = {}
        self._check = ValueChecker(self.origin.any_none_is_null)
        self.parts: dict[str, CheckedTable] = {}
        self.secrets = Secrets()
        self.resolver = Resolver(
            [*DEFAULT_NAMES, *self._given], fill_defaults=self.origin.fills_plain_options
        )

        kinds = {c.kind for p in rl_core.list_plugins() for c in p.components} | {*DEFAULT_NAMES}
        top = {key: value for key, value in recipe.items() if key not in self._given}
        self._scheduled: dict[str, dict[str, Any]] = {}
        if "name" not in self._given.get("schedule", {}):  # with one, it is somebody's component
            self._scheduled = schedules.nested(self._given.pop("schedule", {}))
        roles = {} if "name" in self._given.get("teams", {}) else self._given.pop("teams", {})
        for table, given in self._given.items():
            name = given.get("name", "")
            if table not in {*kinds, *ENVS} and isinstance(name, str) and ":" not in name:
                known = {*kinds, *ENVS, "schedule", "teams"} - _NEVER_TABLES
                raise UsageError(f"a recipe has no table [{table}]. {did_you_mean(table, known)}")
        for key in top.keys() & kinds:
            raise UsageError(f'{key} must be a table, as in [{key}] with name = "..." below it')
        for key in (key for key, value in top.items() if not objects.is_data(value)):
            raise UsageError(f"{key} = {top[key]!r}: should be a number, a string or a table")
        self.settings = Settings(**self._check(Options(Settings), top, "", "a recipe"))

        for table in [*DEFAULT_NAMES, *self._given]:
            given = self._given.get(table, {})
            if "name" in given and not objects.is_absent(given["name"]) and table != "eval_env":
                self._load(table, given["name"], table)
        for table in only or (*ROOTS, "eval_env"):
            if table != "eval_env" or table in self._given:
                self._plan(table, ())
        others = [] if only else [table for table in self._given if table not in self.parts]
        self.listeners = [table for table in others if self._is_listener(table)]
        for table in others:  # what was built by hand is checkpointed, whoever holds it
            if is_built(self._given[table].get("name")) and self._is_held(table):
                self._plan(table, ())
        self.teams = {team: self._role(team, given) for team, given in roles.items()}
        self._check.refuse_unknown_keys(self.parts)
        for table in others:
            if table not in self.parts:
                raise UsageError(f"nothing in this recipe uses the table [{table}]")
        forms = {} if only else self._imported("schedule", self._scheduled)
        self.schedules = [*schedules.checked_schedules(forms, self.parts, self.settings.length)]
        for each, (team, role) in itertools.product(self.schedules, self.teams.items()):
            if {"name", each.option} & {*role.given.get(each.table, ())}:
                raise UsageError(f"schedule.{each.key} would override teams.{team}.{each.table}")
        self.chooses_compiling = self.settings.compile == "auto"
        if self.chooses_compiling:
            self._choose_compiling()
        elif self.settings.compile and not only and not can_compile():
            warn_of_eager("this run", "the plugin rl-compile is not installed")

    def take_new_defaults(self) -> None:
        """Give the tables the defaults that the origin has gained since they were planned."""
        inheriting = [
            (table, part)
            for role in self.teams.values()
            for table, part in role.parts.items()
            if "name" not in role.given[table]
        ]
        for table, part in (*self.parts.items(), *inheriting):
            taken = part.values | part.arrangement
            defaults = self.origin.tuned.get(table, {}) | take_run_defaults(part, self.origin)
            new = {key: value for key, value in defaults.items() if key not in taken}
            self._set_options(part, table, table, new, (table,))
        self._check.refuse_unknown_keys(self.parts)
        if self.chooses_compiling and "compile" not in self.parts["env"].needs:  # which is built
            self._choose_compiling()
        self.recipe = {**self.recipe, "compile": self.settings.compile}

    def _choose_compiling(self) -> None:
        """Settle `compile = "auto"`. The run records the choice, and keeps to it."""
        own = {f"{k}.{x}": y for k, role in self.teams.items() for x, y in role.parts.items()}
        choice = repays_compiling(self.parts | own, self.settings)
        self.settings = dataclasses.replace(self.settings, compile=choice)

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned worker plans afresh, which imports the user's files there too."""
        return _in_worker, (self.recipe, self.origin, self._only)

    def record(self, *, for_reopening: bool = False) -> tuple[dict[str, Any], dict[str, Any]]:
        """The recipe with every default filled in, as TOML can hold it; and its objects by key."""
        settings = {key: value for key, value in vars(self.settings).items() if value is not None}
        order = dict.fromkeys([*ENVS, "module", "loss", "estimator", *self.parts])
        tables = {
            key: self.parts[key].resolved(for_reopening=for_reopening)
            for key in order
            if key in self.parts
        }
        if "eval_env" in tables:  # only what differs, so that a change to the env reaches it
            tables["eval_env"] = {key: tables["eval_env"].get(key, []) for key in self.differences}
        if self.teams:
            tables["teams"] = {
                k: x.record(for_reopening=for_reopening) for k, x in self.teams.items()
            }
        if self._scheduled:
            tables["schedule"] = self._scheduled
        return objects.record(self.secrets.with_variables(settings | tables), self.origin)

    @property
    def differences(self) -> Mapping[str, Any]:
        """The table `[eval_env]`, as it was given."""
        return self._given.get("eval_env", {})

    def needs_of(self, table: str) -> dict[str, str]:
        """The names that building a table asks of others, at any depth, each with its table."""
        own = [role.parts[table] for role in self.teams.values() if table in role.parts]
        waiting, found = [self.parts[table], *own], dict[str, str]()
        while waiting:
            part = waiting.pop()
            new = {name: x for name, x in part.needs.items() if x and name not in found}
            found |= new
            waiting += [x for x in leaves(part.values) if isinstance(x, CheckedTable)]
            waiting += [self.parts[x] for x in new.values() if x != "env"]
        return found

    def given(self, table: str, team: str | None = None) -> list[str]:
        """The options that the recipe itself sets in a table, or for one team in it."""
        own = self.teams[team].given.get(table, {}) if team in self.teams else {}
        return [*own] if "name" in own else [*self._given.get(table, {}), *own]

    def _role(self, team: str, given: Any) -> Role:
        label = f"teams.{team}"
        settings = self._check(Options(RoleSettings), own_settings(label, given), label, "a team")
        if not self._only:
            given = with_fitting_module(label, given, self._given.get("module", {}), self._load)
        role = Role(given=given, **settings)
        for table in (x for x in TABLES if x in given and (x in self.parts or not self._only)):
            where, own = f"{label}.{table}", given[table]
            if table not in self.parts:
                raise UsageError(f"{where} has nothing to change: this recipe has no {table}")
            objects.refuse_absent({where: own}, [where])
            shared = {} if "name" in own else self._given.get(table, {})
            defaults = {} if "name" in own else self._defaults_of(table)
            values = self._imported(table, {**shared, **own})
            role.parts[table] = self._part(table, where, values, defaults, (table,))
            self.resolver.add(table, role.parts[table].target)
        return role

    def _is_held(self, table: str) -> bool:
        """Whether a part that nobody asks for may be in use inside one that was built by hand."""
        return any(
            part.built
            for other, part in self.parts.items()
            if other not in (*ENVS, "module", table)
        )

    def _is_listener(self, table: str) -> bool:
        """Whether a table that nobody asks for implements hooks; if so, it is planned."""
        name = self._given[table].get("name")
        if name is None:
            return False
        target = self._load(table, name, table)
        if not any(member.startswith("rl_") for member in dir(target)):
            return False
        self._plan(table, ())
        return True

    def _load(self, kind: str, name: Any, label: str) -> Any:
        target = name
        if isinstance(name, str):
            try:
                target = self.origin.load(kind, name)
            except UsageError as error:
                raise UsageError(f"{label}.name: {error}{naming_hint(kind, name)}") from error
        elif objects.is_data(name):
            raise UsageError(f"{label}.name must be a string, not {name!r}")
        if label == kind:
            self.resolver.add(kind, target)
            for table, values in optional.Part(target).recipe_defaults.items():
                self._defaults[table] = {**values, **self._defaults.get(table, {})}
            for table, values in optional.Part(target).recipe_fallbacks.items():
                self._fallbacks[table] = {**values, **self._fallbacks.get(table, {})}
        return target

    def _plan(self, table: str, asking: tuple[str, ...]) -> None:
        if table in asking:
            raise UsageError(f"the tables need each other: {' needs '.join([*asking, table])}")
        if table in self.parts:
            return
        objects.refuse_absent(self._given, [table])
        kind, given = table, self._imported(table, self._given.get(table, {}))
        if table == "eval_env":
            self._plan("env", asking)
            kind, given = "env", self._inherited(given.get("name")) | given
        self.parts[table] = self._part(kind, table, given, self._defaults_of(kind), (*asking, kind))

    def _defaults_of(self, kind: str) -> dict[str, Any]:
        set_by_parts = self._fallbacks.get(kind, {}) | self._defaults.get(kind, {})
        return {"name": DEFAULT_NAMES.get(kind), **set_by_parts}

    def _imported(self, table: str, values: dict[str, Any]) -> dict[str, Any]:
        with self.origin.sources.in_use():
            values = self.secrets.filled(table, values)
        return objects.imported(values, functools.partial(self.origin.load, table))

    def _inherited(self, name: Any) -> dict[str, Any]:
        """What `[eval_env]` takes from `[env]`: all, or for another component what that names."""
        given = self._imported("env", self._given.get("env", {}))
        if name is None or name == self.parts["env"].name:
            return given
        if is_built(name):
            return {key: x for key, x in given.items() if key == "transforms"}
        taken = {*Options(self._load("env", name, "eval_env")), *Options(Arrangement)}
        return {key: x for key, x in given.items() if key in taken}

    def _part(
        self,
        kind: str,
        label: str,
        given: Mapping[str, Any],
        defaults: Mapping[str, Any],
        asking: tuple[str, ...],
        *,
        deferred: bool = False,
    ) -> CheckedTable:
        name = given.get("name", defaults.get("name"))
        if name is None:
            raise UsageError(f"[{label}] needs a name, which picks the {kind}")
        target = self._load(kind, name, label)
        part = CheckedTable(
            name, target, options_of(kind, target, built=is_built(name)), deferred=deferred
        )
        values = self.origin.tuned.get(label, {}) | take_run_defaults(part, self.origin)
        values |= self._defaults_for(part, label, defaults)
        values |= {key: value for key, value in given.items() if key != "name"}
        served = served_keys(label, target)
        if isinstance(served, Options):
            ours = {x: values.pop(x) for x in served if x in values and x not in part.options}
            part.arrangement = self._arrangement(part, label, served, ours, asking)
        owner = self._set_options(part, kind, label, values, asking)

        needs = self.resolver.needs(part.options, asking[-1], part.values)
        for key, option in part.options.items():
            if key in needs:
                part.needs[key] = needs[key]
                if table := needs[key]:
                    self._plan(table, asking)
            elif option.required and key not in part.values and not deferred:
                self._check.refuse_unknown_keys(self.parts)
                others = [x for x in part.values if x not in part.options]
                if key.endswith("_network"):
                    raise UsageError(
                        f"{owner} needs a {key}, which this recipe's module does not "
                        "provide; leave out module.name to get one that does, or list the "
                        "attribute in your own module's `provides`"
                    )
                found = f" (it was given {', '.join(others)})" if others else ""
                raise UsageError(f"{owner} needs {label}.{key}{found}. {option.doc}")
        return part

    def _set_options(
        self,
        part: CheckedTable,
        kind: str,
        label: str,
        values: Mapping[str, Any],
        asking: tuple[str, ...],
    ) -> str:
        """Check these values and give them to the part. Returns what errors call the part."""
        owner = f"the {kind} {part.label!r}" + ", which is built already," * part.built
        plain = dict(values)
        for key, option in part.options.items():
            if key in values and not takes_tables(option.annotation):
                deferred = takes_factory(option.choices)
                if inline := self._inline(key, values[key], f"{label}.{key}", asking, deferred):
                    part.values[key] = inline
                    del plain[key]
        part.values |= self._check(part.options, plain, label, owner)
        return owner

    def _defaults_for(
        self, part: CheckedTable, label: str, defaults: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Return the defaults that other components set for this table, and that the part takes."""
        applying = set(part.options)
        if label == "optimizer" and is_torch_optimizer(part.target):
            served = Options(TorchOptimizer)
            defaults = {key: option.default for key, option in served.items()} | {**defaults}
            # An `eps` that was chosen for Adam may mean something else to another optimiser.
            applying = {*served, *(applying if part.name == defaults["name"] else ())}
        values = {key: x for key, x in defaults.items() if key in applying and key != "name"}
        for key in () if self._only else hidden_options(part, defaults):
            log.warning(
                "%s does not take %s.%s, so it misses this recipe's default of %r; let its "
                "constructor pass on **options",
                *(part.label, label, key, defaults[key]),
            )
        own = part.options.get("num_envs")
        if label in ENVS and own and not isinstance(own.default, int):
            values.setdefault("num_envs", DEFAULT_NUM_ENVS)
        return values

    def _arrangement(
        self,
        part: CheckedTable,
        label: str,
        served: Options,
        values: dict[str, Any],
        asking: tuple[str, ...],
    ) -> dict[str, Any]:
        given = values.pop("transforms", [])
        values = self._check(served, values, label, f"the {asking[-1]}")
        if part.built and values.get("num_workers"):
            raise UsageError("env.num_workers needs a class or a function, to make an env in each")
        if given in ([], (), "none"):
            return values
        tables = given if isinstance(given, list | tuple) else [given]
        tables = [x if isinstance(x, Mapping) else {"name": x} for x in tables]
        if not (transforms := self._inline("transforms", tables, "env.transforms", asking)):
            raise UsageError(
                'each of env.transforms needs a name, as in [{ name = "frame-stack", N = 4 }]'
            )
        return values | {"transforms": transforms}

    def _inline(
        self, key: str, value: Any, label: str, asking: tuple[str, ...], deferred: bool = False
    ) -> CheckedTable | list[Any] | None:
        """An inline component, or a list that holds some, whose kind is the key."""
        if isinstance(value, dict) and "name" in value:
            return self._part(key, label, value, {}, asking, deferred=deferred)
        tables = [x for x in value if isinstance(x, dict)] if isinstance(value, list) else []
        if tables and all("name" in table for table in tables):
            kind = key.removesuffix("s")
            return [
                self._part(kind, f"{label}[{i}]", x, {}, asking) if isinstance(x, dict) else x
                for i, x in enumerate(value)
            ]
        return None


def _in_worker(recipe: Mapping[str, Any], origin: Origin, only: Sequence[str]) -> Plan:
    origin.make_importable()  # for good: a worker has one plan for all its life
    return Plan(recipe, origin, only)
