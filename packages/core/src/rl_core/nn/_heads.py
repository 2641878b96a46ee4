"""From a network's output to a distribution over the actions of a spec."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rl_core._errors import UsageError
from rl_core._specs import Bounded, Categorical, Composite, Spec, Unbounded
from rl_core.nn._distributions import (
    ActionDistribution,
    IndependentNormal,
    Joint,
    MaskedCategorical,
    TanhNormal,
)


class ActionHead(nn.Module):
    """Reads `in_features` network outputs as the parameters of a distribution over `spec`.

    A choice has `logits`, and honours an `action_mask` of the same shape. Continuous actions
    have `loc` and a learnt `scale` that does not depend on the observation. The parts of a
    composite action have theirs under `params.<part>`, and masks under `action_mask.<part>`.

    Args:
        spec: One agent's action, without batch axes.
        distribution: For continuous actions: a "normal", which the env clips to its bounds, or
            a "tanh-normal", which stays inside them.
        log_std_init: The logarithm of the first `scale`.
        n_agents: Give each index of the output's last batch axis a `scale` of its own.
    """

    def __init__(
        self,
        spec: Spec,
        *,
        distribution: Literal["normal", "tanh-normal"] = "normal",
        log_std_init: float = 0.0,
        n_agents: int | None = None,
    ) -> None:
        super().__init__()
        log_std = torch.full((n_agents,) if n_agents else (), float(log_std_init))
        self.part = _part(spec, distribution == "tanh-normal", log_std)
        self.in_features: int = self.part.size
        self.out_keys: list[str] = self.part.keys

    @torch.no_grad()
    def init_bias(self, network: nn.Module) -> None:
        """Set the bias of `network`'s last linear layer so that a new policy acts inside the range.

        An env clips its actions, so from outside the range they would all have the same effect.
        """
        last = [layer for layer in network.modules() if isinstance(layer, nn.Linear)][-1]
        last.bias.copy_(torch.from_numpy(self.part.first_output).float())

    def forward(self, output: Tensor) -> dict[str, Any]:
        """The distribution's parameters, by key."""
        return self.part.params(output)

    def dist(
        self, params: Mapping[str, Any] | TensorDictBase, td: TensorDictBase
    ) -> ActionDistribution:
        """The distribution with these parameters, for the steps in `td`."""
        return self.part.dist(params, _entry(td, "action_mask"), td)

    def record(self, dist: ActionDistribution, params: dict[str, Any]) -> dict[str, Any]:
        """`params`, with all else that is needed to score the action that `dist` last gave."""
        return self.part.record(dist, params)


def _entry(td: Any, key: str) -> Any:
    return td[key] if td is not None and key in td else None


def _part(spec: Spec, squash: bool, log_std: Tensor) -> Any:
    if isinstance(spec, Composite):
        return _Parts({k: _part(s, squash, log_std) for k, s in sorted(spec.items())})
    if isinstance(spec, Categorical):
        return Choice(spec)
    if not isinstance(spec, Bounded | Unbounded):
        raise UsageError(f"there is no distribution for actions of type {type(spec).__name__}")
    return Continuous(spec, squash, log_std)


def _unflatten(output: Tensor, shape: tuple[int, ...]) -> Tensor:
    return output if len(shape) == 1 else output.reshape((*output.shape[:-1], *shape))


class Choice(nn.Module):
    valid: Tensor

    def __init__(self, spec: Categorical) -> None:
        super().__init__()
        counts = torch.as_tensor(spec.n, device="cpu")
        self.shape = (*spec.shape, int(counts.max()))
        self.size = spec.shape.numel() * self.shape[-1]
        self.keys = ["logits"]
        self.first_output = np.zeros(self.size)
        valid = torch.arange(self.shape[-1]) < counts.unsqueeze(-1)  # shorter choices are padded
        self.padded = not valid.all()
        self.register_buffer("valid", valid, persistent=False)

    def params(self, output: Tensor) -> dict[str, Any]:
        return {"logits": _unflatten(output, self.shape)}

    def dist(
        self,
        params: Mapping[str, Any] | TensorDictBase,
        mask: Tensor | None,
        stored: TensorDictBase | None,
    ) -> MaskedCategorical:
        logits = params["logits"]
        if mask is not None and mask.shape != logits.shape:
            raise ValueError(
                f"'action_mask' has shape {list(mask.shape)}, expected {list(logits.shape)}"
            )
        if mask is not None:
            mask = mask.bool()
        if self.padded:
            mask = self.valid if mask is None else mask & self.valid
            mask = mask | (self.valid & ~mask.any(-1, keepdim=True))  # never padding, come what may
        return MaskedCategorical(logits, mask=mask, event_dim=len(self.shape) - 1)

    def record(self, dist: MaskedCategorical, params: dict[str, Any]) -> dict[str, Any]:
        return params


