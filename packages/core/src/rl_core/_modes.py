"""Train and eval mode. A network rests in the mode that its author left it in."""

import contextlib
from collections.abc import Iterator

from torch import nn


def networks_in(part: object) -> nn.Module:
    """`part` if it is an `nn.Module`; otherwise, one whose children are its attributes that are."""
    if isinstance(part, nn.Module):
        return part
    holder = nn.Module()
    for name, value in getattr(part, "__dict__", {}).items():
        if isinstance(value, nn.Module):
            holder.add_module(name, value)
    return holder


def layers_in(*parts: object) -> list[nn.Module]:
    """Every layer of the networks in `parts`, parents first. It is faster than `modules()`."""
    seen = dict.fromkeys(map(networks_in, parts))
    layers = list(seen)
    for layer in layers:
        for child in layer._modules.values():
            if child is not None and child not in seen:
                seen[child] = None
                layers.append(child)
    return layers


def weights_in(part: object) -> list[nn.Parameter]:
    """List the parameters of the networks in `part`. One that is shared may come twice."""
    return [x for layer in layers_in(part) for x in layer._parameters.values() if x is not None]


@contextlib.contextmanager
def eval_mode(*parts: object) -> Iterator[None]:
    """Put the networks in `parts` in eval mode, and afterwards each layer back in its own mode."""
    modes = {layer: layer.training for layer in layers_in(*parts)}
    if not any(modes.values()):
        modes = {}
    try:
        for layer in modes:
            _set_mode(layer, False)
        yield
    finally:
        for layer, training in modes.items():
            _set_mode(layer, training)


def _set_mode(layer: nn.Module, training: bool) -> None:
    """This runs for each layer in each batch, so `train` is called only if it does more."""
    if type(layer).train is nn.Module.train and "training" in vars(layer):
        vars(layer)["training"] = training
    elif layer.training != training:
        layer.train(training)
