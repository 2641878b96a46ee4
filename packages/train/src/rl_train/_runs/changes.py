"""What has changed since a checkpoint was taken, and whether its run can go on with that."""

import contextlib
import hashlib
import json
import logging
import reprlib
import tomllib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import tomli_w
import torch
from torch import nn

from rl_core import UsageError, optional
from rl_train._processes.randomness import own_randomness
from rl_train._recipe import objects, tree
from rl_train._recipe.build import Builder
from rl_train._recipe.by_hand import by_team
from rl_train._recipe.plan import Plan
from rl_train._runs import provenance
from rl_train._runs.run_folder import Stored
from rl_train._runs.trust import Untrusted

log = logging.getLogger("rl_train")
_UNSET = "none"
_LONG = 10_000  # characters
_EPISODES = ("env", "collector")  # the tables whose saved state holds their old options too


def setup_of(stored: Stored) -> dict[str, Any]:
    """What a checkpoint notes of how it was trained."""
    return {
        "recipe": _brief(stored.recipe),
        "digests": provenance.digests(stored.info),
        "evaluated": stored.recipe.get("eval_frames", _UNSET) != _UNSET,
    }


def with_changes(
    recipe: Mapping[str, Any], keys: Iterable[str], recorded: Mapping[str, Any]
) -> dict[str, Any]:
    """`recipe` with `recorded`'s values for these dotted keys. The rest stays as it was written."""
    result = objects.as_tables(recipe)
    for dotted in keys:
        table, key, *_ = [*dotted.split("."), None]
        whole = key in (None, "name") or table not in recipe
        place, source, name = (
            (result, recorded, table) if whole else (result[table], recorded[table], key)
        )
        if name in source:
            place[name] = source[name]
        else:
            place.pop(name, None)
    return result


