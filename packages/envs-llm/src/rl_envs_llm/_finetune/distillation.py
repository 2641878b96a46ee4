"""Distilling a teacher into a language model."""

import math
import os
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import torch
from annotated_types import Interval
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rl_core import UsageError, checked
from rl_envs_llm._model import adapters, loading
from rl_envs_llm._model.backbone import Backbone
from rl_envs_llm._model.causal_lm import CausalLM
from rl_envs_llm._model.distribution import kl_divergence


class GKDLoss(nn.Module):
    """Generalised knowledge distillation (Agarwal et al. 2023, arXiv:2306.13649).

    beta KL(teacher || m) + (1 - beta) KL(student || m), with m = beta teacher + (1 - beta) student

    It is taken over the whole vocabulary at each of the model's tokens, and averaged over those.
    They are the student's own samples with the env `prompts`, and the data's with `demonstrations`.
    Both models go by the module's `temperature` and `token_budget`.

    Args:
        actor_network: The student.
        teacher_model: A name, a folder or a loaded model, with the student's vocabulary. It keeps
            the dtype of its files.
        beta: At 0 the loss is KL(teacher || student), and at 1 it is KL(student || teacher).
        trust_remote_code: Let the teacher's repository run its own code.
    """

    recipe_defaults: ClassVar[Mapping[str, Any]] = {
        "collector": {"samples": 1},
        "estimator": {"name": "identity"},
    }

    @checked
    def __init__(
        self,
        actor_network: CausalLM,
        *,
        teacher_model: str | os.PathLike[str] | nn.Module,
        beta: Annotated[float, Interval(ge=0, le=1)] = 0.5,
        trust_remote_code: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(actor_network, CausalLM):
            raise UsageError("the loss 'gkd' needs the module 'causal-lm'")
        self.actor_network, self.beta = actor_network, beta
        self.in_keys = [*actor_network.in_keys, "action", "action_log_prob"]
        # A backbone is no nn.Module, so the teacher is neither trained nor checkpointed.
        self.teacher = _load_teacher(actor_network, teacher_model, trust_remote_code)

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        acted, count = td["acted"].squeeze(-1), td["acted"].sum()
        teacher = self.actor_network.get_dist_of(self.teacher, td)
        student = self.actor_network.get_dist(td.copy())
        columns = {
            "loss_objective": student.divergence(teacher, self.divergence),
            "entropy": student.entropy().detach(),
        }
        means = {key: x.where(acted, 0).sum() / count.clamp(min=1) for key, x in columns.items()}
        return TensorDict({**means, "divergence": means["loss_objective"].detach(), "count": count})

    def divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        """From `[n, vocabulary]` log-probabilities to `[n]`. Override it for another measure."""
        beta = self.beta
        if beta in (0, 1):
            return kl_divergence(student, teacher) if beta else kl_divergence(teacher, student)
        mixture = torch.logaddexp(teacher + math.log(beta), student + math.log1p(-beta))
        return beta * kl_divergence(teacher, mixture) + (1 - beta) * kl_divergence(student, mixture)


def _load_teacher(student: CausalLM, source: Any, trust_remote_code: bool) -> Backbone:
    model = source.model if isinstance(source, CausalLM) else source
    if not isinstance(model, nn.Module):
        model = loading.load_model(source, "auto", trust_remote_code).to(student.backbone.device)
    if not {*model.parameters()}.isdisjoint(student.parameters()):
        raise UsageError("the teacher shares its weights with the student; give it a copy")
    theirs = _vocabulary(source, trust_remote_code)
    if theirs and any(theirs.get(word) != n for word, n in student.tokenizer.get_vocab().items()):
        name = getattr(model, "name_or_path", "")
        raise UsageError(f"the teacher {name!r} has another tokenizer than the student")
    adapters.keep_differentiable(model)
    teacher = Backbone(model.eval().requires_grad_(False))
    teacher.mixed = student.backbone.mixed
    if teacher.vocab_size < student.vocab_size:
        raise UsageError(
            f"the teacher has {teacher.vocab_size:,} tokens, and the student {student.vocab_size:,}"
        )
    return teacher


def _vocabulary(teacher: object, trust_remote_code: bool) -> dict[str, int] | None:
    """The ids of a teacher's tokens; or None, for a loaded model whose tokenizer is unknown."""
    own = teacher.tokenizer if isinstance(teacher, CausalLM) else None
    try:
        return loading.tokenizer_of(teacher, own, trust_remote_code).get_vocab()
    except UsageError:
        if isinstance(teacher, nn.Module):
            return None
        raise
