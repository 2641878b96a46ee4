"""What a centralised critic sees of other teams."""

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase, unravel_key
from torch import Tensor, nn

from rl_core.batch import blank
from rl_core.nn._statistics import update_statistics

_FLAGS = ("mask", "present", "truncated", "acted")


class OthersEncoder(nn.Module):
    """One vector for the agents of other teams, from the entry `others` of a team's view.

    An agent that is absent gives zeros, and so does the action of one that waits.

    Args:
        encoders: For each team, what maps its agents' entries to features.
        sizes: How many agents each team has.
        pooled: Take the mean over each team's agents and do not join them, so that any number fits.
    """

    is_normalizer = True

    def __init__(
        self, encoders: Mapping[str, Any], sizes: Mapping[str, int], *, pooled: bool = False
    ) -> None:
        super().__init__()
        self.teams, self.pooled = list(encoders), pooled
        self.encoders: Any = nn.ModuleList(encoders.values())
        self.in_keys: list[NestedKey] = [
            unravel_key(("others", team, key))
            for team, encoder in encoders.items()
            for key in (*encoder.in_keys, *_FLAGS)
        ]
        self.out_features = sum(
            encoder.out_features * (1 if pooled else sizes[team])
            for team, encoder in encoders.items()
        )

    def forward(self, td: TensorDictBase) -> Tensor:
        pairs = zip(self.teams, self.encoders, strict=True)
        return torch.cat([self._of_team(td["others", team], x) for team, x in pairs], -1)

    def _of_team(self, td: TensorDictBase, encoder: Any) -> Tensor:
        inputs = td.select(*encoder.in_keys)
        counts: Any = td.get("present", td.get("mask", None))
        if counts is not None and "truncated" in td:  # it is valued as if it went on
            counts = counts | td["truncated"]
        if "action" in inputs and "acted" in td:
            counts = td["acted"] if counts is None else counts & td["acted"]
        if counts is None:
            features = encoder(inputs)
            return features.mean(-2) if self.pooled else features.flatten(-2)
        features = encoder(blank(inputs, counts.squeeze(-1))).where(counts, 0)
        return (
            features.sum(-2) / counts.sum(-2).clamp(min=1) if self.pooled else features.flatten(-2)
        )

    def update_statistics(self, batch: TensorDictBase) -> None:
        """Give each encoder its own team's steps."""
        for team, encoder in zip(self.teams, self.encoders, strict=True):
            update_statistics(batch["others", team], encoder)