class Continuous(nn.Module):
    low: Tensor
    high: Tensor

    def __init__(self, spec: Bounded | Unbounded, squash: bool, log_std: Tensor) -> None:
        super().__init__()
        self.shape = tuple(spec.shape)
        self.size = spec.shape.numel()
        self.keys = ["loc", "scale", "pre_tanh"] if squash else ["loc", "scale"]
        log_std = log_std.reshape((*log_std.shape, *[1] * len(self.shape)))
        self.log_std = nn.Parameter(log_std + torch.zeros(self.shape))
        self.squash = squash
        self.first_output = np.zeros(self.size)
        if isinstance(spec, Bounded) and not squash:
            self.first_output = _first_mean(spec).flatten()
        if squash:
            if not isinstance(spec, Bounded) or not (
                (spec.high - spec.low).isfinite().all() and (spec.low < spec.high).all()
            ):
                raise UsageError(f"a tanh-normal needs a finite range for each action, not {spec}")
            self.register_buffer("low", spec.low.float().cpu().clone(), persistent=False)
            self.register_buffer("high", spec.high.float().cpu().clone(), persistent=False)

    def params(self, output: Tensor) -> dict[str, Any]:
        loc = _unflatten(output, self.shape)
        return {"loc": loc, "scale": self.log_std.exp().expand_as(loc)}

    def dist(
        self,
        params: Mapping[str, Any] | TensorDictBase,
        mask: Tensor | None,
        stored: TensorDictBase | None,
    ) -> ActionDistribution:
        loc, scale, event_dim = params["loc"], params["scale"], len(self.shape)
        if not self.squash:
            return IndependentNormal(loc, scale, event_dim=event_dim)
        pre_tanh = _entry(stored, "pre_tanh")
        return TanhNormal(
            loc, scale, low=self.low, high=self.high, event_dim=event_dim, pre_tanh=pre_tanh
        )

    def record(self, dist: Any, params: dict[str, Any]) -> dict[str, Any]:
        return {**params, "pre_tanh": dist.pre_tanh} if self.squash else params


def _first_mean(spec: Bounded) -> NDArray[np.float64]:
    """The middle of a range that is narrow or excludes 0; else 0, kept 1 away from the bounds.

    A range wider than a million stands for one with an open end, and its middle for nothing.
    """
    low, high = (x.cpu().double().numpy() for x in (spec.low, spec.high))
    widest = np.where((low > 0) | (high < 0), 1e6, 20)  # whose middle is taken
    margin = np.where(high - low <= widest, (high - low) / 2, 1)
    return np.clip(0.0, low + margin, high - margin)


class _Parts(nn.Module):
    def __init__(self, parts: dict[str, Any]) -> None:
        super().__init__()
        self.names = list(parts)
        self.parts: Any = nn.ModuleList(parts.values())  # a part's name may not suit a ModuleDict
        self.sizes = [part.size for part in parts.values()]
        self.size = sum(self.sizes)
        self.keys = ["params"]
        self.first_output = np.concatenate([part.first_output for part in parts.values()])

    def params(self, output: Tensor) -> dict[str, Any]:
        batch = output.shape[:-1]
        pieces = zip(self.names, self.parts, output.split(self.sizes, -1), strict=True)
        params = {name: TensorDict(part.params(piece), batch) for name, part, piece in pieces}
        return {"params": TensorDict(params, batch)}

    def dist(
        self, params: Mapping[str, Any] | TensorDictBase, mask: Any, stored: TensorDictBase | None
    ) -> Joint:
        params, stored = params["params"], _entry(stored, "params")
        parts = {
            name: part.dist(params[name], _entry(mask, name), _entry(stored, name))
            for name, part in zip(self.names, self.parts, strict=True)
        }
        return Joint(parts, params.batch_size)

    def record(self, dist: Joint, params: dict[str, Any]) -> dict[str, Any]:
        own = params["params"]
        for name, part in zip(self.names, self.parts, strict=True):
            own[name].update(part.record(dist.parts[name], dict(own[name].items())))
        return params
