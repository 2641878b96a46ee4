"""Which of a loss's networks stay in eval mode while it learns."""

from collections.abc import Iterable, Iterator

import torch
from tensordict import TensorDictBase
from torch import nn

from rl_core import optional
from rl_core._modes import eval_mode, layers_in, networks_in, weights_in
from rl_core._protocols import Loss
from rl_core.batch import blank, real_steps


class LearningModes:
    """A loss learns in train mode, except for its frozen networks and for a policy that it compares
    with the one that acted. That policy must give what it gave then, so its dropout stays off, and
    its batch norm uses running statistics, which move only once a batch's updates are over.
    """

    def __init__(self, loss: Loss) -> None:
        networks, in_keys = networks_in(loss), optional.Loss(loss).in_keys
        on_policy = in_keys is None or not {"action_log_prob", "advantage"}.isdisjoint(in_keys)
        self._policies = list(_policies(networks)) if on_policy else []
        frozen = list(_frozen_networks(networks))
        self.in_eval_mode = [*self._policies, *(x for x in frozen if x.training)]
        self.tracking = [
            layer
            for layer in layers_in(*self._policies)
            if layer.training and _may_track_statistics(layer)
            if not any(layer in network.modules() for network in frozen)
        ]

    @torch.no_grad()
    def track(self, minibatches: Iterable[TensorDictBase]) -> None:
        """Run the policies with only the layers that keep statistics in train mode."""
        with eval_mode(*self._policies):
            for layer in self.tracking:
                layer.training = True
            for rows in minibatches:
                if (real := real_steps(rows)) is not None:
                    rows = rows[real] if real.ndim == 1 else blank(rows, real)
                for policy in self._policies if rows.numel() > 1 and len(rows) else ():
                    policy.get_dist(rows.copy())  # type: ignore[operator]


def _policies(network: nn.Module) -> Iterator[nn.Module]:
    for child in network.children():
        yield from [child] if hasattr(type(child), "get_dist") else _policies(child)


def _frozen_networks(network: nn.Module) -> Iterator[nn.Module]:
    """Those at any depth, such as a pretrained encoder, none of whose weights train."""
    for child in network.children():
        trains = {weight.requires_grad for weight in weights_in(child)}
        if False in trains:
            yield from _frozen_networks(child) if True in trains else [child]


def _may_track_statistics(layer: nn.Module) -> bool:
    """The core's own layers do not heed the mode, and many have buffers."""
    ours = type(layer).__module__.startswith("rl_core.")
    return not ours and any(x is not None for x in layer._buffers.values())
