"""The on-policy learner."""

import math
from collections.abc import Callable, Mapping
from operator import call
from typing import Annotated, Any, Literal

import torch
from annotated_types import Interval
from tensordict import TensorDictBase

from rl_core import (
    Estimator,
    Loss,
    Optimizer,
    UpdateStep,
    UsageError,
    checked,
    distributed,
    eval_mode,
    optional,
    parameter_groups,
    refuse,
)
from rl_core.batch import team_view
from rl_train._learn.adam import Adam
from rl_train._learn.adaptive_rate import AdaptiveRate
from rl_train._learn.compiled_estimate import CompiledEstimate
from rl_train._learn.critic_fit import critic_step
from rl_train._learn.minibatches import Minibatches
from rl_train._learn.reward_scale import ReturnScaler
from rl_train._learn.torch_optimizer import TorchOptimizer, is_torch_optimizer

Team = str | tuple[()]
Rate = Annotated[float, Interval(ge=0, le=10)]


class OnPolicyLearner:
    """Estimates each batch's advantages, then descends the loss over epochs of minibatches.

    Args:
        loss: The loss; or one for each team, by name.
        estimator: Adds the advantages; one for all teams, or one for each. If the loss does not
            train its critic, the learner does.
        epochs: How many passes to make over a batch. More learns from fewer frames, until `kl` and
            `clip_fraction` show that the policy has moved too far from the one that acted.
        minibatch_size: The most steps in one update; none takes the whole batch. Smaller ones give
            more and noisier updates.
        micro_batch_size: The most steps in one forward pass, to bound memory. A minibatch's
            gradients are added up; its advantages are normalised one micro-batch at a time.
        learning_rate: The optimiser's first step size.
        team_learning_rates: Those of the teams that have one of their own, by name.
        param_groups: Other settings of the optimiser for parts of the loss, by name, as in
            `{ critic_network = { lr = 3e-3 } }`.
        target_kl: Leave a batch once a minibatch's `kl` is over 1.5 times this.
        desired_kl: Adapt the learning rate at each minibatch to keep `kl` near this, such as 0.01.
        reward_scale: Multiplies the rewards that are learnt from; reported returns stay raw.
            "running" divides by the running deviation of the discounted return.
        make_optimizer: Makes an optimiser from parameters and a learning rate. One of
            `torch.optim` is wrapped in a `TorchOptimizer`.
        compile: Run each update as a compiled graph.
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
        learning_rate: Rate = 1e-3,
        team_learning_rates: Mapping[str, Rate] | None = None,
        param_groups: dict[str, dict[str, Any]] | None = None,
        target_kl: Annotated[float, Interval(gt=0, le=100)] | None = None,
        desired_kl: Annotated[float, Interval(gt=0, le=100)] | None = None,
        reward_scale: Annotated[float, Interval(gt=0, le=1e9)] | Literal["running"] = 1.0,
        make_optimizer: Callable[..., Optimizer | torch.optim.Optimizer] = Adam,
        compile: bool = False,
    ) -> None:
        self.epochs, self.minibatch_size = epochs, minibatch_size
        self.micro_batch_size = micro_batch_size
        self.target_kl, self.desired_kl, self.reward_scale = target_kl, desired_kl, reward_scale
        self.learning_rate = self._rate = learning_rate
        self._own_rates: dict[Any, float] = dict(team_learning_rates or {})
        self.loss, self.estimator = loss, estimator
        self.losses: dict[Team, Loss] = (
            dict(loss.items()) if isinstance(loss, Mapping) else {(): loss}
        )
        self.estimators: dict[Team, Estimator] = {}
        self.optimizers: dict[Team, Optimizer] = {}
        self._steps: dict[Team, UpdateStep] = {}
        self._critic_steps: dict[Team, UpdateStep] = {}  # where the loss does not train the critic
        for team, each in self.losses.items():
            self.estimators[team] = (
                estimator[str(team)] if isinstance(estimator, Mapping) else estimator
            )
            groups = parameter_groups(each, param_groups) if param_groups else [*each.parameters()]
            rate = self._own_rates.get(team, learning_rate)
            made: Any = make_optimizer(groups, rate)
            self.optimizers[team] = TorchOptimizer(made) if is_torch_optimizer(made) else made
            self._steps[team] = UpdateStep(
                each,
                self.optimizers[team],
                team=team,
                micro_batch_size=micro_batch_size,
                param_groups=param_groups,
                compile=compile,
            )
            options: Any = {"team": team, "micro_batch_size": micro_batch_size}
            if fit := critic_step(each, self.estimators[team], rate, **options):
                self._critic_steps[team] = fit
        self._estimates = {team: CompiledEstimate() if compile else call for team in self.losses}
        self._scalers = {team: ReturnScaler() for team in self.losses}
        self._rates = {team: AdaptiveRate(x) for team, x in self.optimizers.items() if desired_kl}
        self._adapting: AdaptiveRate | None = None  # that of the team which is learning

    @staticmethod
    def planned_updates(recipe: Mapping[str, Any]) -> float:
        """About how many updates the recipe's frames will earn."""
        learner = recipe["learner"]
        batch = recipe["env"].get("num_envs", 1) * recipe["collector"].get("steps", 128)
        size = min(learner.get("minibatch_size") or batch, batch)
        return recipe["frames"] * learner.get("epochs", 1) / size

    def update(self, batch: TensorDictBase, progress: float = 0.0) -> dict[str, float]:
        """Learn from `batch`, which is left as it was, and return the minibatches' mean metrics.

        Teams learn one after another, in the order of `losses`.
        """
        if self.learning_rate != self._rate:  # a hook has changed it
            self._rate = self.learning_rate
            for step in (*self._steps.values(), *self._critic_steps.values()):
                step.set_learning_rate(self._own_rates.get(step.team, self._rate))
        metrics: dict[str, float] = {}
        for team, step in ((team, self._steps[team]) for team in self.losses):
            step.optimizer, step.micro_batch_size = self.optimizers[team], self.micro_batch_size
            data = team_view(batch, team, list(self.losses))
            self._scale_rewards(team, data)
            with eval_mode(self.estimators[team]):
                data = self._estimates[team](self.estimators[team], data)
            metrics |= self._fit_critic(team, data, progress)
            optional.Loss(self.losses[team]).before_batch(data)
            minibatches = self._minibatches(team, data)
            self._start_adapting(team, minibatches.count * self.epochs)
            veto = self._watch_kl if self.target_kl or self._adapting else None
            # Eagerly, each pass is a copy of the batch. Compiled, each call has checks to make.
            for indices in minibatches.passes(self.epochs, at_once=step.compiles):
                if not step.descend(minibatches.data, indices, progress, veto=veto):
                    break
            if minibatches.count:
                metrics |= step.end_batch()
            if self._adapting and (key := f"{team or ''}/learning_rate".lstrip("/")) in metrics:
                metrics[key] *= float(self._adapting.scale)
        return metrics

    def state_dict(self) -> dict[Team, Any]:
        """The optimisers' and reward scalers' state. The losses and networks keep their own."""
        return {
            team: {"scaler": scaler.state_dict()}
            | {name: x.state_dict() for name, x in self._optimizers_of(team).items()}
            for team, scaler in self._scalers.items()
        }

    def load_state_dict(self, state: dict[Team, Any]) -> None:
        for team, scaler in self._scalers.items():
            for name, optimizer in self._optimizers_of(team).items():
                if optimizer.load_state_dict and state[team].get(name):
                    optimizer.load_state_dict(state[team][name])
            scaler.load_state_dict(state[team]["scaler"])

    def warm_start_state(self) -> dict[str, torch.Tensor]:
        """A running reward scale, in whose units the critic's values are."""
        return {
            f"{team}/reward_{key}" if team else f"reward_{key}": tensor
            for team, scaler in self._scalers.items()
            for key, tensor in scaler.moments.state_dict().items()
            if self.reward_scale == "running"
        }

    def _optimizers_of(self, team: Team) -> dict[str, optional.Part]:
        own = {"optimizer": optional.Part(self.optimizers[team])}
        if step := self._critic_steps.get(team):
            own["critic_optimizer"] = optional.Part(step.optimizer)
        if team in self._rates:
            own["adaptive_rate"] = optional.Part(self._rates[team])
        return own

    def _scale_rewards(self, team: Team, data: TensorDictBase) -> None:
        scale = self.reward_scale
        if isinstance(scale, str):
            scale = self._scalers[team].update(
                data, optional.Estimator(self.estimators[team]).gamma
            )
        if scale != 1:
            data["next", "reward"] = data["next", "reward"] * scale

    def _fit_critic(self, team: Team, data: TensorDictBase, progress: float) -> dict[str, float]:
        if (step := self._critic_steps.get(team)) is None:
            return {}
        minibatches = Minibatches(data, self._steps[team].minibatch_unit, self.minibatch_size)
        minibatches.count = max(distributed.all_gather(minibatches.count))
        for indices in minibatches.passes(self.epochs, at_once=False):
            step.descend(minibatches.data, indices, progress)
        return {key: x for key, x in step.end_batch().items() if key.endswith("loss_critic")}

    def _minibatches(self, team: Team, data: TensorDictBase) -> Minibatches:
        loss = optional.Loss(self.losses[team])
        if loss.in_keys is not None:
            data = data.select(*loss.in_keys, "mask", "group_id", strict=False)
            data.filter_empty_()  # a node left with no entry would still be cut for each minibatch
        minibatches = Minibatches(data, self._steps[team].minibatch_unit, self.minibatch_size)
        minibatches.count = max(distributed.all_gather(minibatches.count))
        if loss.one_update and (updates := minibatches.count * self.epochs) > 1:
            refuse(
                f"{type(self.losses[team]).__name__} is right only for the policy that acted, but "
                f"would take {updates} updates on a batch; set learner.epochs = 1 and "
                'learner.minibatch_size = "none"'
            )
        return minibatches

    def _start_adapting(self, team: Team, updates: int) -> None:
        if self.desired_kl:
            if updates == 1:
                raise UsageError(
                    "learner.desired_kl needs several updates on each batch, since the policy has "
                    "not moved before the first; raise learner.epochs"
                )
            if team not in self._rates or self._rates[team].optimizer is not self.optimizers[team]:
                self._rates[team] = AdaptiveRate(self.optimizers[team])  # a hook has changed them
            self._rates[team].start_batch()
        self._adapting = self._rates.get(team)

    def _watch_kl(self, metrics: Mapping[str, float]) -> bool:
        """Adapt the rate to a minibatch, and say whether the policy has moved too far for it."""
        kl = metrics.get("kl", metrics.get("kl_approx"))
        if kl is None:
            option = "target_kl" if self.target_kl else "desired_kl"
            raise UsageError(f"learner.{option} needs a loss that reports kl, as the PPO losses do")
        if self._adapting and self.desired_kl:
            self._adapting.adapt(kl, self.desired_kl)
        return kl > 1.5 * (self.target_kl or math.inf)
