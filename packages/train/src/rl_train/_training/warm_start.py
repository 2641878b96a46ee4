"""`init_from`: starting from another run's weights, as a whole or team by team."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from rl_core import Env, UsageError, distributed, find_file, optional, remember
from rl_train._collect.team_modules import TeamModules
from rl_train._deploy.fit import reseated
from rl_train._recipe.build import Builder
from rl_train._recipe.plan import Plan
from rl_train._runs import checkpoints, component_state, run_folder
from rl_train._runs.env_statistics import EnvStatistics
from rl_train._runs.learnt import Learnt

_DEVIATION = "log_std_init"  # if a recipe gives another, it replaces the deviation that was learnt


def is_warm(plan: Plan) -> bool:
    return any(x.init_from is not None for x in (plan.settings, *plan.teams.values()))  # type: ignore[attr-defined]


class WarmStart:
    """Loads the module before any other part is built, so that targets and references copy it.

    Args:
        builder: Of a recipe that has `init_from`, at its top or for a team.
        own_copy: The run's copy of those weights, if it is being resumed.
    """

    def __init__(self, builder: Builder, own_copy: checkpoints.Checkpoint | None) -> None:
        self._builder, self._plan, self._own_copy = builder, builder.plan, own_copy
        self._layers: dict[str, Any] = {}  # how the other run's networks had grown
        self._carried: dict[str | None, tuple[str, dict[str, Tensor]]] = {}  # by team
        for table, part in self._plan.parts.items():
            if part.built and table in ("loss", "learner", "collector"):
                raise UsageError(
                    f"init_from cannot reach the copies of the networks that a {table} built by "
                    "hand may hold; build it on load_policy(run).module, or give its class"
                )

    def module_options(self) -> dict[str, Any] | None:
        """Those of the run that the whole module starts from, if that is there."""

        def read() -> dict[str, Any] | None:
            name = self._plan.settings.init_from
            with contextlib.suppress(UsageError):  # loading the weights will report it
                if name is not None and (source := self._locate(name)):
                    return dict(run_folder.read(source).recipe.get("module", {}))
            return None

        return distributed.on_rank_zero(read)

    def action_bounds(self) -> dict[str, str]:
        """Those that the weights were trained with, each team's from its own source."""

        def read() -> dict[str, str]:
            bounds: dict[str, str] = {}
            roles: dict[str | None, Any] = {None: self._plan.settings, **self._plan.teams}
            for team, settings in roles.items():
                if settings.init_from is not None and (source := self._locate(settings.init_from)):
                    find = functools.partial(checkpoints.for_weights, source, _which(settings))
                    with contextlib.suppress(UsageError):  # loading the weights will report it
                        noted = checkpoints.reading(source, find).setup.get("action_bounds", {})
                        noted = self._as_own(team, noted)
                        bounds |= {k: x for k, x in noted.items() if team in (None, *k.split("."))}
            return bounds

        return distributed.on_rank_zero(read)

    def load_weights(self, module: nn.Module) -> None:
        by_team = module.teams if isinstance(module, TeamModules) else {None: module}
        try:
            if own_copy := self._own_copy:
                self._grow(lambda: own_copy)
                load = functools.partial(_load, own_copy, module, dict)
                component_state.load_on_all_ranks(module, load)
                return
            for team, own in by_team.items():
                self._load_from_source(team, own)
        except UsageError as error:
            raise UsageError(f"init_from: {' '.join(str(error).split())}") from error

    def grow_losses(self) -> None:
        """Give them the layers that the other run's had gained, where they are built alike."""
        with contextlib.suppress(UsageError):
            self._builder.growth.repeat({k: x for k, x in self._layers.items() if k != "module"})

    def carry_over(self, learnt: Learnt, statistics: EnvStatistics) -> None:
        """Take what else was learnt."""
        for team, (name, saved) in distributed.on_rank_zero(lambda: self._carried).items():
            learnt.take(saved, name, functools.partial(_is_of_team, team))
            try:
                statistics.load(saved)
            except UsageError as error:
                raise UsageError(f"init_from: {error}") from error

    def _grow(self, find: Callable[[], checkpoints.Checkpoint]) -> None:
        self._layers = distributed.on_rank_zero(lambda: find().added_layers())
        self._builder.growth.repeat(self._layers)

    def _load_from_source(self, team: str | None, module: nn.Module) -> None:
        role = self._plan.teams.get(team or "")
        settings = role if role and role.init_from else self._plan.settings
        if (name := settings.init_from) is None:
            return
        env = self._builder["env"]
        source, differing = distributed.on_rank_zero(lambda: self._find(name, team, env))
        other_module = differing.get("name")
        which = _which(settings)

        def choose(saved: dict[str, Any]) -> dict[str, Any]:
            return _of_team(team, self._source_team(team), module, self._as_own(team, saved))

        if team is None:
            find = functools.partial(checkpoints.for_weights, source, which)
            self._grow(lambda: checkpoints.reading(source, find))

        def load() -> None:
            checkpoint = checkpoints.for_weights(source, which)
            try:
                self._carried[team] = name, self._as_own(team, _load(checkpoint, module, choose))
            except UsageError as error:
                if other_module and isinstance(error.__cause__, RuntimeError):
                    raise UsageError(f"{name} was trained with {other_module}") from error
                raise

        given = self._plan.given("module", team)
        is_new = _DEVIATION in differing and _DEVIATION in given
        deviations = {
            k: x.clone()
            for k, x in module.state_dict().items()
            if is_new and k.endswith(".log_std")
        }
        component_state.load_on_all_ranks(module, lambda: checkpoints.reading(source, load))
        if deviations:
            module.load_state_dict(deviations, strict=False)
        if (restart := optional.Module(module).restart) and not (role and role.frozen):
            # A run that is stopped before its first checkpoint comes here with its defaults filled.
            with self._plan.origin.sources.in_use():
                restart(remember(f"module options of {team}", given))

    def _source_team(self, team: str | None) -> str | None:
        role = self._plan.teams.get(team or "")
        return role.init_team if role and role.init_team else team

    def _as_own(self, team: str | None, saved: Mapping[str, Any]) -> dict[str, Any]:
        """The other run's entries, with those of the team that this one starts from as its own."""
        if (source := self._source_team(team)) == team:
            return dict(saved)
        ours, theirs = (
            re.compile(rf"(?<![^./]){re.escape(str(x))}(?=[./])") for x in (team, source)
        )
        return {theirs.sub(str(team), key): x for key, x in saved.items() if not ours.search(key)}

    def _locate(self, name: str) -> Path | None:
        """The other run is not among this one's files, since it is not needed again."""
        with dataclasses.replace(self._plan.origin.sources, files={}).in_use():
            return find_file(name)

    def _find(self, name: str, team: str | None, env: Env) -> tuple[Path, dict[str, str]]:
        """The run, and the harmless differences of its module by key: a subclass fits, for one."""
        plan, differing = self._plan, dict[str, str]()
        if (source := self._locate(name)) is None:
            raise UsageError(f"there is no run at {name}")
        stored = run_folder.read(source)
        seats = {k: x for k, x in stored.info.get("group_map", {}).items() if team in (None, k)}
        if fault := reseated(seats, env):
            raise UsageError(f"in {name}, {fault}")
        recipes = stored.recipe, plan.record()[0]
        parts = plan.parts | (plan.teams[team].parts if team in plan.teams else {})
        changeable = optional.Module(parts["module"].target).changeable_options
        ignored = {"name", _DEVIATION, "ortho_init", *changeable}
        if team in plan.teams and plan.teams[team].frozen:  # it is to explore as it did
            ignored = {"name"}
        for each in [team] if team else [None, *recipes[0].get("teams", ())]:
            theirs = _module_options(recipes[0], self._source_team(team) or each)
            ours = _module_options(recipes[1], each)
            if theirs.get("name") == ours.get("name"):  # a recipe leaves out what is None
                options, needs = parts["module"].options, parts["module"].needs
                unset = {
                    k: None for k, x in options.items() if x.default is None and k not in needs
                }
                theirs, ours = unset | theirs, unset | ours
            keys = (x for x in ours if theirs.get(x, ours[x]) != ours[x])
            pairs = {x: f"module.{x} = {theirs[x]!r}, not {ours[x]!r}" for x in keys}
            if pairs.keys() - ignored:
                named = (text for x, text in pairs.items() if x == "name" or x not in ignored)
                raise UsageError(f"{name} was trained with {' and '.join(named)}")
            differing = pairs | differing
        return source, differing


