"""Recipes, collectors, learners and the training loop for rl-core."""

import lazy_loader

from rl_core import keep_old_paths

# The public names are listed in __init__.pyi and imported on first use, so that finding this
# package as a plugin does not import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

keep_old_paths(
    __name__,
    {
        "_collector": "_collect.collector",
        "_learner": "_learn.on_policy",
        "_optimizer": "_learn.adam",
        "_parallel": "_processes.parallel_env",
        "_policy": "_deploy.policy",
        "_run": "_runs.run",
        "_scaler": "_learn.reward_scale",
        "_worker_collectors": "_collect.multi",
    },
)
