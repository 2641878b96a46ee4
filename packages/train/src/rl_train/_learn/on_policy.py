"""The on-policy learner."""

import itertools
import logging
import statistics
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

import torch
from annotated_types import Interval
from tensordict import TensorDictBase
from torch import Tensor

from rl_core import Estimator, Loss, Optimizer, UsageError, checked
from rl_train._groups import Group, group_view, prefixed
from rl_train._learn.minibatches import Minibatches, coarsest_unit
from rl_train._learn.optimizer import Adam, NonFiniteError
from rl_train._learn.reward_scale import ReturnScaler
from rl_train._processes import torchrun

log = logging.getLogger("rl_train")


class OnPolicyLearner:
    """Estimates each batch's advantages, then descends the loss over epochs of minibatches.

    Args:
        loss: The loss; or one for each team, by name.
        estimator: Adds the advantages; likewise.
        epochs: How many passes to make over a batch.
        minibatch_size: The most steps in one update; none takes the whole batch.
        micro_batch_size: The most steps in one forward pass, to bound memory. A minibatch's
            gradients are added up; its advantages are normalised one micro-batch at a time.
        learning_rate: The optimiser's first step size.
        target_kl: Leave a batch once a minibatch's `kl` is over 1.5 times this.
        reward_scale: Multiplies the rewards that are learnt from; reported returns stay raw.
            "running" divides by the running deviation of the discounted return, and clips to ±10.
        make_optimizer: Makes an optimiser from parameters and a learning rate.
        compile: Pass the loss through `torch.compile`.
    """

    @checked
    def __init__(
        self,
        loss: Loss | Mapping[str, Loss],
        estimator: Estimator | Mapping[str, Estimator],
        *,
        epochs: Annotated[int, Interval(ge=1, le=1000)] = 4,
        minibatch_size: Annotated[int, Interval(ge=1, le=10**8)] | None = 256,
        micro_batch_size: Annotated[int, Interval(ge=1, le=10**8)] | None = None,
        learning_rate: Annotated[float, Interval(ge=0, le=10)] = 1e-3,
        target_kl: Annotated[float, Interval(gt=0, le=100)] | None = None,
        reward_scale: Annotated[float, Interval(gt=0, le=1e9)] | Literal["running"] = 1.0,
        make_optimizer: Callable[..., Optimizer] = Adam,
        compile: bool = False,
    ) -> None:
        self.epochs, self.minibatch_size = epochs, minibatch_size
        self.micro_batch_size = micro_batch_size
        self.target_kl, self.reward_scale = target_kl, reward_scale
        by_group: Mapping[Any, Loss] = loss if isinstance(loss, Mapping) else {(): loss}
        if micro_batch_size and any(
            getattr(x, "reduction", "mean") != "mean" for x in by_group.values()
        ):
            raise UsageError('micro_batch_size needs a loss whose reduction is "mean"')
        self._warned = False
        self.losses: dict[Group, Any] = dict(by_group)
        self.estimators: dict[Group, Any] = {
            group: estimator[group] if isinstance(estimator, Mapping) else estimator
            for group in by_group
        }
        self.optimizers = {
            group: make_optimizer(list(x.parameters()), learning_rate)
            for group, x in by_group.items()
        }
        self._forward = {group: torch.compile(x) if compile else x for group, x in by_group.items()}
        self._scalers = {group: ReturnScaler() for group in by_group}

    def update(self, batch: TensorDictBase, progress: float = 0.0) -> dict[str, float]:
        """Learn from `batch`, which is left as it was, and return the minibatches' mean metrics."""
        metrics: dict[str, float] = {}
        for group, loss in self.losses.items():
            data = group_view(batch, group, list(self.losses))
            self._scale_rewards(group, data)
            try:
                own = self._descend(group, self.estimators[group](data), progress)
            except NonFiniteError as error:
                raise NonFiniteError(
                    f"for the team {group!r}, {error}" if group else error
                ) from None
            if own and hasattr(loss, "after_batch"):
                loss.after_batch(own)
            metrics |= {prefixed(group, name): value for name, value in own.items()}
        return metrics

    def state_dict(self) -> dict[Group, Any]:
        """The optimisers' and reward scalers' state. The losses and networks keep their own."""
        return {
            group: {
                "optimizer": getattr(self.optimizers[group], "state_dict", dict)(),
                "scaler": scaler.state_dict(),
            }
            for group, scaler in self._scalers.items()
        }

    def load_state_dict(self, state: dict[Group, Any]) -> None:
        for group, scaler in self._scalers.items():
            optimizer: Any = self.optimizers[group]
            if state[group]["optimizer"]:
                optimizer.load_state_dict(state[group]["optimizer"])
            scaler.load_state_dict(state[group]["scaler"])

    def _scale_rewards(self, group: Group, data: TensorDictBase) -> None:
        scale = self.reward_scale
        if isinstance(scale, str):
            scale = self._scalers[group].update(data, getattr(self.estimators[group], "gamma", 1.0))
            # The first reward after a long drought would otherwise be hundreds of deviations.
            data["next", "reward"] = (data["next", "reward"] * scale).clamp(-10, 10)
        elif scale != 1:
            data["next", "reward"] = data["next", "reward"] * scale

    def _descend(self, group: Group, data: TensorDictBase, progress: float) -> dict[str, float]:
        loss, optimizer = self.losses[group], self.optimizers[group]
        unit = coarsest_unit(loss, getattr(loss, "actor_network", None))
        if hasattr(loss, "in_keys"):
            data = data.select(*loss.in_keys, "mask", "group_id", strict=False)
            data.filter_empty_()  # a node left with no entry would still be cut for each minibatch
        minibatches = Minibatches(data, unit, self.minibatch_size, self.micro_batch_size)
        minibatches.count = max(torchrun.gather(minibatches.count))
        outputs: list[dict[str, Any]] = []
        steps = []
        for minibatch in itertools.chain.from_iterable([minibatches] * self.epochs):
            first = len(outputs)
            for micro_batch in minibatch:
                out = self._forward[group](micro_batch)
                optimizer.backward(out)
                scalars = ((key, x) for key, x in out.items() if not x.ndim)
                outputs.append({key: x.detach() if x.requires_grad else x for key, x in scalars})
            if self.target_kl and _kl(outputs[first:]) > 1.5 * self.target_kl:
                optimizer.zero_grad()
                break
            steps.append(optimizer.step(progress))
            if hasattr(loss, "after_step"):
                loss.after_step()
        if not minibatches.count:
            return {}
        if len(steps) > 1 and getattr(loss, "one_update", False) and not self._warned:
            self._warned = True
            log.warning(
                "%s is right only for the policy that acted, but takes %d updates on a batch; "
                'set learner.epochs = 1 and learner.minibatch_size = "none"',
                type(loss).__name__,
                len(steps),
            )
        means = {key: statistics.mean(step[key] for step in steps) for key in (steps or [{}])[0]}
        return {**_weighted_means(outputs), **means, "updates": len(steps)}


