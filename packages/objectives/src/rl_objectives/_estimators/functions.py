"""Value estimators as functions of tensors. `rl_objectives.functional` has their conventions."""

import torch
from torch import Tensor

from rl_objectives._estimators.trace import Rate, ahead, trace


def generalized_advantage_estimate(
    gamma: Rate,
    lmbda: Rate,
    state_value: Tensor,
    next_state_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None = None,
    *,
    time_dim: int = -2,
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The advantage A and the value target A + V (Schulman et al. 2016, arXiv:1506.02438).

    A[t] = r[t] + gamma V'[t] - V[t] + gamma lambda A[t + 1]
    """
    terminated = done if terminated is None else terminated
    _check(
        reward,
        {"state_value": state_value, "next_state_value": next_state_value},
        {"done": done, "terminated": terminated, "mask": mask},
        {"gamma": gamma, "lmbda": lmbda},
    )
    advantage = trace(
        gamma, lmbda, state_value, next_state_value, reward, done, terminated, mask, time_dim
    )
    return advantage, advantage + _real(state_value, mask)


def td0_return_estimate(
    gamma: Rate,
    next_state_value: Tensor,
    reward: Tensor,
    terminated: Tensor | None = None,
    *,
    done: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """The one-step return G[t] = r[t] + gamma V'[t]."""
    terminated = done if terminated is None else terminated
    if terminated is None:
        raise ValueError("td0_return_estimate needs `terminated`")
    _check(
        reward,
        {"next_state_value": next_state_value},
        {"terminated": terminated, "mask": mask},
        {"gamma": gamma},
    )
    if reward.numel() > 8192 or reward.dtype.itemsize < 4 or mask is not None:
        return trace(gamma, 0.0, None, next_state_value, reward, terminated, terminated, mask, None)
    future = next_state_value.masked_fill(terminated, 0)  # too few to be worth the loop
    if isinstance(gamma, Tensor):
        return torch.addcmul(reward, gamma, future)
    return torch.add(reward, future, alpha=gamma)


def td1_return_estimate(
    gamma: Rate,
    next_state_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None = None,
    rolling_gamma: bool | None = None,
    *,
    time_dim: int = -2,
    mask: Tensor | None = None,
) -> Tensor:
    """The discounted return G[t] = r[t] + gamma G[t + 1], which ends on V' where it is cut short.

    `rolling_gamma` may only be None or True: each step is discounted by its own gamma.
    """
    return td_lambda_return_estimate(
        gamma,
        1.0,
        next_state_value,
        reward,
        done,
        terminated,
        rolling_gamma,
        time_dim=time_dim,
        mask=mask,
    )


def td_lambda_return_estimate(
    gamma: Rate,
    lmbda: Rate,
    next_state_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None = None,
    rolling_gamma: bool | None = None,
    *,
    time_dim: int = -2,
    mask: Tensor | None = None,
) -> Tensor:
    """The lambda-return (Sutton and Barto 2018, section 12.1).

    G[t] = r[t] + gamma ((1 - lambda) V'[t] + lambda G[t + 1])

    `rolling_gamma` may only be None or True: each step is discounted by its own gamma.
    """
    if rolling_gamma is False:
        raise ValueError("rolling_gamma=False is not supported: each step uses its own gamma")
    terminated = done if terminated is None else terminated
    _check(
        reward,
        {"next_state_value": next_state_value},
        {"done": done, "terminated": terminated, "mask": mask},
        {"gamma": gamma, "lmbda": lmbda},
    )
    return trace(gamma, lmbda, None, next_state_value, reward, done, terminated, mask, time_dim)


def vtrace_advantage_estimate(
    gamma: Rate,
    log_pi: Tensor,
    log_mu: Tensor,
    state_value: Tensor,
    next_state_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None = None,
    rho_thresh: Rate = 1.0,
    c_thresh: Rate = 1.0,
    time_dim: int = -2,
    *,
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The V-trace advantage A and value target v (Espeholt et al. 2018, arXiv:1802.01561).

    With the ratio pi / mu of the present to the acting policy, capped as rho and as c:

    v[t] - V[t] = rho[t] (r[t] + gamma V'[t] - V[t]) + gamma c[t] (v[t + 1] - V[t + 1])
    A[t] = rho[t] (r[t] + gamma v[t + 1] - V[t])
    """
    terminated = done if terminated is None else terminated
    values = {"state_value": state_value, "next_state_value": next_state_value}
    _check(
        reward,
        {"log_pi": log_pi, "log_mu": log_mu, **values},
        {"done": done, "terminated": terminated, "mask": mask},
        {"gamma": gamma},
    )
    dtype = torch.promote_types(state_value.dtype, reward.dtype)
    work = torch.promote_types(dtype, torch.float32)
    value, next_value, reward = (
        _real(x, mask).to(work) for x in (state_value, next_state_value, reward)
    )
    ratio = _real(log_pi.to(work) - log_mu.to(work), mask).exp()
    rho, c = ratio.clamp(max=rho_thresh), ratio.clamp(max=c_thresh)
    error = rho * (td0_return_estimate(gamma, next_value, reward, terminated, mask=mask) - value)
    zero = torch.zeros_like(error)
    target = value + trace(gamma, c, None, zero, error, done, terminated, mask, time_dim)
    flows = ~done & ahead(torch.ones_like(done) if mask is None else mask, time_dim)
    next_target = ahead(target, time_dim).where(flows, next_value)
    returns = td0_return_estimate(gamma, next_target, reward, terminated, mask=mask)
    return (rho * (returns - value)).to(dtype), target.to(dtype)


def group_relative_advantage(
    score: Tensor,
    group_id: Tensor,
    *,
    divide_by_std: bool = True,
    leave_one_out: bool = False,
    mask: Tensor | None = None,
) -> Tensor:
    """How far each row's score is from its group's mean (Shao et al. 2024, arXiv:2402.03300).

    `score` and `mask` are `[rows, ...]`, and `group_id` is `[rows]`. With `divide_by_std` the
    distance is in the group's (unbiased) standard deviations. With `leave_one_out` it is from the
    mean of the group's other rows. Equal scores give exactly 0.
    """
    if group_id.shape != score.shape[:1]:
        raise ValueError(
            f"'group_id' has shape {list(group_id.shape)}, expected {list(score.shape[:1])}"
        )
    _check(score, {}, {"mask": mask}, {})
    real = torch.ones_like(score, dtype=torch.bool) if mask is None else mask
    # The place of a group's first row among the sorted ids numbers the groups with no host sync.
    group = torch.searchsorted(group_id.sort().values, group_id.contiguous())
    index = group.reshape(-1, *[1] * (score.ndim - 1)).expand_as(score)

    def pooled(x: Tensor, reduce: str) -> Tensor:
        if reduce == "sum" and not x.is_cpu:  # a GPU scatters in any order, but sorts for this
            return torch.zeros_like(x).index_put_((group,), x, accumulate=True)[group]
        return x.scatter_reduce(0, index, x, reduce, include_self=False)[group]

    dtype = score.dtype if score.is_floating_point() else torch.float32
    score = score.to(torch.promote_types(dtype, torch.float32))
    # Measured from the best score, equal scores are zeros and leave no rounding error to amplify.
    score = (score - pooled(score.where(real, -torch.inf), "amax")).where(real, 0)
    count = pooled(real.to(score.dtype), "sum")
    advantage = (score - pooled(score, "sum") / count.clamp(min=1)).where(real, 0)
    if divide_by_std:
        variance = pooled(advantage * advantage, "sum") / (count - 1).clamp(min=1)
        advantage = advantage / variance.clamp(min=1e-12).sqrt()
    if leave_one_out:
        advantage = advantage * count / (count - 1).clamp(min=1)
    return advantage.to(dtype)


def _real(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else x.where(mask, 0)


def _check(
    reward: Tensor,
    numbers: dict[str, Tensor],
    flags: dict[str, Tensor | None],
    rates: dict[str, Rate],
) -> None:
    shape = reward.shape
    for name, x in (*numbers.items(), *flags.items(), *rates.items()):
        if isinstance(x, Tensor) and x.shape != shape and not (name in rates and x.numel() == 1):
            raise ValueError(f"{name!r} has shape {list(x.shape)}, but 'reward' has {list(shape)}")
    for name, flag in flags.items():
        if flag is not None and flag.dtype != torch.bool:
            raise ValueError(f"{name!r} must have dtype torch.bool, not {flag.dtype}")
