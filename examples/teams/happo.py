"""HAPPO (Kuba et al. 2022, arXiv:2109.11251): a side's agents learn in turn, in random order.

Each is a team of its own, and weighs its advantage by how far those before it have moved. In a
recipe, take `loss.name = "happo.py:HAPPOLoss"` and `learner.name = "happo.py:InRandomOrder"`.
"""

import torch

from rl_core import UsageError
from rl_objectives import ClipPPOLoss
from rl_train import OnPolicyLearner


class HAPPOLoss(ClipPPOLoss):
    """PPO on the side's advantage, times the probability ratios of the agents that have learnt."""

    def __init__(self, actor_network, critic_network, side, **options):
        super().__init__(actor_network, critic_network, **options)
        if len(side.seats) != 1 or side.teams[side.team] != 1:
            raise UsageError("HAPPO needs env.sides, and an env.group_map with one agent a team")
        # In a plain dict, the others' weights are no part of this loss, which must not train them.
        self.others = {team: side.module.actor_network[team] for team in side.others}

    @torch.no_grad()
    def before_batch(self, batch):
        super().before_batch(batch)
        for team, actor in self.others.items():  # one that has not yet learnt has a ratio of 1
            steps = batch["others", team]
            log_ratio = actor.get_dist(steps).log_prob(steps["action"]) - steps["action_log_prob"]
            for flag in {"mask", "acted"} & {*steps.keys()}:
                log_ratio = log_ratio.where(steps[flag].squeeze(-1), 0)
            batch["advantage"] = batch["advantage"] * log_ratio.exp().unsqueeze(-1)


class InRandomOrder(OnPolicyLearner):
    """Shuffles the teams for each batch."""

    def update(self, batch, progress=0.0):
        teams = sorted(self.losses)
        self.losses = {teams[i]: self.losses[teams[i]] for i in torch.randperm(len(teams))}
        return super().update(batch, progress)
