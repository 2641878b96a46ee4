"""Faster values of a batch on a CPU, for a critic whose value depends on its own step alone."""

from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor, nn

from rl_core.nn import MLP, Critic, ObservationEncoder, activation, is_unmodified

_ACTIVATIONS: Any = [nn.Tanh, *map(activation, ["tanh", "relu", "elu", "gelu", "silu"])]
_LAYERS = (MLP, nn.ModuleList, nn.Linear, nn.Conv2d, nn.LayerNorm, *_ACTIVATIONS)
_MOST_ROWS = 4096  # in one pass; for more, the system's fresh pages cost as much as the arithmetic


def is_stock(critic: Any) -> bool:
    """Whether it is an MLP on numbers or images, with no part of the user's."""
    return (
        is_unmodified(critic, Critic)
        and is_unmodified(critic.encoder, ObservationEncoder)
        and not critic.encoder.agent_ids
        and not hasattr(critic.encoder, "extractor")
        and all(map(_is_stock_part, critic.encoder.parts.modules()))
        and all(is_unmodified(x, *_LAYERS) for x in critic.network.modules())
    )


def _is_stock_part(part: nn.Module) -> bool:
    of_the_core = [type(part)] if type(part).__module__.startswith("rl_core.nn.") else []
    return is_unmodified(part, *_LAYERS, *of_the_core)


def values(critic: Any, steps: TensorDictBase) -> Tensor:
    """Those of `[envs, time]` steps."""
    return _in_passes(critic, _flat(critic, steps)).unflatten(0, steps.shape)


def next_values(
    critic: Any, now: TensorDictBase, value: Tensor, following: TensorDictBase
) -> Tensor:
    """Most are the `value` of the step after, and only the others are computed."""
    seen, ahead = _flat(critic, now), _flat(critic, following)
    differs = [(x.roll(-1, 0) != ahead[key]).reshape(len(x), -1).any(1) for key, x in seen.items()]
    rows = torch.stack(differs).any(0).nonzero().squeeze(1)
    others = _in_passes(critic, {key: x[rows] for key, x in ahead.items()})
    return value.flatten(0, 1).roll(-1, 0).index_copy_(0, rows, others).view_as(value)


def _flat(critic: Any, steps: TensorDictBase) -> dict[NestedKey, Tensor]:
    return {key: steps[key].flatten(0, 1) for key in critic.in_keys}


def _in_passes(critic: Any, rows: dict[NestedKey, Tensor]) -> Tensor:
    passes = zip(*(x.split(_MOST_ROWS) for x in rows.values()), strict=True)
    inputs = (TensorDict(dict(zip(rows, x, strict=True)), x[0].shape[:1]) for x in passes)
    return torch.cat([critic(td)["state_value"] for td in inputs])
