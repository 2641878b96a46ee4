"""Noticing a weight that began to need a gradient only after its optimiser was made."""

import logging

from torch import nn

from rl_core import distributed
from rl_core._protocols import Loss

log = logging.getLogger("rl_core")


class LateWeights:
    """Make it along with the optimiser."""

    def __init__(self, loss: Loss) -> None:
        self._loss = loss
        self._known = {x for x in loss.parameters() if x.requires_grad}

    def warn(self) -> None:
        """Of those that are new since the last call."""
        late = {x for x in self._loss.parameters() if x.requires_grad and x not in self._known}
        self._known |= late
        if late and not distributed.rank():
            named = self._loss.named_parameters() if isinstance(self._loss, nn.Module) else ()
            log.warning(
                "%s was frozen or absent when the optimiser was made, and built-in optimisers do "
                "not train such a weight. Build every layer in __init__, and to train one only "
                "later, freeze it in a hook's rl_run_start.",
                next((repr(name) for name, x in named if x in late), "a parameter of the loss"),
            )
