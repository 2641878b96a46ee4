"""Which of this plugin's envs a bare id names, as in `rl-core train mpe2.simple_spread_v4`."""

import importlib
import importlib.util
import re
from pathlib import Path

import rl_core

GYM_TEAM_LIBRARIES = {"Foraging-": "lbforaging", "rware-": "rware"}  # which register ids on import
_BASES = {
    "pettingzoo.ParallelEnv": "pettingzoo",
    "pettingzoo.AECEnv": "pettingzoo",
    "rl_envs.TeamTask": "tensor-team",
}


def env_table(id: str) -> dict[str, str] | None:
    """A recipe's `[env]` for that id, or None if it is not one of ours."""
    if re.fullmatch(r".+\.py:\w+", id):
        return next(({"name": _BASES[x], "id": id} for x in _bases(id) if x in _BASES), None)
    if id.startswith(tuple(GYM_TEAM_LIBRARIES)):
        return {"name": "gym-team", "id": id}
    if re.fullmatch(r"(pettingzoo|mpe2)\.[\w.]+_v\d+|mpe/\S+", id) or _is_in_pettingzoo(id):
        return {"name": "pettingzoo", "id": id}
    return {"name": "vmas", "scenario": id} if id in vmas_scenarios() else None


def vmas_scenarios() -> dict[str, Path]:
    """The file of each VMAS scenario, found without importing VMAS."""
    spec = importlib.util.find_spec("vmas")
    if spec is None or spec.origin is None:
        return {}
    return {x.stem: x for x in Path(spec.origin).with_name("scenarios").rglob("[a-z]*.py")}


def _bases(id: str) -> list[str]:
    """The classes that `file.py:Class` comes from, each with its package."""
    try:
        bases = getattr(rl_core.load("env", id), "__mro__", ())
    except rl_core.UsageError:  # making the env says why
        return []
    return [f"{x.__module__.partition('.')[0]}.{x.__name__}" for x in bases]


def _is_in_pettingzoo(id: str) -> bool:
    if "/" not in id or importlib.util.find_spec("pettingzoo") is None:
        return False
    pettingzoo = importlib.import_module("pettingzoo")
    return id in pettingzoo.aec_registry or id in pettingzoo.parallel_registry
