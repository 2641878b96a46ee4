"""The value estimators, as modules that add `advantage` and `value_target` to a batch."""

from typing import Annotated, Any, NamedTuple

import torch
from annotated_types import Interval
from tensordict import TensorDictBase
from torch import Tensor

from rl_core import Module, Policy, UsageError, checked, eval_mode
from rl_core.nn import runs_eagerly
from rl_objectives import _scoring
from rl_objectives._estimators import functions, stock_critic
from rl_objectives._reading import Keyed, KeyMap, blank_inputs, read, read_acted, read_mask

_Unit = Annotated[float, Interval(ge=0, le=1)]
_Cap = Annotated[float, Interval(gt=0, le=1e6)]


class _Inputs(NamedTuple):
    state_value: Tensor
    next_state_value: Tensor
    reward: Tensor
    done: Tensor
    terminated: Tensor


class _ValueEstimator(Keyed):
    """Writes `advantage`, `value_target` and the values into a batch, in eval mode.

    Args:
        gamma: The discount.
        value_network: Writes `state_value`. Without one, the batch must already hold
            `state_value` and `next.state_value`.
        time_dim: The entries' time axis; by default, the batch's last.
        keys: Other keys for the entries, as `set_keys` takes them.
    """

    @checked
    def __init__(
        self,
        *,
        gamma: _Unit = 0.99,
        value_network: Module | None = None,
        time_dim: int | None = None,
        keys: KeyMap | None = None,
    ) -> None:
        super().__init__(None, keys)
        self.gamma, self.value_network, self.time_dim = gamma, value_network, time_dim

    @torch.no_grad()
    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        with eval_mode(*[self] * runs_eagerly()):
            return self._write_estimates(batch)

    def _write_estimates(self, batch: TensorDictBase) -> TensorDictBase:
        keys, following = self.tensor_keys, read(batch, "next")
        reward = read(following, keys.reward)
        if reward.ndim <= max(batch.ndim, 1):
            raise UsageError(
                f"{keys.reward!r} has shape {list(reward.shape)}, expected [*batch, time, 1]"
            )
        mask = read_mask(batch, keys.mask, reward.shape[:-1])
        done = read(following, keys.done, reward.shape)
        given = keys.terminated in following or keys.terminated != "terminated"
        terminated = read(following, keys.terminated, reward.shape) if given else done
        present = mask
        if mask is not None and mask.ndim > batch.ndim and keys.mask in following:
            # A critic that sees the team must see in `next` whom it will see in the step after.
            present = (following[keys.mask] | (mask[..., None] & done & ~terminated))[..., 0]
        values: list[Tensor] = []
        before = None
        by_rows = reward.is_cpu and runs_eagerly() and batch.ndim == 2
        by_rows = (
            by_rows and keys.value == "state_value" and stock_critic.is_stock(self.value_network)
        )
        for td, real in ((batch, mask), (following, present)):
            if self.value_network is not None:
                inputs = blank_inputs(td, self.value_network.in_keys, real)
                if not by_rows:
                    value = read(self.value_network(inputs), keys.value)
                elif before is None:
                    value = stock_critic.values(self.value_network, inputs)
                else:
                    value = stock_critic.next_values(self.value_network, before, values[0], inputs)
                td.set(keys.value, value)
                before = inputs
            elif keys.value not in td:
                raise UsageError(
                    f"{type(self).__name__} has no value_network and the batch has no "
                    f"{keys.value!r}; give the module a critic_network, or use the loss 'grpo'"
                )
            values.append(read(td, keys.value, reward.shape))
        time_dim = self.time_dim
        if time_dim is None or time_dim < 0:  # counted among the batch's axes
            time_dim = max(batch.ndim, 1) + (time_dim or -1)
        advantage, target = self._estimate(
            _Inputs(values[0], values[1], reward, done, terminated),
            batch,
            time_dim=time_dim,
            mask=None if mask is None else mask.unsqueeze(-1).expand_as(reward),
        )
        return batch.set(keys.advantage, advantage).set(keys.value_target, target)

    def _estimate(self, x: _Inputs, batch: TensorDictBase, **layout: Any) -> tuple[Tensor, Tensor]:
        raise NotImplementedError