def _which(settings: Any) -> str | int:
    return "last" if settings.init_checkpoint is None else settings.init_checkpoint


def _load(checkpoint: checkpoints.Checkpoint, module: nn.Module, choose: Any) -> dict[str, Tensor]:
    """Returns what the checkpoint has to carry over."""
    try:
        checkpoint.verify(checkpoints.WEIGHTS)
    except checkpoints.Damaged as error:
        raise UsageError(f"{checkpoint.path} is damaged: {error}") from error
    carried = checkpoint.load_carried()
    checkpoint.load_weights(module, choose)
    return carried


def _is_of_team(team: str | None, key: str) -> bool:
    return team is None or team in re.split("[./]", key)[1:-1]


def _module_options(recipe: Mapping[str, Any], team: str | None) -> dict[str, Any]:
    own = recipe.get("teams", {}).get(team, {}).get("module", {})
    return own if "name" in own else recipe.get("module", {}) | own


def _of_team(
    team: str | None, source: str | None, module: nn.Module, saved: dict[str, Any]
) -> dict[str, Any]:
    """The weights for one team's module or for a whole one, whichever way they were saved."""
    own = module.state_dict()
    prefix = re.compile(rf"^teams\.{re.escape(team) if team else '[^.]+'}\.")
    state = {key if key in own else prefix.sub("", key): value for key, value in saved.items()}
    if team is not None and not any(f".{team}." in f".{key}" for key in saved):
        raise UsageError(f"that run has no team {source!r}")
    return state if team is None else {key: value for key, value in state.items() if key in own}
