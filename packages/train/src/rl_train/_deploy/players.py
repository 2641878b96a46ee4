"""Whoever may play a side: a random player, a run's checkpoint, or a function."""

import inspect
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase

import rl_core
from rl_core import Composite, Env, UsageError, convert, optional
from rl_core.batch import to_device
from rl_train._collect.opponents import Opponent, Player, Seats
from rl_train._deploy.entries import as_the_simulator_counts, at, first_choice, put
from rl_train._deploy.fit import find_mismatch
from rl_train._deploy.trained import trained
from rl_train._processes.randomness import own_randomness
from rl_train._runs import run_folder

Named = str | os.PathLike[str] | Callable[..., Any]


def load_player(name: Named, env: Env, device: torch.device) -> Player:
    """The one that a name stands for, to play in `env`."""
    if callable(found := resolve(name)):
        return _Function(found, env)
    if found == "random":
        return lambda td, _: rl_core.act_at_random(env, td.copy())
    folder, checkpoint = _split_checkpoint(found)
    with own_randomness(device), trained(folder, checkpoint, str(device), None) as (theirs, *_):
        if fault := find_mismatch(theirs["module"], theirs["env"], env, device):
            raise UsageError(f"the opponent {name} does not fit this env: {fault}")
        return Opponent(theirs["module"], env, device)


def resolve(name: Named) -> str | Callable[..., Any]:
    """A function, "random", or a run by its full path, so that it means the same anywhere."""
    if callable(name):
        return name
    name = os.fspath(name)
    if name == "random":
        return name
    run, _, checkpoint = name.rpartition("@")
    locate = rl_core.Sources.current().locate  # the run may change, so no digest is recorded
    if whole := locate(name):
        return os.path.abspath(whole)  # noqa: PTH100 (a link stays a link)
    if run and (folder := locate(run)):
        return f"{os.path.abspath(folder)}@{checkpoint}"  # noqa: PTH100
    if ":" in name:
        return rl_core.load("opponent", name)
    raise UsageError(
        f'an opponent must be "random", a run or a function, and there is none at {name}'
    )


def _split_checkpoint(name: str) -> tuple[Path, str]:
    """A run and one of its checkpoints, from `RUN`, `RUN@CHECKPOINT` or a checkpoint's folder."""
    path = Path(name)
    if path.parent.name == "checkpoints" and (path.parent.parent / run_folder.INFO).exists():
        return path.parent.parent, path.name
    run, _, checkpoint = name.rpartition("@")
    return (path, "last") if path.exists() else (Path(run), checkpoint)


class _Function:
    """Calls it for each agent that is to act, with that agent's observation as PettingZoo gives it.

    It also gets the agent's name, if it has a parameter `agent`.
    """

    def __init__(self, function: Callable[..., Any], env: Env) -> None:
        self._function, self._env = function, env
        self._takes_name = "agent" in inspect.signature(function).parameters
        self._label = getattr(function, "__name__", type(function).__name__)

    def __call__(self, td: TensorDictBase, seats: Seats) -> TensorDictBase:
        actions: Any = self._env.action_spec.zero()
        seen, chosen = to_device(td, "cpu"), to_device(actions, "cpu")
        for team, taken in seats.items():
            for flag in (key for key in ("mask", "acted") if key in seen[team]):
                taken = taken & seen[team, flag].squeeze(-1)
            spec = self._env.action_spec[team].unbatched(2)  # type: ignore[index]
            for row, place in taken.nonzero().tolist():
                given = {"action": self._ask(team, place, seen[team][row, place])}
                for path, leaf in spec.leaves():
                    name, start = f"the action of {self._label}", first_choice(leaf)
                    action = convert.to_tensor(at(given, path), leaf, name, start=start)
                    chosen[team, *path][row, place] = action
            self._check_allowed(seen[team], chosen[team, "action"], taken)
        return td.copy().update(to_device(chosen, td["is_init"].device))

    def _ask(self, team: str, place: int, own: TensorDictBase) -> Any:
        entries: dict[str, Any] = {}
        specs: Composite = self._env.observation_spec[team].unbatched(2)
        for path, spec in specs.leaves():
            if path[0] == "observation":
                put(entries, path, as_the_simulator_counts(own[path], spec).numpy().copy()[()])
            elif path[0] == "action_mask":
                put(entries, path, own[path].to(torch.int8).numpy())
        observation = entries["observation"] if len(entries) == 1 else entries
        if len(entries) > 1 and isinstance(entries["observation"], Mapping):
            observation = {**entries["observation"], "action_mask": entries["action_mask"]}
        if not self._takes_name:
            return self._function(observation)
        names = optional.Env(self._env).group_map.get(team)
        return self._function(observation, agent=names[place] if names else f"{team}_{place}")

    def _check_allowed(self, seen: TensorDictBase, action: Any, taken: torch.Tensor) -> None:
        mask = seen.get("action_mask", None)
        if not isinstance(mask, torch.Tensor):
            return
        if not mask.gather(-1, action.long().unsqueeze(-1))[taken].all():
            raise UsageError(f"{self._label} has taken an action that the mask forbids")