@dataclass
class Changes:
    """How a run's recipe and files differ from those that a checkpoint was trained with."""

    before: dict[str, Any]
    values: dict[str, tuple[Any, Any]]
    """The old and the new value, under "key" or "table.key"."""
    digests: dict[str, str]

    @classmethod
    def since(cls, setup: Mapping[str, Any], recipe: Mapping[str, Any]) -> Self:
        before = tomllib.loads(setup["recipe"])
        old, new = _by_key(before), _by_key(tomllib.loads(_brief(recipe)))
        pairs = {key: (old.get(key, _UNSET), new.get(key, _UNSET)) for key in old | new}
        # NaN differs from itself, and 1 is 1.0.
        values = {key: (x, y) for key, (x, y) in pairs.items() if x != y and repr(x) != repr(y)}
        return cls(before, values, setup["digests"])

    def in_tables(self, *tables: str) -> list[str]:
        return [key for key in self.values if key.partition(".")[0] in tables]

    def describe(self, keys: Iterable[str] | None = None) -> str:
        return ", ".join(
            "{} from {} to {}".format(key, *map(reprlib.repr, self.values[key]))
            for key in (self.values if keys is None else keys)
        )

    def refuse_fixed(self, plan: Plan) -> None:
        """Refuse what the recipes alone show to be unsafe, before anything is built."""
        changeable = optional.Module(plan.parts["module"].target).changeable_options
        for key, (old, new) in self.values.items():
            table, _, option = key.partition(".")
            if key == "seed":
                raise self._refusal([key], "the random generators go on from their saved state")
            if key in ("init_from", "init_checkpoint"):
                raise self._refusal([key], "it has weights of its own by now")
            if key == "env.sides":
                raise self._refusal(
                    [key], "its networks and its rewards were made for the old ones"
                )
            if table == "teams" and (fixed := _fixed_for_a_team(old, new, changeable)):
                raise self._refusal([key], f"its {fixed} is settled when the run starts")
            if table == "teams" and bool(plan.teams) != ("teams" in self.before):
                raise self._refusal([key], "the weights are laid out by that table")
            if option == "name" and table in plan.parts.keys() - {"eval_env", *plan.listeners}:
                raise self._refusal([key], f"the saved state is the old {table}'s")
            if table == "module" and option not in changeable:
                raise self._refusal([key], "the weights were trained with the old value")
            if option == "param_groups" and _names(old) != _names(new):
                raise self._refusal([key], "the optimiser's state is saved by these groups")

    def refuse_overwritten(self, builder: Builder, recipe: Mapping[str, Any]) -> None:
        """Refuse an option that only sets a network's first state, as a KL penalty's beta does.

        The checkpoint would replace that, so it is found by building the part with each value.
        """
        for key in self.values:
            table, _, option = key.partition(".")
            built = "loss" if table == "teams" else table
            parts = [x for x in by_team(builder.built.get(built)) if isinstance(x, nn.Module)]
            if not parts or table in ("module", *_EPISODES) or table not in self.before:
                continue
            earlier = {name: x for name, x in recipe[table].items() if name != option}
            earlier |= {name: x for name, x in self.before[table].items() if name == option}
            other = builder.variant({**recipe, table: earlier})
            if not _same(*(_first_state(each, built) for each in (builder, other))):
                raise self._refusal([key], f"the {built}'s saved state takes its place")

    def restarts_episodes(self, info: Mapping[str, Any]) -> str | None:
        """Why the saved envs no longer are what the recipe and its files would make, if so."""
        causes = [f"{path} has changed" for path in provenance.changed(self.digests, info)]
        if keys := [*self.in_tables(*_EPISODES), *self.values.keys() & {"schedule.env"}]:
            causes.append(f"the recipe has changed {self.describe(keys)}")
        return " and ".join(causes) or None

    def warn_of_differences(self, info: Mapping[str, Any]) -> None:
        """Warn whoever uses the checkpoint's policy that its files or options have changed."""
        for path in provenance.changed(self.digests, info):
            log.warning(
                "%s has changed since this checkpoint was trained, so results may differ", path
            )
        if keys := self.in_tables("env", "module"):
            log.warning("since this checkpoint, the recipe has changed %s", self.describe(keys))

    @contextlib.contextmanager
    def explaining_load_errors(self) -> Iterator[None]:
        """If a checkpoint does not load and options have changed, refuse those changes."""
        try:
            yield
        except Untrusted:
            raise
        except (ValueError, RuntimeError, LookupError) as error:
            if keys := [key for key in self.values if "." in key]:
                reason = " ".join(str(error).split()).rstrip(".")
                reason = f"with at least one of these, {reason}" if keys[1:] else reason
                raise self._refusal(keys, reason) from error
            raise

    def _refusal(self, keys: list[str], reason: str) -> UsageError:
        return UsageError(
            f"a resumed run cannot change {self.describe(keys)}: {reason}. "
            "Keep the old value, or train a new run."
        )


def _brief(recipe: Mapping[str, Any]) -> str:
    """Write a recipe as TOML, with a digest for each long value, such as a list of prompts."""

    def short(value: object) -> object:
        text = json.dumps(value, default=str).encode()
        return value if len(text) <= _LONG else f"sha256 {hashlib.sha256(text).hexdigest()}"

    return tomli_w.dumps(
        {
            table: {key: short(x) for key, x in values.items()} if type(values) is dict else values
            for table, values in recipe.items()
        }
    )


def _by_key(recipe: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in recipe.items():
        flat |= {f"{key}.{x}": y for x, y in value.items()} if type(value) is dict else {key: value}
    return flat


def _fixed_for_a_team(old: object, new: object, changeable: Collection[str]) -> str | None:
    before, now = (tree.flat(x) if isinstance(x, dict) else {} for x in (old, new))
    for key in (key for key in before | now if before.get(key) != now.get(key)):
        table, _, option = key.partition(".")
        if option in ("", "name") or (table == "module" and option not in changeable):
            return key
    return None


def _names(groups: object) -> list[str]:
    return list(groups) if isinstance(groups, dict) else []


def _first_state(builder: Builder, table: str) -> list[dict[str, Any]]:
    with own_randomness(builder.device):
        return [part.state_dict() for part in by_team(builder.make(table))]


def _same(one: object, other: object) -> bool:
    try:
        torch.testing.assert_close(one, other, rtol=0, atol=0, equal_nan=True)
    except AssertionError:
        return False
    except (TypeError, ValueError):  # a state that is not of numbers cannot be judged
        pass
    return True
