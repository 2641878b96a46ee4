"""Distillation: a student acts, and learns what another run's policy would have done."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor, nn

from rl_core import Env, Module, UsageError, checked
from rl_core.batch import MASK_KEYS, blank, real_steps
from rl_train._training.teacher import Teacher

_TARGET = "teacher_action"


class DistillLoss(nn.Module):
    """The student learns a teacher's actions in the states that it reaches itself.

    This is DAgger (Ross et al. 2011, arXiv:1011.0686) on fresh batches. `loss_behavior` is the mean
    squared error of the student's likeliest action, or for a choice the cross-entropy. The teacher
    reads its own entries of the simulator's observation, with its own transforms and memory.

    Args:
        actor_network: The student.
        env: The env in which it acts.
        teacher: The folder of a run. The new run keeps a copy of what it needs of that.
        teacher_keys: For each entry that the teacher reads under another name here, that name, as
            in `{ policy = "teacher" }`.
        checkpoint: The teacher's: "last", "best", or the frames at which one was taken.
    """

    recipe_defaults: ClassVar[Mapping[str, Any]] = {
        "module": {"log_std_init": -2.3},  # a deviation of 0.1, which this loss does not train
        "collector": {"steps": 32},
        "estimator": {"name": "identity"},
        "optimizer": {"max_grad_norm": 1.0, "schedule": "linear"},
    }
    reads_raw_observation = True

    @checked
    def __init__(
        self,
        actor_network: Module,
        env: Env,
        *,
        teacher: str,
        teacher_keys: dict[str, str] | None = None,
        checkpoint: str | int = "last",
    ) -> None:
        super().__init__()
        if not hasattr(actor_network, "get_dist"):
            raise UsageError('a student needs a distribution; take "actor-critic" or "recurrent"')
        self.actor_network: Any = actor_network
        self.teacher = Teacher(teacher, checkpoint, env, teacher_keys)
        self.in_keys: list[NestedKey] = [*actor_network.in_keys, _TARGET, *MASK_KEYS]

    def before_batch(self, batch: TensorDictBase) -> None:
        """Add the teacher's actions."""
        batch[_TARGET] = self.teacher(batch)

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        if _TARGET not in td:
            raise UsageError('"distill" learns from fresh batches, with the learner "on-policy"')
        inputs, real = td.select(*self.actor_network.in_keys, strict=False), real_steps(td)
        dist = self.actor_network.get_dist(inputs if real is None else blank(inputs, real))
        errors = _errors(dist, td[_TARGET], td.ndim)
        real = torch.ones_like(errors, dtype=torch.bool) if real is None else real
        loss = errors.where(real, 0).sum() / real.sum().clamp(min=1)
        return TensorDict(loss_behavior=loss, count=real.sum())


def _errors(dist: Any, target: Any, batch_axes: int) -> Tensor:
    """Return the student's error in each step, summed over the parts of an action."""
    if isinstance(target, TensorDictBase):
        parts = [_errors(part, target[name], batch_axes) for name, part in dist.parts.items()]
        return torch.stack(parts).sum(0)
    if not (mode := dist.mode).is_floating_point():
        return -dist.log_prob(target)
    return (mode - target).square().reshape(*mode.shape[:batch_axes], -1).mean(-1)
