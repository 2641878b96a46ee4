"""Bringing what earlier releases saved up to date. Each is a pre-hook of `load_state_dict`."""

import torch
from torch import Tensor, nn


def add_support(network: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Up to version 0.1.2, a Q-network's support was fixed by its options, and so not saved."""
    if isinstance(network.support, Tensor):
        state.setdefault(f"{prefix}support", network.support)


def add_paid_alike(loss: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Up to version 0.1.2, VDN and QMIX counted absent agents in a team's mean reward."""
    state.setdefault(f"{prefix}paid_alike", torch.tensor(False))
