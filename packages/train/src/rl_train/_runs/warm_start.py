"""`init_from`: starting from another run's weights."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rl_core import UsageError, distributed, find_file, optional
from rl_train._recipe.plan import Plan
from rl_train._runs import checkpoints, component_state, run_folder

log = logging.getLogger("rl_train")
_FIRST = "first/"


class WarmStart:
    """Loads the module before any other part is built, so that targets and references copy it.

    Args:
        plan: Of a recipe that has `init_from`.
        own_copy: The run's copy of those weights, if it is being resumed.
    """

    def __init__(self, plan: Plan, own_copy: checkpoints.Checkpoint | None) -> None:
        self._name, self._own_copy = plan.settings.init_from, own_copy
        self._which = plan.settings.init_checkpoint
        self._carried: dict[str, Tensor] = {}
        for table, part in plan.parts.items():
            if part.built and table in ("loss", "learner", "collector"):
                raise UsageError(
                    f"init_from cannot reach the copies of the networks that a {table} built by "
                    "hand may hold; build it on load_policy(run).module, or give its class"
                )
        if own_copy is None:
            self._source = distributed.on_rank_zero(lambda: self._find(plan))

    def load_weights(self, module: nn.Module) -> None:
        def load() -> None:
            which = "last" if self._which is None else self._which
            checkpoint = self._own_copy or checkpoints.for_weights(self._source, which)
            try:
                checkpoint.verify(checkpoints.WEIGHTS)
                self._carried = checkpoint.load_carried()
            except checkpoints.Damaged as error:
                raise UsageError(f"{checkpoint.path} is damaged: {error}") from error
            checkpoint.load_weights(module)

        try:
            component_state.load_on_all_ranks(
                module, load if self._own_copy else lambda: checkpoints.reading(self._source, load)
            )
        except UsageError as error:
            raise UsageError(f"init_from: {' '.join(str(error).split())}") from error

    @torch.no_grad()
    def carry_over(self, components: Mapping[str, Any]) -> None:
        """Take what else was learnt, unless this recipe gives that another first value."""
        saved = distributed.on_rank_zero(lambda: self._carried)
        for key, tensor in _carried(components).items():
            if key not in saved and not distributed.rank():
                log.warning("%s has no %s to go on from, so that starts afresh", self._name, key)
            elif key in saved and torch.equal(saved[_FIRST + key], tensor.cpu()):
                tensor.copy_(saved[key])

    def _find(self, plan: Plan) -> Path:
        # It is not among the run's files, since the run does not need it again.
        with dataclasses.replace(plan.origin.sources, files={}).in_use():
            source = find_file(str(self._name))
        if source is None:
            raise UsageError(f"init_from: there is no run at {self._name}")
        theirs = run_folder.read(source).recipe.get("module", {})
        ours = plan.record()[0]["module"]
        ignored = {"name", *optional.Module(plan.parts["module"].target).changeable_options}
        if keys := [x for x in ours if x not in ignored and theirs.get(x, ours[x]) != ours[x]]:
            pairs = (f"module.{x} = {theirs[x]!r}, not {ours[x]!r}" for x in keys)
            raise UsageError(f"init_from: {self._name} was trained with {' and '.join(pairs)}")
        return source


def first_values(components: Mapping[str, Any]) -> dict[str, Tensor]:
    """What a later run may carry over, as it is when the parts have just been built."""
    return {_FIRST + key: x.detach().cpu().clone() for key, x in _carried(components).items()}


def to_carry(components: Mapping[str, Any], first: Mapping[str, Tensor]) -> dict[str, Tensor]:
    now = {key: x.detach().cpu().clone() for key, x in _carried(components).items()}
    return {**first, **{key: x for key, x in now.items() if _FIRST + key in first}}


def _carried(components: Mapping[str, Any]) -> dict[str, Tensor]:
    return {
        f"{name}.{key}": tensor
        for name, part in component_state.each_part(components)
        for key, tensor in optional.Part(part).warm_start_state().items()
    }
