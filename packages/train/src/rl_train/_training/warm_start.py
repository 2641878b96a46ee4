"""`init_from`: starting from another run's weights, as a whole or team by team."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from rl_core import UsageError, distributed, optional, remember
from rl_train._collect.team_modules import TeamModules
from rl_train._deploy.fit import find_reordered_team
from rl_train._recipe.build import Builder
from rl_train._recipe.plan import Plan
from rl_train._recipe.settings import Settings
from rl_train._recipe.teams import Role
from rl_train._runs import checkpoints, component_state, run_folder
from rl_train._runs.env_statistics import EnvStatistics
from rl_train._runs.learnt import Learnt

_T = TypeVar("_T")
_DEVIATION = "log_std_init"  # if a recipe gives another, it replaces the deviation that was learnt


class _Source(NamedTuple):
    """The run that an `init_from` names."""

    name: str
    folder: Path
    checkpoint: str | int
    stored: run_folder.Stored
    action_bounds: dict[str, str]

    def read(self, use: Callable[[checkpoints.Checkpoint], _T]) -> _T:
        """Call `use` with its checkpoint, and again if that was replaced meanwhile."""
        find = functools.partial(checkpoints.for_weights, self.folder, self.checkpoint)
        return checkpoints.reading(self.folder, lambda: use(find()))


def warm_tables(plan: Plan) -> dict[str | None, Settings | Role]:
    """Return the settings that have an `init_from`: the recipe's under None, and each team's."""
    every: dict[str | None, Settings | Role] = {None: plan.settings, **plan.teams}
    return {team: own for team, own in every.items() if own.init_from is not None}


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
        tables = {} if own_copy else warm_tables(self._plan)
        with _naming_the_key():
            self._sources = distributed.on_rank_zero(
                lambda: {team: self._find(own) for team, own in tables.items()}
            )

    def module_options(self) -> dict[str, Any] | None:
        """Return the options of the module that the whole run starts from, if there is one."""
        source = self._sources.get(None)
        return source.stored.recipe.get("module", {}) if source else None

    def action_bounds(self) -> dict[str, str]:
        """Return the bounds that the weights were trained with, each team's from its own source."""
        return {
            key: bounds
            for team, source in self._sources.items()
            for key, bounds in self._as_own(team, source.action_bounds).items()
            if team in (None, *key.split("."))
        }

    def load_weights(self, module: nn.Module) -> None:
        with _naming_the_key():
            if own_copy := self._own_copy:
                self._grow(own_copy.added_layers)
                component_state.load_on_all_ranks(module, lambda: _load_copy(own_copy, module))
                return
            by_team = module.teams if isinstance(module, TeamModules) else {None: module}
            for team, own in by_team.items():
                if source := self._sources.get(team) or self._sources.get(None):
                    self._load_from(source, team, own)

    def grow_losses(self) -> None:
        """Give them the layers that the other run's had gained, where they are built alike."""
        with contextlib.suppress(UsageError):
            self._builder.growth.repeat({k: x for k, x in self._layers.items() if k != "module"})

    def carry_over(self, learnt: Learnt, statistics: EnvStatistics) -> None:
        """Take what else was learnt."""
        for team, (name, saved) in distributed.on_rank_zero(lambda: self._carried).items():
            learnt.take(saved, name, functools.partial(_is_of_team, team))
            with _naming_the_key():
                statistics.load(saved)

    def _find(self, settings: Settings | Role) -> _Source:
        name = str(settings.init_from)
        # The other run is not recorded among this one's files, since it is not needed again.
        if (folder := self._plan.origin.sources.locate(name)) is None:
            raise UsageError(f"there is no run at {name}")
        which = "last" if settings.init_checkpoint is None else settings.init_checkpoint
        source = _Source(name, folder, which, run_folder.read(folder), {})
        setup = source.read(checkpoints.Checkpoint.manifest)["setup"]
        return source._replace(action_bounds=setup["action_bounds"])

    def _grow(self, read_layers: Callable[[], dict[str, Any]]) -> None:
        self._layers = distributed.on_rank_zero(read_layers)
        self._builder.growth.repeat(self._layers)

    def _load_from(self, source: _Source, team: str | None, module: nn.Module) -> None:
        differing = self._differences(source, team)
        if team is None:
            self._grow(lambda: source.read(checkpoints.Checkpoint.added_layers))

        def choose(saved: dict[str, Any]) -> dict[str, Any]:
            return _of_team(team, self._source_team(team), module, self._as_own(team, saved))

        def load(checkpoint: checkpoints.Checkpoint) -> None:
            self._carried[team] = source.name, self._as_own(team, checkpoint.load_carried())
            try:
                checkpoint.load_weights(module, choose)
            except UsageError as error:
                if "name" in differing and isinstance(error.__cause__, RuntimeError):
                    raise UsageError(
                        f"{source.name} was trained with {differing['name']}"
                    ) from error
                raise

        role = self._plan.teams.get(team or "")
        given = self._plan.given("module", team)
        is_new = _DEVIATION in differing and _DEVIATION in given
        deviations = {
            k: x.clone()
            for k, x in module.state_dict().items()
            if is_new and k.endswith(".log_std")
        }
        component_state.load_on_all_ranks(module, lambda: source.read(load))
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

    def _differences(self, source: _Source, team: str | None) -> dict[str, str]:
        """Refuse a module that means otherwise by the weights, and describe what else differs."""
        plan, name, stored, differing = self._plan, source.name, source.stored, dict[str, str]()
        seats = {k: x for k, x in stored.info.get("group_map", {}).items() if team in (None, k)}
        if fault := find_reordered_team(seats, self._builder["env"]):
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
        return differing


@contextlib.contextmanager
def _naming_the_key() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"init_from: {' '.join(str(error).split())}") from error


def _load_copy(checkpoint: checkpoints.Checkpoint, module: nn.Module) -> None:
    try:
        checkpoint.verify(checkpoints.WEIGHTS)
    except checkpoints.Damaged as error:
        raise UsageError(f"{checkpoint.path} is damaged: {error}") from error
    checkpoint.load_weights(module)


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
