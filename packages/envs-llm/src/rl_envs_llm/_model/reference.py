"""The model as it was when a run began."""

import contextlib
import copy

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rl_envs_llm._model.backbone import Backbone
from rl_envs_llm._model.causal_lm import CausalLM


class Reference:
    """A frozen copy of a model. It copies only the weights that train, such as an adapter's."""

    def __init__(self, lm: CausalLM) -> None:
        self._lm, self._backbone = lm, lm.backbone
        if lm.backbone.shards:
            self._snapshot = lm.backbone.shards.snapshot()
            return
        frozen = {id(x): x for x in lm.model.parameters() if not x.requires_grad}
        self._backbone = Backbone(copy.deepcopy(lm.model, frozen).requires_grad_(False))
        self._backbone.sharing, self._backbone.mixed = lm.backbone.sharing, lm.backbone.mixed

    @torch.no_grad()
    def log_prob(self, batch: TensorDictBase) -> tuple[Tensor, int]:
        """The log-probability of each of a batch's actions, and how many tokens that computed."""
        before, shards = self._backbone.tokens_computed, self._backbone.shards
        with shards.using(self._snapshot) if shards else contextlib.nullcontext():
            log_prob = self._lm.get_dist_of(self._backbone, batch).log_prob(batch["action"])
        return log_prob, self._backbone.tokens_computed - before
