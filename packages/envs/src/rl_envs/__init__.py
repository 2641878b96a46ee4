"""Gymnasium environments, envs written in torch, and transforms for any env."""

import lazy_loader

from rl_core import keep_old_paths

# The public names are listed in __init__.pyi and imported on first use, so that finding this
# package as a plugin does not import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

keep_old_paths(
    __name__,
    {
        "_copies": "_gym.copies",
        "_frames": "_transforms.frames",
        "_gym_make": "_gym.make",
        "_masks": "_gym.action_masks",
        "_spaces": "_gym.spaces",
        "_transformed": "_transforms.transformed_env",
    },
)
