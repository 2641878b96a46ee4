"""One way to score, compare and measure distributions: rl-core's, torch's or tensordict's."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rl_core import UsageError
from rl_core.batch import blank
from rl_core.nn import ActionDistribution
from rl_objectives._reading import Keys, constant, listed, read


def score(
    dist: Any, td: TensorDictBase, keys: Keys, mask: Tensor | None, with_entropy: bool
) -> tuple[Tensor, Tensor | None]:
    """The stored action's log-probability, summed over its parts, and the entropy if asked."""
    composite = hasattr(dist, "dists")  # tensordict's, which finds its parts by key
    action = td.select(*listed(keys.action)) if composite else read(td, keys.action)
    if mask is not None:
        action = blank(action, mask)
        if isinstance(action, Tensor) and not isinstance(dist, ActionDistribution):
            # Zero may lie outside a stranger's support; one of its own samples does not.
            action = action + blank(dist.sample(), ~mask)
    return _summed(dist.log_prob(action)), entropy(dist) if with_entropy else None


def stored_log_prob(td: TensorDictBase, keys: Keys, steps: torch.Size) -> Tensor:
    """The log-probability under the policy that acted, summed over the action's parts."""
    parts = [read(td, key, steps) for key in listed(keys.sample_log_prob)]
    return constant(sum(parts[1:], parts[0]))


def ratio_base(td: TensorDictBase, keys: Keys, steps: torch.Size) -> Tensor:
    """The log-probability under the policy whose advantages the batch has.

    V-trace has already weighted them for the lag of the one that acted, and a ratio to that one
    would do so again (Hilton et al. 2022, arXiv:2110.00641).
    """
    if keys.proximal_log_prob in td:
        return constant(read(td, keys.proximal_log_prob, steps))
    return stored_log_prob(td, keys, steps)


def entropy(dist: Any) -> Tensor:
    """The entropy, or an estimate from one sample where there is no closed form."""
    if hasattr(dist, "dists"):
        return torch.stack([entropy(part) for part in dist.dists.values()]).sum(0)
    try:
        return dist.entropy()
    except NotImplementedError:
        if dist.has_rsample:
            return -dist.log_prob(dist.rsample())
        # Without reparameterisation the gradient comes from the score function.
        log_prob = dist.log_prob(dist.sample())
        return -log_prob.detach() * (log_prob - log_prob.detach()).exp()


def aux_losses(dist: Any) -> dict[str, Tensor]:
    """The terms that the policy's own pass asks for, as a mixture of experts does for balance."""
    return getattr(dist, "aux_losses", {})


def kl_divergence(old: Any, new: Any) -> Tensor:
    """KL(old || new), or an estimate from one sample where there is no closed form."""
    if isinstance(old, ActionDistribution):
        if not isinstance(new, type(old)) and not isinstance(old, type(new)):
            raise UsageError(
                f"get_dist gives a {type(new).__name__}, but the policy's stored parameters give a "
                f"{type(old).__name__}; override build_dist_from_params to match"
            )
        return old.kl(new)
    if hasattr(old, "dists"):
        parts = [kl_divergence(part, new.dists[name]) for name, part in old.dists.items()]
        return torch.stack(parts).sum(0)
    try:
        return torch.distributions.kl_divergence(old, new)
    except NotImplementedError:
        action = old.sample()
        return old.log_prob(action) - new.log_prob(action)


def _summed(log_prob: Any) -> Tensor:
    if isinstance(log_prob, Tensor):
        return log_prob
    return torch.stack(list(log_prob.values(True, True))).sum(0)
