"""Protocols, specs, networks and the plugin registry for reinforcement learning in PyTorch."""

import lazy_loader

from rl_core._plugins.old_paths import keep_old_paths

# The public names are listed in __init__.pyi and imported on first use, so that finding this
# package as a plugin does not import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

keep_old_paths(
    __name__,
    {
        "_hooks": "_plugins.hooks",
        "_options": "_plugins.options",
        "_registry": "_plugins.registry _plugins.run_hooks",
        "_serial": "_stepping.serial",
    },
)
