"""DDPG and SAC for teams, with critics that see every agent's action."""

from typing import Any

from torch import nn

from rl_core import Module, UsageError, checked
from rl_offpolicy._losses.base import recipe_defaults
from rl_offpolicy._losses.ddpg import DDPGLoss
from rl_offpolicy._losses.sac import SACLoss
from rl_offpolicy._modules.critics import ChoiceQEnsemble, QEnsemble


class MADDPGLoss(DDPGLoss):
    """DDPG with a centralised critic (Lowe et al. 2017, arXiv:1706.02275).

    As in BenchMARL, the actors together climb the mean of their team's values. Where the action is
    a choice, each climbs its own value, given the others' choices.

    Args:
        actor_network: Writes each agent's `action`.
        value_network: The critic of the module, which must have `centralized_critic`.
    """

    recipe_defaults = recipe_defaults(
        "deterministic-actor-critic", num_qvalue_nets=1, centralized_critic=True
    )

    @checked
    def __init__(self, actor_network: Module, value_network: Module, **options: Any) -> None:
        super().__init__(actor_network, _centralized(value_network, "ddpg"), **options)


class MASACLoss(SACLoss):
    """SAC with centralised critics, and one temperature for each team.

    Args:
        actor_network: Each agent's policy.
        qvalue_network: The critics of the module, which must have `centralized_critic`.
    """

    recipe_defaults = recipe_defaults("stochastic-actor-critic", centralized_critic=True)

    @checked
    def __init__(self, actor_network: Module, qvalue_network: nn.Module, **options: Any) -> None:
        super().__init__(actor_network, _centralized(qvalue_network, "sac"), **options)


def _centralized(critics: Any, independent: str) -> Any:
    if type(critics) in (QEnsemble, ChoiceQEnsemble):
        raise UsageError(
            "this loss needs a team and module.centralized_critic = true; for critics that each "
            f'see one agent, take the loss "{independent}"'
        )
    return critics
