"""Bringing what earlier releases stored up to date, as it is opened. No other code knows of them.

| Format | Of a run | Of a checkpoint | Of a sweep |
|---|---|---|---|
| 1 | Versions 0.1.0 and 0.1.2 | The same | Version 0.1.2 |
| 2 | Version 0.1.3 | Version 0.1.2, sharded | Version 0.1.3 |
| 3 | | Version 0.1.2, with pieces | |
| 4 | | Version 0.1.3 | |
"""

import array
import collections
import io
import pickle
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from rl_core import UsageError
from rl_train._recipe.reading import Read, read
from rl_train._recipe.tree import flat

RUN_FORMAT, CHECKPOINT_FORMAT, SWEEP_FORMAT = 2, 4, 2
SAFE_CLASSES: list[Any] = [
    *(array.array, collections.deque, np.ndarray, np.dtype),
    *(np.zeros(0).__reduce__()[0], np.int8(0).__reduce__()[0]),
    *(type(np.dtype(code)) for code in "?bBhHiIlLqQefd"),
]
"""What the states of checkpoint formats 1 to 3 may hold besides plain data. None runs code."""

# A recipe does not record an option that is new, or that a user's subclass passes on or hides.
_DEFAULTS_OF_FORMAT_1: dict[str, dict[str, Any]] = {
    "rl_envs_llm.PromptEnv": {"lockstep": True},
    "rl_marl.PettingZooEnv": {"sides": {}},
    "rl_marl.MultiAgentActorCritic": {"critic_sees": "team"},
    "rl_offpolicy.Explorer": {"critic_sees": "team"},
    "rl_objectives.ActorCriticLoss": {"loss_critic_type": "smooth_l1"},
    "rl_offpolicy.OffPolicyLoss": {"loss_function": "smooth_l1"},
    "rl_offpolicy.DQNLoss": {"loss_function": "l2"},
    "rl_offpolicy.DDPGLoss": {"loss_function": "l2"},
    "rl_offpolicy.DistributionalDQNLoss": {"widen": False},
    "rl_offpolicy.IQLLoss": {"expectile": 0.5, "temperature": 1.0},
}
_Json = dict[str, Any]


def refuse_newer(path: Path, version: int, newest: int) -> None:
    if version > newest:
        raise UsageError(
            f"{path} has format {version}, and this rl-train reads up to {newest}; "
            "upgrade rl-train to open it"
        )


def _run_without_files(info: _Json, directory: Path) -> _Json:
    """Version 0.1.0 noted only folders, and tried the one where it began before the recipe's."""
    if "files" in info:
        return {}
    own, here = [*map(Path, info.get("import_path", []))][::-1], Path.cwd()
    copied_here = directory.is_relative_to(here) and not any(map(directory.is_relative_to, own))
    folders = [*map(str, [here, *own] if copied_here else [*own, here])]
    return {
        **{key: {} for key in ("files", "modules", "plugins", "remembered", "hooks")},
        "directory": str(directory),
        "import_path": folders,
        "preferred": folders,
    }


def _run_without_script(info: _Json, directory: Path) -> _Json:
    """Version 0.1.0 began it, which filled more parameters by name and loaded adapters its way."""
    if "script" in info:
        return {}
    remembered = {**info.get("remembered", {}), "begun by 0.1.0": True}
    return {"script": None, "fills_plain_options": True, "remembered": remembered}


def _run_of_format_1(info: _Json, directory: Path) -> _Json:
    """A run of format 1 had other defaults, and goes on with faults that are now refused."""
    if info["format"] > 1:
        return {}
    rules = {"defaults": _DEFAULTS_OF_FORMAT_1, "any_none_is_null": True, "tolerates_faults": True}
    return {"format": 2, "hooks": info.get("hooks", {}), **rules}


_OF_RUNS = [_run_without_files, _run_without_script, _run_of_format_1]


def upgrade_run(info: _Json, directory: Path) -> _Json:
    """A `run.json` in the present format."""
    refuse_newer(directory, info["format"], RUN_FORMAT)
    for migration in _OF_RUNS:
        info = info | migration(info, directory.resolve())
    return info


def upgrade_manifest(manifest: _Json, setup_of_run: Callable[[], _Json]) -> _Json:
    """A `checkpoint.json` with all of today's entries. Its "format" still describes its files.

    Version 0.1.0 did not note how a checkpoint was trained, so that is taken from its run.
    """
    setup = manifest.get("setup") or setup_of_run()
    bounds = setup.get("action_bounds", {})
    bounds = {key: re.sub(r"\binf\b", "Infinity", text) for key, text in bounds.items()}
    unknown: _Json = {"specs": None, "module_needs": None}
    unknown |= {"scheduled": {}, "layers": {}, "critics": {}}
    return {"pieces": {}} | manifest | {"setup": unknown | setup | {"action_bounds": bounds}}


def upgrade_state(state: _Json, version: int, columns: int, trusted: bool) -> _Json:
    """Bring one rank's entries of a `state.pt` up to date.

    Args:
        state: As it was read.
        version: The checkpoint's format.
        columns: How many numbers are kept of an open episode.
        trusted: Whether the file may run code.
    """
    if version == CHECKPOINT_FORMAT:
        return state
    envs = state.get("envs", {"attributes": {}, "methods": []})
    attributes = {
        name: (pickle.Unpickler if trusted else _DataUnpickler)(io.BytesIO(data)).load()
        for name, data in envs["attributes"].items()
    }
    # Version 0.1.0 kept no sums for players, so their team's mean stands in for each.
    sums = [
        row if len(row) == columns else row[:1] * (columns - 1) + row[-1:]
        for row in state["returns"]["sums"]
    ]
    return {
        **{"options": {}, "pickles": []},
        **state,
        "envs": envs | {"attributes": attributes},
        "returns": state["returns"] | {"sums": sums, "infos": {"names": None}},
    }


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it names {module}.{name}")


def upgrade_sweep_recipe(recipe: Read, version: int, shared: Mapping[str, Any]) -> Read:
    """A recipe with the defaults that a sweep's earlier runs had, so that its later ones compare.

    Args:
        recipe: As it is given today.
        version: The sweep's format.
        shared: What the sweep noted of that recipe, by dotted key.
    """
    if version == SWEEP_FORMAT:
        return recipe
    once_shipped = {"loss.loss_function", "loss.loss_critic_type"} - flat(recipe.tables).keys()
    recipe = read(recipe, {key: shared[key] for key in once_shipped if key in shared})
    recipe.origin.sources.defaults = _DEFAULTS_OF_FORMAT_1
    return recipe
