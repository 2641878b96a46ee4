"""What `compile = "auto"` means for a recipe. It looks at nothing but the recipe."""

from collections.abc import Mapping

from rl_core import optional
from rl_train._compiling import can_compile
from rl_train._recipe.checked_table import CheckedTable
from rl_train._recipe.settings import DEFAULT_NUM_ENVS, Settings

# A first compilation takes about as long as this many eager updates of small networks lose.
_UPDATES_TO_REPAY = 6000
_STEPS_AN_UPDATE = 2  # eager steps of a pure env that lose as much as one update


def repays_compiling(parts: Mapping[str, CheckedTable], settings: Settings) -> bool:
    learner = parts.get("learner")
    if learner is None or learner.built or "compile" not in learner.needs or not can_compile():
        return False
    if not all(map(_is_traceable, parts.values())) or settings.device.startswith("mps"):
        return False
    if settings.frames is None:
        return (settings.updates or 0) >= _UPDATES_TO_REPAY
    tables = {name: part.options_in_effect() for name, part in parts.items()}
    env = tables["env"]
    env["num_envs"] = env.get("num_envs") or DEFAULT_NUM_ENVS
    bare = not env.get("num_workers")
    try:
        work = optional.Learner(learner.target).planned_updates({**vars(settings), **tables})
        if (
            optional.Env(parts["env"].target).pure
            and bare
            and "compile" in parts["collector"].needs
        ):
            work += settings.frames / env["num_envs"] / _STEPS_AN_UPDATE
    except TypeError:  # someone's own part gives a usual option another meaning
        return False
    return work >= _UPDATES_TO_REPAY


def _is_traceable(part: CheckedTable) -> bool:
    traceable = optional.Part(part.target).traceable
    return traceable(part.options_in_effect()) if callable(traceable) else traceable
