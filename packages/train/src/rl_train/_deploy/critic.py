"""The critic that a loaded policy's `value` asks."""

import re
from collections.abc import Mapping

from torch import Tensor, nn

from rl_core import UsageError, networks_in
from rl_train._deploy.trained import Trained
from rl_train._learn.reward_scale import unit_of
from rl_train._recipe.by_hand import named_parts
from rl_train._recipe.critics import module_critic
from rl_train._runs.learnt import fill, saved_tensors


def other_critic(loaded: Trained) -> nn.Module | str | None:
    """Return the loss's own critic, or why the module's has no value, or None if that serves."""
    noted, critic = loaded.setup["critics"], module_critic(loaded.builder["module"])
    if noted.get("of_losses"):
        try:
            own = _of_losses(loaded, noted["of_losses"])
        except UsageError as error:
            return f"this policy's critic is its loss's, which cannot be built: {error}"
        return own[""] if "" in own else nn.ModuleDict({**dict(critic or {}), **own})
    if noted.get("untrained"):
        return "this policy's loss did not train its critic, so it has no value"
    return None


def reward_units(carried: Mapping[str, Tensor]) -> dict[str | tuple[()], float]:
    """What a running reward scale has divided the rewards by, for each team."""
    found = (re.fullmatch(r"learner\.(?:(.+)/)?reward_var", key) for key in carried)
    return {key[1] or (): unit_of(carried[key[0]]) for key in found if key}


def _of_losses(loaded: Trained, names: dict[str, str]) -> dict[str, nn.Module]:
    recipe = {**loaded.recipe, "env": {"name": loaded.builder["env"]}}
    builder = loaded.builder.variant(recipe, ("env", "module", "loss"))
    losses = dict(named_parts({"loss": builder["loss"]}))
    builder.growth.repeat({k: x for k, x in loaded.setup["layers"].items() if k in losses})
    critics = {}
    for part, name in names.items():
        critics[part.partition("/")[2]] = critic = networks_in(losses[part]).get_submodule(name)
        for key, tensor in saved_tensors(critic).items():
            if (value := loaded.carried.get(f"{part}.{name}.{key}")) is not None:
                fill(tensor, value)
    return critics
