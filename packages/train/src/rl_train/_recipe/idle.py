"""Refusing a run in which something that the user wrote would have no effect."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rl_core import optional, refuse
from rl_train._recipe.build import Builder
from rl_train._recipe.by_hand import by_team, weights_of

_PLAYING_COLLECTORS = ("steps", "episodes", "sync", "async", "self-play", "completions")


def refuse_idle_parts(builder: Builder, hooks: Sequence[object]) -> None:
    """`hooks` are all that the run has, those of its tables too."""
    _refuse_unused_networks(builder)
    _refuse_hidden_weights(builder.built)
    if not any(hasattr(hook, "rl_batch_collected") for hook in hooks):
        _refuse_imitating_own_play(builder)


def _refuse_unused_networks(builder: Builder) -> None:
    """Refuse a network that the module provides, such as a mixer, and that no part takes."""
    module, trained = builder["module"], {*weights_of(builder.built, "loss")}
    asked = {name for part in builder.plan.parts.values() for name in part.needs}
    # Cloning leaves the critics alone on purpose, for a later run.
    for name in {*optional.Module(module).provides} - {"qvalue_network", "value_network"} - asked:
        network = getattr(module, name, None)
        weights = {*network.parameters()} if isinstance(network, nn.Module) else set()
        if weights and trained and trained.isdisjoint(weights):
            refuse(f"the module has a {name}, which this loss neither uses nor trains")


def _refuse_hidden_weights(components: Mapping[str, Any]) -> None:
    """Refuse weights in a plain list, dict or tensor, which torch would not train or save."""
    parts = [x for table in ("module", "loss") for x in by_team(components.get(table))]
    layers = [x for part in parts if isinstance(part, nn.Module) for x in part.modules()]
    held = [(layer, name, x) for layer in layers for name, x in vars(layer).items()]
    known = {id(x) for layer in layers for x in layer.parameters(recurse=False)}
    known |= {id(x) for part in parts if hasattr(part, "parameters") for x in part.parameters()}
    for optimizer in (x for *_, x in held if isinstance(x, torch.optim.Optimizer)):
        known |= {id(x) for group in optimizer.param_groups for x in group["params"]}
    for layer, name, value in held:
        if any(x.requires_grad and x.is_leaf and id(x) not in known for x in _tensors_in(value)):
            refuse(
                f"{type(layer).__name__}.{name} holds weights that would be neither trained nor "
                "saved; keep them in an nn.ModuleList, an nn.ModuleDict or an nn.Parameter, or "
                "freeze them with requires_grad_(False)"
            )


def _tensors_in(value: object) -> Iterator[Tensor]:
    value = list(value.values()) if type(value) is dict else value
    for item in value if isinstance(value, list | tuple) else [value]:
        if isinstance(item, nn.Module):
            yield from item.parameters()
        elif isinstance(item, Tensor):
            yield item


def _refuse_imitating_own_play(builder: Builder) -> None:
    names = {table: part.label for table, part in builder.plan.parts.items()}
    imitates = names.get("loss") in ("sft", "SFTLoss") and names["learner"] == "on-policy"
    if imitates and names["collector"] in _PLAYING_COLLECTORS:
        refuse(
            "sft would ignore the rewards and imitate the policy's own play, good and bad. To "
            "imitate a dataset, use the env 'demonstrations' or the loss 'bc'; to imitate only "
            "good episodes, mask the others in a hook's rl_batch_collected"
        )
