"""Learning from pairs of a chosen and a rejected answer."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import torch
from annotated_types import Interval
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rl_core import Policy, checked
from rl_core.batch import real_steps
from rl_objectives import _scoring
from rl_objectives._reading import read


class DPOLoss(nn.Module):
    """Direct preference optimisation (Rafailov et al. 2023, arXiv:2305.18290).

    -log sigmoid(beta (r(chosen) - r(rejected))), where r = log pi(answer) - log pi_ref(answer)

    Each row of the `[pairs, time]` entries holds both answers. `chosen` marks the steps of the
    better one, and `acted` those that count.

    Args:
        actor_network: The policy.
        beta: The weight of the KL penalty that the loss implies. Higher stays nearer the reference.
        loss_type: "hinge" is SLiC's loss (arXiv:2305.10425). "ipo" draws the difference in r per
            token towards 1 / (2 beta) (arXiv:2310.12036).
    """

    minibatch_unit = "sequence"
    recipe_defaults: ClassVar[Mapping[str, Any]] = {
        "env": {"name": "preferences"},
        "estimator": {"name": "identity"},
    }

    @checked
    def __init__(
        self,
        actor_network: Policy,
        *,
        beta: Annotated[float, Interval(gt=0, le=1e6)] = 0.1,
        loss_type: Literal["sigmoid", "hinge", "ipo"] = "sigmoid",
    ) -> None:
        super().__init__()
        self.actor_network, self.beta, self.loss_type = actor_network, beta, loss_type
        self.in_keys = [*actor_network.in_keys, "action", "acted", "chosen", "ref_log_prob", "mask"]

    @property
    def kl_to_ref_coeff(self) -> float:
        """It is `beta`, and tells a collector to add `ref_log_prob`."""
        return self.beta

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        dist = self.actor_network.get_dist(td.copy())
        log_prob = dist.log_prob(read(td, "action"))
        log_ratio = log_prob - read(td, "ref_log_prob", log_prob.shape)
        acted, is_chosen = read(td, "acted").squeeze(-1), read(td, "chosen", log_prob.shape)
        if (unmasked := real_steps(td, acted.shape)) is not None:
            acted = acted & unmasked
        sides = torch.stack([acted & is_chosen, acted & ~is_chosen])
        sums = log_ratio.where(sides, 0).sum(2)
        chosen, rejected = sums / sides.sum(2).clamp(min=1) if self.loss_type == "ipo" else sums

        rewards, logps = self.beta * sums.detach(), log_prob.detach().where(sides, 0).sum(2)
        columns = {
            "loss_objective": self.pair_loss(chosen - rejected),
            "rewards/chosen": rewards[0],
            "rewards/rejected": rewards[1],
            "rewards/margins": rewards[0] - rewards[1],
            "rewards/accuracies": (rewards[0] > rewards[1]).float(),
            "logps/chosen": logps[0],
            "logps/rejected": logps[1],
        }
        real = acted.any(1)
        count = real.sum()
        means = {key: x.where(real, 0).sum() / count.clamp(min=1) for key, x in columns.items()}
        return TensorDict({**means, **_scoring.aux_losses(dist), "count": count})

    def pair_loss(self, margin: Tensor) -> Tensor:
        """Each pair's loss, given its r(chosen) - r(rejected). Override it for another variant."""
        if self.loss_type == "hinge":
            return (1 - self.beta * margin).relu()
        if self.loss_type == "ipo":
            return (margin - 1 / (2 * self.beta)).square()
        return -nn.functional.logsigmoid(self.beta * margin)
