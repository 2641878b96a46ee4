"""Dual-clip PPO (Ye et al. 2020, arXiv:1912.09729), by overriding one method."""

import torch

import rl_train
from rl_objectives import ClipPPOLoss


class DualClipLoss(ClipPPOLoss):
    """Also bounds the objective from below where the advantage is negative."""

    def __init__(self, *args, dual_clip: float = 3.0, **options):
        super().__init__(*args, **options)
        self.dual_clip = dual_clip

    def objective(self, log_ratio, advantage):
        clipped = super().objective(log_ratio, advantage)
        return torch.where(advantage < 0, clipped.maximum(self.dual_clip * advantage), clipped)


if __name__ == "__main__":
    changes = {"frames": 15_000, "loss.name": DualClipLoss, "loss.dual_clip": 2.0}
    run = rl_train.train("cartpole-ppo", overrides=changes)
    print(rl_train.evaluate(run, episodes=10))
