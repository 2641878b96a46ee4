"""The networks that the modules are made of. Each has an observation encoder of its own."""

from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import InteractionType, interaction_type
from torch import Tensor, nn

from rl_core import Spec, UsageError
from rl_core.nn import Memory, ObservationEncoder, TanhNormal
from rl_offpolicy._transitions import read


class Range(nn.Module):
    """The bounds of an action spec, ours or TorchRL's. They follow `.to()`, and are not saved."""

    low: Tensor
    high: Tensor
    centre: Tensor
    radius: Tensor

    def __init__(self, spec: Any) -> None:
        super().__init__()
        if hasattr(spec, "keys") and list(spec.keys()) == ["action"]:
            spec = spec["action"]
        continuous = hasattr(spec, "low") and spec.dtype.is_floating_point
        if not (continuous and ((spec.high - spec.low).isfinite() & (spec.low < spec.high)).all()):
            raise UsageError(
                "this algorithm needs one continuous action with finite bounds, each low below its "
                f"high, not {spec}; a batched env takes env.clip_actions; "
                'for a choice among actions, take the loss "dqn" or "sac"'
            )
        low, high = spec.low.float().cpu().clone(), spec.high.float().cpu().clone()
        values = {"low": low, "high": high, "centre": (low + high) / 2, "radius": (high - low) / 2}
        for key, value in values.items():
            self.register_buffer(key, value, persistent=False)
        self.shape, self._unit = low.shape, bool((low == -1).all() and (high == 1).all())

    def to_unit(self, action: Tensor) -> Tensor:
        return action if self._unit else (action - self.centre) / self.radius

    def from_unit(self, unit: Tensor) -> Tensor:
        return unit if self._unit else torch.addcmul(self.centre, self.radius, unit)

    def of(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The bounds of one of `actions`, though the spec may have an env's batch axes."""
        one = (0,) * (len(self.shape) - (actions.ndim - 1))
        return (self.low[one], self.high[one]) if one else (self.low, self.high)


class Head(nn.Module):
    """Writes `network(encoder(td))` as its one output."""

    def __init__(
        self, encoder: ObservationEncoder | Memory, network: nn.Module, out_key: str
    ) -> None:
        super().__init__()
        self.encoder, self.network, self.out_key = encoder, network, out_key
        self.in_keys: list[NestedKey] = list(encoder.in_keys)
        self.out_keys: list[NestedKey] = [out_key]

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        return td.set(self.out_key, self.network(self.encoder(td)))


class _Actor(Head):
    def __init__(self, encoder: ObservationEncoder, network: nn.Module, spec: Spec) -> None:
        super().__init__(encoder, network, "action")
        self.range = Range(spec)

    def _shaped(self, output: Tensor) -> Tensor:
        shape = self.range.shape
        return output if len(shape) == 1 else output.reshape((*output.shape[:-1], *shape))


class DeterministicActor(_Actor):
    """Squashes the network's output into the action's range."""

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        unit = self._shaped(self.network(self.encoder(td))).tanh()
        return td.set("action", self.range.from_unit(unit))


class ChoiceActor(Head):
    """Takes the allowed choice whose `logits` are highest."""

    def __init__(self, encoder: ObservationEncoder, network: nn.Module) -> None:
        super().__init__(encoder, network, "logits")
        self.in_keys.append("action_mask")
        self.out_keys.append("action")

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        td = super().forward(td)
        return td.set("action", best_choice(td["logits"], td))


class GaussianActor(_Actor):
    """A tanh-normal policy. The network gives its `loc` and then the logarithm of its `scale`."""

    def __init__(self, encoder: ObservationEncoder, network: nn.Module, spec: Spec) -> None:
        super().__init__(encoder, network, spec)
        self.out_keys = ["loc", "scale", "pre_tanh", "action", "action_log_prob"]

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        dist = self.get_dist(td)
        return self.write(td, dist, dist.sample() if exploring() else dist.mode)

    def write(self, td: TensorDictBase, dist: Any, action: Tensor) -> TensorDictBase:
        td.set("action", action).set("action_log_prob", dist.log_prob(action))
        td.set("loc", dist.normal.loc).set("scale", dist.normal.scale)
        return td.set("pre_tanh", dist.pre_tanh)

    def get_dist(self, td: TensorDictBase) -> TanhNormal:
        loc, log_scale = self.network(self.encoder(td)).chunk(2, -1)
        return self.dist(self._shaped(loc), self._shaped(log_scale).clamp(-10, 2).exp(), td)

    def build_dist_from_params(self, td: TensorDictBase) -> TanhNormal:
        return self.dist(td["loc"], td["scale"], td)

    def dist(self, loc: Tensor, scale: Tensor, td: TensorDictBase) -> TanhNormal:
        bounds, stored = self.range, td.get("pre_tanh", None)
        dims = len(bounds.shape)
        return TanhNormal(
            loc, scale, low=bounds.low, high=bounds.high, event_dim=dims, pre_tanh=stored
        )


def exploring() -> bool:
    return interaction_type() in (None, InteractionType.RANDOM)


def allowed_only(values: Tensor, td: TensorDictBase) -> Tensor:
    """The values, with -inf where `action_mask` forbids a choice, unless it forbids all."""
    if "action_mask" not in td:
        return values
    allowed = read(td, "action_mask", values.shape).bool()
    return values.where(allowed | ~allowed.any(-1, keepdim=True), -torch.inf)


def best_choice(values: Tensor, td: TensorDictBase) -> Tensor:
    return allowed_only(values, td).argmax(-1)


def gumbel_like(values: Tensor) -> Tensor:
    """Noise with which the highest of some logits is a sample from their softmax."""
    return -(-torch.rand_like(values).clamp(min=1e-30).log()).log()
