"""Letting a run's normalisers hear a batch, between its updates and the next collection."""

from collections.abc import Mapping
from typing import Any

from tensordict import TensorDictBase
from torch import nn

from rl_core import distributed, networks_in, optional
from rl_core.nn import TeamNetworks, update_statistics


def update_normalizers(components: Mapping[str, Any], batch: TensorDictBase) -> None:
    """Those of the module, and of the networks that the loss has for itself."""
    module, loss = components["module"], components.get("loss")
    if isinstance(loss, Mapping):
        own = [TeamNetworks({team: nn.ModuleList(_learning(x)) for team, x in loss.items()})]
    else:
        own = _learning(loss)
    update_statistics(batch, module, *own)
    if optional.Module(module).update_statistics is None:
        _anneal_torchrl_exploration(module, batch)
    distributed.broadcast(module.buffers())  # for those that pool no ranks, as batch norm does not


def _learning(loss: object) -> list[Any]:
    """A target network is left out, since it copies its source's statistics."""
    networks = networks_in(loss).children()
    return [x for x in networks if x.training or any(y.requires_grad for y in x.parameters())]


def _anneal_torchrl_exploration(module: nn.Module, batch: TensorDictBase) -> None:
    part: Any
    for part in module.modules():
        if type(part).__module__.startswith("torchrl.") and hasattr(part, "annealing_num_steps"):
            part.step(batch.numel() * distributed.world_size())
