"""Building the models of runs that earlier releases stored. No other code knows of them."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from rl_core import remember

if TYPE_CHECKING:
    from transformers import PreTrainedModel

log = logging.getLogger("rl_envs_llm")


def keeps_adapter_inside() -> bool:
    """Whether the run's weights fit only a model into which transformers loads its adapter."""
    return remember("begun by 0.1.0", False)


def settle_inner_adapter(model: PreTrainedModel, lora_rank: int | None) -> None:
    """Treat an adapter inside such a model as version 0.1.0 did, which never trained it."""
    done = "replaced the model's adapter by a new one" if lora_rank else "froze the model's adapter"
    log.warning("version 0.1.0 began this run and %s; a new run would train it", done)
    if lora_rank:  # or the merged model would be saved as an adapter
        del model.peft_config
        model._hf_peft_config_loaded = False