def _against_value(target: Tensor, x: _Inputs, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    advantage = target - x.state_value
    return advantage if mask is None else advantage.where(mask, 0), target


class GAE(_ValueEstimator):
    """Generalised advantage estimation (Schulman et al. 2016, arXiv:1506.02438).

    Args:
        lmbda: From 0 (one-step errors: low variance) to 1 (whole returns: low bias).
    """

    @checked
    def __init__(self, *, lmbda: _Unit = 0.95, **options: Any) -> None:
        super().__init__(**options)
        self.lmbda = lmbda

    def _estimate(self, x: _Inputs, batch: TensorDictBase, **layout: Any) -> tuple[Tensor, Tensor]:
        lmbda = self._lambdas(x, batch, layout["time_dim"])
        return functions.generalized_advantage_estimate(self.gamma, lmbda, *x, **layout)

    def _lambdas(self, x: _Inputs, batch: TensorDictBase, time_dim: int) -> float | Tensor:
        """The trace goes undimmed through a step that was not the policy's decision."""
        acted = read_acted(batch, self.tensor_keys.acted, x.reward.shape[:-1])
        if acted is None:
            return self.lmbda
        lambdas = torch.full_like(x.state_value, self.lmbda)
        return lambdas.where(acted.roll(-1, time_dim).unsqueeze(-1), 1)


class TDLambdaEstimator(GAE):
    """The lambda-return as the target, and its excess over the value as the advantage."""

    def _estimate(self, x: _Inputs, batch: TensorDictBase, **layout: Any) -> tuple[Tensor, Tensor]:
        lmbda = self._lambdas(x, batch, layout["time_dim"])
        target = functions.td_lambda_return_estimate(self.gamma, lmbda, *x[1:], **layout)
        return _against_value(target, x, layout["mask"])


class TD0Estimator(_ValueEstimator):
    """The one-step return as the target, and its excess over the value as the advantage."""

    def _estimate(self, x: _Inputs, batch: TensorDictBase, **layout: Any) -> tuple[Tensor, Tensor]:
        target = functions.td0_return_estimate(
            self.gamma, x.next_state_value, x.reward, x.terminated, mask=layout["mask"]
        )
        return _against_value(target, x, layout["mask"])


class TD1Estimator(_ValueEstimator):
    """The discounted return as the target, and its excess over the value as the advantage."""

    def _estimate(self, x: _Inputs, batch: TensorDictBase, **layout: Any) -> tuple[Tensor, Tensor]:
        target = functions.td1_return_estimate(self.gamma, *x[1:], **layout)
        return _against_value(target, x, layout["mask"])


class VTrace(_ValueEstimator):
    """V-trace (Espeholt et al. 2018, arXiv:1802.01561), for steps taken by an older policy.

    It also writes the present policy's `proximal_log_prob`, to which the losses take their ratio.

    Args:
        actor_network: The present policy.
        rho_thresh: The cap on the ratio that weighs each step's own error.
        c_thresh: The cap on the ratio that carries later errors back.
    """

    @checked
    def __init__(
        self,
        *,
        actor_network: Policy,
        rho_thresh: _Cap = 1.0,
        c_thresh: _Cap = 1.0,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.actor_network, self.rho_thresh, self.c_thresh = actor_network, rho_thresh, c_thresh

    def _estimate(self, x: _Inputs, batch: TensorDictBase, **layout: Any) -> tuple[Tensor, Tensor]:
        actor, keys = self.actor_network, self.tensor_keys
        mask = None if layout["mask"] is None else layout["mask"][..., 0]
        dist = actor.get_dist(blank_inputs(batch, [*actor.in_keys, *actor.out_keys], mask))
        log_pi = _scoring.score(dist, batch, keys, mask, False)[0].unsqueeze(-1)
        batch.set(keys.proximal_log_prob, log_pi.squeeze(-1))
        log_mu = _scoring.stored_log_prob(batch, keys, x.reward.shape[:-1]).unsqueeze(-1)
        if (acted := read_acted(batch, keys.acted, x.reward.shape[:-1])) is not None:
            log_pi, log_mu = (each.where(acted.unsqueeze(-1), 0) for each in (log_pi, log_mu))
        return functions.vtrace_advantage_estimate(
            self.gamma, log_pi, log_mu, *x, self.rho_thresh, self.c_thresh, **layout
        )


class GroupRelativeEstimator(Keyed):
    """GRPO's advantage: how much better an episode did than the others of its group.

    Each row of the `[rows, time]` entries is one episode, and rows with one `group_id` are a
    group. Every real step gets its row's advantage. There is no `value_target`.

    Args:
        divide_by_std: Measure in the group's standard deviations. Without, groups whose returns
            hardly differ count for less (Liu et al. 2025, arXiv:2503.20783).
        leave_one_out: Compare with the mean of the others alone, as RLOO does (Ahmadian et al.
            2024, arXiv:2402.14740). In a group of n, that multiplies by n / (n - 1).
        keys: Other keys for the entries, as `set_keys` takes them.
    """

    @checked
    def __init__(
        self, *, divide_by_std: bool = True, leave_one_out: bool = False, keys: KeyMap | None = None
    ) -> None:
        super().__init__(None, keys)
        self.divide_by_std, self.leave_one_out = divide_by_std, leave_one_out

    @torch.no_grad()
    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        keys = self.tensor_keys
        reward = read(read(batch, "next"), keys.reward)
        if reward.ndim < 3:
            raise UsageError(
                f"{keys.reward!r} has shape {list(reward.shape)}, expected [rows, time, 1]"
            )
        if keys.group_id not in batch:
            raise UsageError(
                f"the batch has no entry {keys.group_id!r}; group-relative advantages need a "
                "collector that gives whole episodes in groups, such as 'episodes'"
            )
        mask = read_mask(batch, keys.mask, reward.shape[:-1])
        real = torch.ones_like(reward, dtype=torch.bool) if mask is None else mask.unsqueeze(-1)
        groups = batch[keys.group_id].reshape(len(reward), -1)[:, 0]
        if len(groups.unique()) == len(groups):
            raise UsageError("every group has one episode, so no episode has an advantage")
        advantage = functions.group_relative_advantage(
            reward.where(real, 0).sum(1),
            groups,
            divide_by_std=self.divide_by_std,
            leave_one_out=self.leave_one_out,
            mask=real.any(1),
        )
        return batch.set(keys.advantage, advantage.unsqueeze(1).where(real, 0))


class IdentityEstimator:
    """Leaves a batch as it is, for a loss that needs no advantage."""

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        return batch
