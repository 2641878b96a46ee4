"""Check a recipe against the signatures of its components, before anything is built."""

import contextlib
import re
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import rl_core
from rl_core import Options, UsageError, did_you_mean
from rl_train._recipe.settings import DEFAULT_NUM_ENVS, Arrangement, Settings

# In the order in which their `recipe_defaults` take precedence.
DEFAULT_NAMES = {
    "env": "gym",
    "loss": "ppo-clip",
    "module": "actor-critic",
    "learner": "on-policy",
    "collector": "steps",
    "estimator": "gae",
    "optimizer": "adam",
}
ROOTS = ("env", "module", "collector", "learner")
PROVIDES = {
    "env": ("observation_spec", "action_spec", "groups"),
    "module": ("actor_network", "critic_network", "value_network"),
}
SETTINGS_ON_OFFER = ("seed", "device", "compile", "rank", "evaluation")


@dataclass
class Part:
    """A checked table. In `values`, an inline component is a `Part` too."""

    name: str
    target: Callable[..., Any]
    options: Options
    values: dict[str, Any] = field(default_factory=dict)
    needs: list[str] = field(default_factory=list)
    arrangement: dict[str, Any] = field(default_factory=dict)

    def resolved(self) -> dict[str, Any]:
        """The table with its defaults filled in, as far as TOML can spell them."""
        table: dict[str, Any] = {"name": self.name}
        for key, option in self.options.items():
            spelt = isinstance(option.default, bool | int | float | str | tuple | list)
            if spelt and key not in self.needs:
                table[key] = option.default
        return _spell(table | self.values | self.arrangement)


def _spell(value: Any) -> Any:
    if isinstance(value, Part):
        return value.resolved()
    if isinstance(value, list | tuple):
        return [_spell(item) for item in value]
    if isinstance(value, Mapping):
        return {key: _spell(item) for key, item in value.items()}
    return "none" if value is None else value


def _unspell(value: Any, *, deep: bool) -> Any:
    """TOML has no null, so it is spelt "none"."""
    if deep and type(value) is list:
        return [_unspell(item, deep=True) for item in value]
    if deep and type(value) is dict:
        return {key: _unspell(item, deep=True) for key, item in value.items()}
    return None if isinstance(value, str) and value.lower() == "none" else value


def _takes_tables(annotation: Any) -> bool:
    """Whether an option is a table or a list of them, and so not an inline component."""
    origin, inner = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (list, Sequence) and inner:
        return any(map(_takes_tables, [inner[0], *typing.get_args(inner[0])]))
    return origin in (dict, Mapping)


