"""Search and fine-tune language models, computing each prefix once."""

import lazy_loader

from rl_core import keep_old_paths

# The public names are listed in __init__.pyi and imported on first use, so that finding this
# package as a plugin does not import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

keep_old_paths(
    __name__,
    {
        "_backbone": "_model.backbone",
        "_collector": "_finetune.collector",
        "_hashing": "_env.hashing",
        "_index": "_forest.index",
        "_policy": "_model.causal_lm",
        "_prefix_cache": "_model.prefix_cache",
        "_prompt_env": "_finetune.prompt_env",
        "_reward": "_rewards.function",
        "_search_state": "_search.state",
        "_tasks": "_finetune.tasks",
    },
)
