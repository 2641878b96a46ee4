"""Replay buffers, and off-policy and offline learning, for rl-core."""

import lazy_loader

from rl_core import keep_old_paths

# The public names are listed in __init__.pyi and imported on first use, so that finding this
# package as a plugin does not import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

keep_old_paths(
    __name__,
    {
        "_buffer": "_replay.buffer",
        "_critics": "_modules.critics",
        "_deterministic": "_losses.ddpg _losses.td3",
        "_dqn": "_losses.dqn",
        "_networks": "_modules.networks",
        "_offline": "_losses.cql _losses.iql",
        "_ring": "_replay.ring",
        "_samplers": "_replay.samplers",
        "_soft": "_losses.sac _losses.redq",
        "_stack": "_modules.stack",
        "_storages": "_replay.storages",
    },
)
