"""Finding the critic that a run trains, which is the module's unless the loss has its own."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from rl_core import networks_in, optional
from rl_train._recipe.by_hand import weights_of

_NAMES = ("critic_network", "value_network", "qvalue_network")
_VALUES = ("state_value", "action_value", "state_action_value")


def module_critic(module: object) -> Any:
    """The first of its networks that give values, or None."""
    declared = optional.Module(module)
    return next((x for name in _NAMES if (x := getattr(declared, name)) is not None), None)


def own_critic(loss: object, module: nn.Module, values: Collection[str] = _VALUES) -> str | None:
    """The name of the loss's critic, if that has weights which the module lacks.

    Of several networks that write one of `values`, one with a usual name comes first, then one of
    the module's, and a target or any other frozen one last.
    """
    shared, networks = {*module.parameters()}, dict(networks_in(loss).named_children())

    def rank(name: str) -> tuple[bool, bool, bool]:
        weights = {*networks[name].parameters()}
        return not any(x.requires_grad for x in weights), name not in _NAMES, not weights <= shared

    critics = [name for name, x in networks.items() if {*values} & {*_out_keys(x)}]
    critics = [name for name in sorted(critics, key=rank)[:1] if rank(name)[2]]
    return next((name for name in critics if name in _NAMES or not rank(name)[0]), None)


def _out_keys(network: nn.Module) -> Any:
    """An ensemble may be a list of critics."""
    first = network[0] if isinstance(network, nn.ModuleList) and len(network) else network
    return getattr(first, "out_keys", ())


def share_critic(loss: Any, estimator: Any, module: nn.Module) -> None:
    """Give an estimator the loss's own critic in place of the module's, which is then unused."""
    if isinstance(loss, Mapping) and isinstance(estimator, Mapping):
        for team in loss.keys() & estimator.keys():
            share_critic(loss[team], estimator[team], module)
    elif name := own_critic(loss, module, ["state_value"]):
        given: object = optional.Estimator(estimator).value_network
        if any(given is x for x in module.modules()):
            estimator.value_network = getattr(loss, name)


def is_critic_untrained(components: Mapping[str, Any]) -> bool:
    """Whether the module has a critic whose last layer is in no loss and no estimator."""
    critic = module_critic(components["module"])
    trained = {*weights_of(components, "loss", "estimator")}
    weights = [*networks_in(critic).parameters()]
    return bool(trained and weights) and weights[-1] not in trained and weights[-1].requires_grad
