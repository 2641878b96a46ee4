"""Q-learning on fresh batches, with no replay and no target network."""

from typing import Any, ClassVar

from tensordict import NestedKey
from torch import Tensor

from rl_core import Module, UsageError, checked
from rl_offpolicy._losses.base import Distance, OffPolicyLoss
from rl_offpolicy._modules.critics import chosen
from rl_offpolicy._modules.norms import BatchNorm
from rl_offpolicy._modules.q_networks import RecurrentQNetwork
from rl_offpolicy._transitions import Transitions, read


class PQNLoss(OffPolicyLoss):
    """Parallelised Q-learning (Gallici et al. 2025, arXiv:2407.04811).

    It regresses `Q(s, a)` on `value_target`. The estimator "td-lambda" makes that Peng's Q(lambda)
    return, since the network's `state_value` is its best choice's. Layer norm and many envs keep
    it stable, and the learner is "on-policy".

    Args:
        value_network: Writes `action_value`, and `state_value` for the estimator.
        loss_function: The distance from a Q-value to its target.
    """

    recipe_defaults: ClassVar[dict[str, Any]] = {
        "module": {
            "name": "q-value",
            "state_value": True,
            "norm": "layer",
            "hidden": (128, 128),
            "annealing_num_steps": 20_000,
            "eps_end": 0.05,
        },
        "learner": {"name": "on-policy", "epochs": 4, "minibatch_size": 128},
        "collector": {"steps": 32},
        "estimator": {"name": "td-lambda", "lmbda": 0.65},
        "optimizer": {"max_grad_norm": 10.0, "schedule": "linear"},
    }
    extra_keys = ("value_target",)

    @checked
    def __init__(self, value_network: Module, *, loss_function: Distance = "l2") -> None:
        super().__init__(value_network, loss_function=loss_function)
        if not {"action_value", "state_value"} <= {*value_network.out_keys}:
            raise UsageError(
                "PQN needs a network that writes 'action_value' and 'state_value', as \"q-value\" "
                "has with state_value = true"
            )
        self.value_network = value_network
        if any(isinstance(x, RecurrentQNetwork | BatchNorm) for x in self.modules()):
            raise UsageError('PQN takes neither module.memory nor batch norm; "dqn" takes either')

    @property
    def in_keys(self) -> list[NestedKey]:
        """Every entry that the loss may read. The estimator has valued `next` already."""
        outcomes = [("next", "reward"), ("next", "terminated")]
        return [key for key in super().in_keys if key[0] != "next" or key in outcomes]

    def terms(self, steps: Transitions) -> dict[str, Tensor]:
        target = read(steps.now, "value_target", (*steps.reward.shape, 1)).squeeze(-1)
        values = steps.run(self.value_network, steps.now)["action_value"]
        return self.td_loss(steps, chosen(values, steps.action), target)
