"""Which of this plugin's envs a bare id names, as in `rl-core train mpe2.simple_spread_v4`."""

import importlib
import importlib.util
import re
from pathlib import Path

GYM_TEAM_LIBRARIES = {"Foraging-": "lbforaging", "rware-": "rware"}  # which register ids on import


def env_table(id: str) -> dict[str, str] | None:
    """A recipe's `[env]` for that id, or None if it is not one of ours."""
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


def _is_in_pettingzoo(id: str) -> bool:
    if "/" not in id or importlib.util.find_spec("pettingzoo") is None:
        return False
    pettingzoo = importlib.import_module("pettingzoo")
    return id in pettingzoo.aec_registry or id in pettingzoo.parallel_registry
