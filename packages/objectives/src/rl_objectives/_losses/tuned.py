"""PPO's defaults for each kind of env. `rl-core bench defaults` scores them."""

from collections.abc import Collection, Mapping
from typing import Any

from rl_objectives._losses.base import ActorCriticLoss


def for_ppo(spaces: Collection[str], recipe: Mapping[str, Any]) -> dict[str, Any]:
    # Running moments gain much in continuous control and little elsewhere, and they move under the
    # policy when a task changes. An encoder of the user's may have been trained on raw inputs.
    normalize = {"vector", "continuous"} <= {*spaces} and "encoder" not in recipe.get("module", {})
    tables: dict[str, dict[str, Any]] = {
        "module": {"name": "actor-critic", "normalize_observations": normalize},
        "loss": {"name": ActorCriticLoss, "normalize_advantage": True, "critic_coeff": 0.5},
        "learner": {"name": "on-policy", "reward_scale": "running"},
        "optimizer": {"name": "adam", "schedule": "linear"},
    }
    tables["module"] |= ActorCriticLoss.tuned_defaults(spaces, recipe).get("module", {})
    if "micro_batch_size" in recipe.get("learner", {}):  # each would be standardised by itself
        del tables["loss"]["normalize_advantage"]
    if "desired_kl" in recipe.get("learner", {}):  # which would undo the schedule
        del tables["optimizer"]
    if "image" not in spaces:
        tables["loss"]["entropy_coeff"] = 0.0
        tables["learner"] |= {"epochs": 10, "learning_rate": 2e-3}
    return tables