def without_stale_options(recipe: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Where `changes` swap a table's component, the table less what the new one does not take."""
    result = dict(recipe)
    for table, values in recipe.items():
        name = changes.get(f"{table}.name")
        if isinstance(values, Mapping) and isinstance(name, str) and ":" not in name:
            with contextlib.suppress(UsageError):  # planning reports it
                if name != values.get("name", DEFAULT_NAMES.get(table)):
                    taken = {*Options(rl_core.load(table, name))}
                    taken.update(Options(Arrangement) if table == "env" else ())
                    result[table] = {key: x for key, x in values.items() if key in taken}
    return result


class Plan:
    """A recipe whose every name and value is known to be valid, and who needs what in it."""

    def __init__(self, recipe: Mapping[str, Any], folders: Sequence[str] = ()) -> None:
        self._recipe, self._folders = recipe, folders
        self._given = {key: dict(x) for key, x in recipe.items() if isinstance(x, Mapping)}
        self._defaults: dict[str, dict[str, Any]] = {}
        self._stray: tuple[str, str, str, Options] | None = None
        self.parts: dict[str, Part] = {}
        self.providers = {name: table for table, names in PROVIDES.items() for name in names}

        kinds = {c.kind for p in rl_core.list_plugins() for c in p.components} | {*DEFAULT_NAMES}
        for table, given in self._given.items():
            if table not in kinds and ":" not in str(given.get("name")):
                hint = did_you_mean(table, kinds - {"command", "recipe", "benchmark"})
                raise UsageError(f"a recipe has no table [{table}]. {hint}")
        top = {key: value for key, value in recipe.items() if key not in self._given}
        for key in top.keys() & kinds:
            raise UsageError(f'{key} must be a table, as in [{key}] with name = "..." below it')
        self.settings = Settings(**self._check(Options(Settings), top, "", "a recipe"))

        for table in [*DEFAULT_NAMES, *self._given]:
            if "name" in self._given.get(table, ()):
                self._load(table, self._given[table]["name"], table)
        for table in ROOTS:
            self._plan(table, ())
        unused = [table for table in self._given if table not in self.parts]
        self.listeners = [table for table in unused if self._is_listener(table)]
        self._refuse_strays()
        for table in self._given:
            if table not in self.parts:
                raise UsageError(f"nothing in this recipe uses the table [{table}]")

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned worker plans afresh, which imports the user's files there too."""
        return Plan, (self._recipe, self._folders)

    def resolved(self) -> dict[str, Any]:
        settings = {key: value for key, value in vars(self.settings).items() if value is not None}
        order = dict.fromkeys(["env", "module", "loss", "estimator", *self.parts])
        return settings | {key: self.parts[key].resolved() for key in order if key in self.parts}

    def _is_listener(self, table: str) -> bool:
        """Whether a table that nobody asks for implements hooks; if so, it is planned."""
        name = self._given[table].get("name")
        if name is None or not any(
            x.startswith("rl_") for x in dir(self._load(table, name, table))
        ):
            return False
        self._plan(table, ())
        return True

    def _load(self, kind: str, name: Any, label: str) -> Callable[..., Any]:
        if not isinstance(name, str):
            raise UsageError(f"{label}.name must be a string, not {name!r}")
        file = name.rpartition(":")[0]
        homes = [x for x in self._folders if file.endswith(".py") and Path(x, file).is_file()]
        try:
            target = rl_core.load(kind, str(Path(homes[0], name)) if homes else name)
        except UsageError as error:
            is_id = kind == "env" and re.search(r"-v\d+$", name)
            hint = f' A Gymnasium env is named as id = "{name}".' if is_id else ""
            raise UsageError(f"{label}.name: {error}{hint}") from error
        if label == kind:
            self.providers.update(dict.fromkeys(getattr(target, "provides", ()), kind))
            for table, values in getattr(target, "recipe_defaults", {}).items():
                self._defaults[table] = {**values, **self._defaults.get(table, {})}
        return target

    def _plan(self, table: str, asking: tuple[str, ...]) -> None:
        if table in asking:
            raise UsageError(f"the tables need each other: {' needs '.join([*asking, table])}")
        if table not in self.parts:
            defaults = {"name": DEFAULT_NAMES.get(table), **self._defaults.get(table, {})}
            given = self._given.get(table, {})
            self.parts[table] = self._part(table, table, given, defaults, (*asking, table))

    def _part(
        self,
        kind: str,
        label: str,
        given: Mapping[str, Any],
        defaults: Mapping[str, Any],
        asking: tuple[str, ...],
    ) -> Part:
        name = given.get("name", defaults.get("name"))
        if name is None:
            raise UsageError(f"[{label}] needs a name, which picks the {kind}")
        target = self._load(kind, name, label)
        part = Part(name, target, Options(target))
        values = {k: v for k, v in defaults.items() if k in part.options and k != "name"}
        own = part.options.get("num_envs")
        if label == "env" and own and not isinstance(own.default, int):
            values.setdefault("num_envs", DEFAULT_NUM_ENVS)
        values |= {key: value for key, value in given.items() if key != "name"}
        if label == "env":
            ours = [
                key for key in Options(Arrangement) if key in values and key not in part.options
            ]
            part.arrangement = self._arrangement({key: values.pop(key) for key in ours}, asking)
        for key in [key for key in values if key in part.options]:
            plain = _takes_tables(part.options[key].annotation)
            if not plain and (inline := self._inline(key, values[key], f"{label}.{key}", asking)):
                part.values[key] = inline
                del values[key]
        part.values |= self._check(part.options, values, label, f"the {kind} {name!r}")

        for key, option in part.options.items():
            if key in part.values or (key == "rank" and not option.required and option.default):
                continue  # a rank with a default of its own is some other rank
            table = self.providers.get(key, key.removeprefix("make_"))
            on_offer = table in self._given or table in self._defaults or table in DEFAULT_NAMES
            if key in SETTINGS_ON_OFFER or (on_offer and table != asking[-1]):
                part.needs.append(key)
                if key not in SETTINGS_ON_OFFER:
                    self._plan(table, asking)
            elif option.required:
                self._refuse_strays()
                others = [x for x in part.values if x not in part.options]
                if key.endswith("_network"):
                    raise UsageError(
                        f"the {kind} {name!r} needs a {key}, which this recipe's module does not "
                        "provide; leave out module.name to get one that does"
                    )
                found = f" (it was given {', '.join(others)})" if others else ""
                raise UsageError(f"the {kind} {name!r} needs {label}.{key}{found}. {option.doc}")
        return part

    def _arrangement(self, values: dict[str, Any], asking: tuple[str, ...]) -> dict[str, Any]:
        given = values.pop("transforms", [])
        values = self._check(Options(Arrangement), values, "env", "the env")
        if given in ([], (), "none"):
            return values
        tables = given if isinstance(given, list | tuple) else [given]
        tables = [{"name": x} if isinstance(x, str) else x for x in tables]
        if not (transforms := self._inline("transforms", tables, "env.transforms", asking)):
            raise UsageError(
                'each of env.transforms needs a name, as in [{ name = "frame-stack", N = 4 }]'
            )
        return values | {"transforms": transforms}

    def _inline(self, key: str, value: Any, label: str, asking: tuple[str, ...]) -> Any:
        """An inline component, or a list of them, whose kind is the key; else None."""

        def named(x: Any) -> bool:
            return isinstance(x, Mapping) and "name" in x

        if named(value):
            return self._part(key, label, value, {}, asking)
        if isinstance(value, list) and value and all(map(named, value)):
            kind = key.removesuffix("s")
            return [self._part(kind, f"{label}[{i}]", x, {}, asking) for i, x in enumerate(value)]
        return None

    def _check(
        self, options: Options, values: Mapping[str, Any], label: str, owner: str
    ) -> dict[str, Any]:
        """Check the values. Unknown keys wait until we know if another table would take them."""
        known = {}
        for key, value in values.items():
            if key not in options and not options.open:
                self._stray = self._stray or (label, key, owner, options)
                continue
            annotation = options[key].annotation if key in options else Any
            nullable = annotation is Any or type(None) in typing.get_args(annotation)
            known[key] = _unspell(value, deep=annotation is Any) if nullable else value
        return options.check(known, owner=owner, prefix=f"{label}." if label else "")

    def _refuse_strays(self) -> None:
        if self._stray:
            label, key, owner, options = self._stray
            full = {"lr": "learning_rate"}.get(key, key)
            homes = [
                f"in [{table}]" + f", as {full}" * (full != key)
                for table, part in self.parts.items()
                if full in part.options
            ]
            if key in Options(Arrangement) and not homes:
                homes = ["in [env]"]
            if key in Options(Settings):
                homes = ["at the top of the recipe, before any table"]
            hint = f"It belongs {homes[0]}." if homes else did_you_mean(key, options)
            raise UsageError(f"{owner} has no option {f'{label}.{key}'.lstrip('.')!r}. {hint}")
