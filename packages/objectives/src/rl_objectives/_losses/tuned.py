"""The defaults of PPO and A2C for each kind of env. `rl-core bench defaults` scores them."""

from collections.abc import Collection, Mapping
from typing import Any

from rl_objectives._losses.base import ActorCriticLoss

_Tables = dict[str, dict[str, Any]]


def _shared(spaces: Collection[str], recipe: Mapping[str, Any], *, normalize: bool) -> _Tables:
    # An encoder of the user's may have been trained on raw inputs.
    normalize = normalize and "vector" in spaces and "encoder" not in recipe.get("module", {})
    tables: _Tables = {
        "module": {"name": "actor-critic", "normalize_observations": normalize},
        "loss": {"name": ActorCriticLoss, "critic_coeff": 0.5},
        "learner": {"name": "on-policy", "reward_scale": "running"},
        "optimizer": {"name": "adam", "schedule": "linear"},
    }
    tables["module"] |= ActorCriticLoss.tuned_defaults(spaces, recipe).get("module", {})
    if "desired_kl" in recipe.get("learner", {}):  # which would undo the schedule
        del tables["optimizer"]
    if "image" not in spaces:
        tables["loss"]["entropy_coeff"] = 0.0
        tables["learner"]["learning_rate"] = 2e-3
    return tables


def for_ppo(spaces: Collection[str], recipe: Mapping[str, Any]) -> _Tables:
    # Running moments gain it much in continuous control and little elsewhere, and they move under
    # the policy when a task changes.
    tables = _shared(spaces, recipe, normalize="continuous" in spaces)
    if "micro_batch_size" not in recipe.get("learner", {}):  # each would be standardised by itself
        tables["loss"]["normalize_advantage"] = True
    if "image" not in spaces:
        tables["learner"]["epochs"] = 10
    return tables


def for_a2c(spaces: Collection[str], recipe: Mapping[str, Any]) -> Mapping[str, Any]:
    """It takes one step on a batch, so batches are short, unless they are of whole episodes."""
    tables = _shared(spaces, recipe, normalize=True)
    collector = recipe.get("collector", {}).get("name", "steps")
    if collector in ("steps", "sync", "async"):
        tables["collector"] = {"name": collector, "steps": 8}
    return tables