def _kl(outputs: list[dict[str, Tensor]]) -> float:
    wanted: list[Any] = [
        {key: out[key] for key in ("kl", "kl_approx", "count") if key in out} for out in outputs
    ]
    means = _weighted_means(wanted)
    if not means:
        raise UsageError("learner.target_kl needs a loss that reports kl, as the PPO losses do")
    return means["kl" if "kl" in means else "kl_approx"]


def _weighted_means(outputs: list[dict[str, Tensor]]) -> dict[str, float]:
    """Each scalar's mean over the minibatches of all ranks, weighted by `count`."""
    counts = [float(out["count"]) if "count" in out else 1.0 for out in outputs]
    sums = {}
    for key in dict.fromkeys(key for out in outputs for key in out if key != "count"):
        pairs = [(out[key], n) for out, n in zip(outputs, counts, strict=True) if key in out]
        values = torch.stack([value for value, _ in pairs]).tolist()
        total = sum(value * n for value, (_, n) in zip(values, pairs, strict=True))
        sums[key] = total, sum(n for _, n in pairs)
    every = torchrun.gather(sums)
    means = {}
    for key in dict.fromkeys(key for own in every for key in own):
        totals, weights = zip(*(own[key] for own in every if key in own), strict=True)
        means[key] = sum(totals) / max(sum(weights), 1)
    return means
